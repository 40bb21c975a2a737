"""What DeepSpeed needs of the process. All of it is undone, so that other engines can follow."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from surefoot import _torch
from surefoot.errors import SurefootError, need

_ABSENT: Any = object()
# ZeRO-3 adds these to modules as they run.
_ADDED_LATER = ("ds_grads_remaining", "applied_pre_backward_ref_cnt")


@contextmanager
def overriding(fields: Any, **values: Any) -> Iterator[None]:
    """Set items of a mapping, such as an object's `vars`, for a while."""
    before = {key: fields.get(key, _ABSENT) for key in values}
    fields.update(values)
    try:
        yield
    finally:
        for key, value in before.items():
            if value is _ABSENT:
                fields.pop(key, None)
            else:
                fields[key] = value


def import_deepspeed(device: torch.device) -> Any:
    """DeepSpeed picks its kind of device once, as it is imported."""
    with overriding(os.environ, DS_ACCELERATOR=os.environ.get("DS_ACCELERATOR", device.type)):
        deepspeed = need("deepspeed", "deepspeed")
    if (chosen := deepspeed.get_accelerator().device_name()) != device.type:
        raise SurefootError(
            f"DeepSpeed was imported for {chosen}, and the model trains on {device.type}. "
            f'Set DS_ACCELERATOR={device.type}, or pass device="{chosen}".'
        )
    return deepspeed


@contextmanager
def hosted(deepspeed: Any, device: torch.device) -> Iterator[None]:
    with ExitStack() as undo:
        enter = undo.enter_context
        # It takes this for the number of the GPU.
        enter(overriding(os.environ, LOCAL_RANK=str(device.index or 0)))
        if not dist.is_initialized():
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            with overriding(os.environ, GLOO_SOCKET_IFNAME=loopback):
                dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
            undo.callback(dist.destroy_process_group)
        # It would compile this for a minute, and never use it over gloo.
        enter(overriding(vars(import_module("deepspeed.comm.torch")), build_shm_op=lambda: None))
        enter(overriding(vars(deepspeed.comm.comm), cdb=None))
        # Its own copy of the group would be outside the watch that names a hung process.
        enter(overriding(vars(deepspeed.utils.groups), _WORLD_GROUP=dist.group.WORLD))
        # ZeRO-3 replaces this function for the whole process.
        enter(overriding(vars(nn.functional), linear=nn.functional.linear))
        logging.getLogger("DeepSpeed").addFilter(_is_news)
        undo.callback(logging.getLogger("DeepSpeed").removeFilter, _is_news)
        # torch repeats this at each of ZeRO-3's collectives, and a user can do nothing about it.
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is", FutureWarning)
        yield


def _is_news(record: logging.LogRecord) -> bool:
    """The guard reports skips, with their true reason, and `limits.py` judges optimizers."""
    return not any(words in str(record.msg) for words in ("OVERFLOW!", "untested optimizer"))


class Marks:
    """The attributes that DeepSpeed puts on a model's modules and parameters as it starts."""

    def __init__(self, root: nn.Module) -> None:
        self._tables = [(module, _torch.parameter_table(module)) for module in root.modules()]
        self._own = [(each, set(vars(each))) for each in (*root.modules(), *root.parameters())]
        self._added: list[tuple[Any, set[str]]] = []

    def note(self) -> None:
        """Call this before the model runs, and adds attributes of its own."""
        self._added = [(each, vars(each).keys() - own) for each, own in self._own]

    def remove(self) -> None:
        for each, added in self._added:
            for name in (*added, *_ADDED_LATER):
                vars(each).pop(name, None)
        for module, table in self._tables:
            _torch.set_parameter_table(module, table)
