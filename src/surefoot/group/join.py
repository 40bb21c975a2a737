"""Finding the processes that this one was started with."""

import os

import torch
import torch.distributed as dist

from surefoot.group.group import Group, ProcessGroup


def launched_size() -> int:
    """How many processes `join` will find."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1")) if "RANK" in os.environ else 1


def join() -> Group:
    """The user's process group, else torchrun's, else a group of one."""
    if not dist.is_available():
        return Group()
    if not dist.is_initialized():
        if "RANK" not in os.environ or "MASTER_ADDR" not in os.environ:
            return Group()
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    return ProcessGroup() if dist.get_world_size() > 1 else Group()
