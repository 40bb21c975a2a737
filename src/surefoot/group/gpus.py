"""One GPU for each process."""

import os
import socket

import torch

from surefoot.errors import SurefootError, counted
from surefoot.group.group import Group


def refuse_shared_gpus(group: Group, device: torch.device) -> None:
    """NCCL would fail at the first collective, with a message that names no way out."""
    if device.type != "cuda" or group.size == 1:
        return
    # A scheduler may show each process its own GPU alone, as number 0.
    identity = str(getattr(torch.cuda.get_device_properties(device), "uuid", ""))
    visible, count = os.environ.get("CUDA_VISIBLE_DEVICES"), torch.cuda.device_count()
    places = group.gather((socket.gethostname(), visible, count, identity, device.index))
    first: dict[tuple[object, ...], int] = {}
    for rank, place in enumerate(places):
        if first.setdefault(place, rank) != rank:
            host, _, count, _, index = place
            processes = sum(other[0] == host for other in places)
            raise SurefootError(
                f"Ranks {first[place]} and {rank} would share GPU {index} of {host}, which runs "
                f"{processes} processes and shows them {counted(count, 'GPU')}. Start one process "
                f'for each GPU (--nproc {count}), or pass device="cpu".'
            )
