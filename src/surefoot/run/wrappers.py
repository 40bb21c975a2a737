"""Warnings about how a `Run` user's model is, or is not, shared between processes."""

import gc
import warnings

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from surefoot.state.state import State


def check_wrappers(state: State, processes: int, *, had_group: bool) -> None:
    """`had_group` is whether the user had made a process group, as any wrapper needs."""
    if not had_group and any(state.find(nn.Module)):
        warnings.warn(
            f"Run shares each batch between {processes} processes, but nothing sums their "
            "gradients, so each trains a model of its own. Call init_process_group and wrap "
            "the model in DistributedDataParallel before the Run, or use surefoot.Trainer.",
            stacklevel=3,
        )
    # Two numbers have the same sum in either order.
    if processes > 2 and any(map(_rebuilds_buckets, _wrappers_of(state))):
        warnings.warn(
            "The model's DistributedDataParallel rearranges its buckets after the first step of "
            "each start, so on three or more processes a resume is not bit for bit. "
            "Pass it find_unused_parameters=True, and no static_graph.",
            stacklevel=3,
        )


def _wrappers_of(state: State) -> list[DistributedDataParallel]:
    # The state usually holds the bare model, which does not know what wraps it.
    saved = state.parameter_names()
    wrappers = (
        each for each in gc.get_objects() if issubclass(type(each), DistributedDataParallel)
    )
    return [each for each in wrappers if any(p in saved for p in each.parameters())]


def _rebuilds_buckets(wrapper: DistributedDataParallel) -> bool:
    return wrapper.static_graph or not wrapper.find_unused_parameters
