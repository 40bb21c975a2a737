"""Finding the processes that this one was started with, and a GPU for each."""

import atexit
import logging
import os
import socket
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from surefoot import _torch
from surefoot.errors import SurefootError, TrainingError, counted
from surefoot.folder import jobs
from surefoot.group.group import Group, ProcessGroup
from surefoot.group.store import (
    choose_gloo_interface,
    guard_init_process_group,
    open_store,
    shares_agent_store,
)
from surefoot.group.watch import backend_timeout
from surefoot.supervision import supervisor

log = logging.getLogger("surefoot")

# Each group costs connections and threads, and a script may build many Trainers.
_joined: tuple[object, ProcessGroup] | None = None

# Now, as transformers makes its process group before its Trainer is built.
_guarded = not (dist.is_available() and dist.is_initialized())
guard_init_process_group()


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def launched_size() -> int:
    """How many processes `join` will find."""
    if has_process_group():
        return dist.get_world_size()
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    refuse_bare_slurm_tasks()
    _refuse_bare_pods()
    return 1


def join() -> Group:
    """The user's process group, else torchrun's, else a group of one."""
    global _joined
    if launched_size() == 1:
        return Group()
    ours = not dist.is_initialized()
    if ours:
        _start(backend_timeout())
    if _joined is None or _joined[0] is not dist.group.WORLD:
        if _joined is not None:
            _joined[1].leave()
        if not ours:
            _adopt()
        _joined = dist.group.WORLD, ProcessGroup()
        _joined[1].start_watch()
        jobs.note_agents(_joined[1].gather(jobs.torchrun_agent()))
        _refuse_mixed_code(_joined[1])
        atexit.register(_leave, _joined[1], os.getpid(), destroy=ours)
    return _joined[1]


def _start(timeout: timedelta) -> None:
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise SurefootError(
            f"RANK and WORLD_SIZE say that this is one of several processes, but {missing[0]} is "
            "not set. Start the script with torchrun, or unset them to train on one process."
        )
    _choose_gpu()
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
    store = open_store(rank, size, timeout)
    choose_gloo_interface(store, rank, size)
    dist.init_process_group(
        "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
        store=store,
        rank=rank,
        world_size=size,
        timeout=timeout,
    )


def _adopt() -> None:
    if not (torch.cuda.is_initialized() and torch.cuda.current_device()):
        _choose_gpu()
    choose_gloo_interface(_torch.default_store(), dist.get_rank(), dist.get_world_size())
    restarts = not _guarded and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0"))
    if restarts and shares_agent_store() and supervisor() is None and dist.get_rank() == 0:
        log.warning(
            "After a restart, this script's init_process_group may read the dead processes' "
            "addresses and fail. Put `from surefoot import Run` before that call."
        )


def _refuse_mixed_code(group: Group) -> None:
    """The nodes that were there run an edited file as it was, and a new node cannot."""
    if (above := supervisor()) is None or above.nodes == 1:
        return
    edited = sorted(set().union(*group.gather(above.edited)))
    for path in edited:
        if len(set(group.gather(above.code.get(path))) - {None}) > 1:
            raise TrainingError(
                f"{path} has changed since this job began, and a new node has only the new code. "
                "Put the file back as it was, and run the same command again."
            )


def _refuse_bare_pods() -> None:
    env = os.environ
    if env.get("PET_NNODES", "1") not in ("1", "1:1") and env.get("WORLD_SIZE") != "1":
        raise SurefootError(
            f"PET_NNODES says that this job has {env['PET_NNODES']} nodes, but no launcher has "
            "started it, so each would train alone. Start it as `surefoot run SCRIPT`, or give "
            "`surefoot train` --nproc. If each node is a run of its own, set WORLD_SIZE=1."
        )


def _choose_gpu() -> None:
    if torch.cuda.is_available() and "LOCAL_RANK" in os.environ:
        # A scheduler may show each process its own GPU alone, as number 0.
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())


def _leave(group: ProcessGroup, pid: int, *, destroy: bool) -> None:
    if os.getpid() != pid:
        return
    group.leave()
    # After an error NCCL would wait here for collectives that never end.
    failed = group.broken or hasattr(sys, "last_value")
    if destroy and dist.is_initialized() and not failed:
        dist.destroy_process_group()


def lost_a_process() -> bool:
    """Whether this process has failed because another did."""
    return _joined is not None and _joined[1].broken


def refuse_bare_slurm_tasks() -> None:
    """Tasks that srun starts know nothing of each other, and would fight over the folder."""
    env = os.environ
    # A batch script sees its job's task count too, though it runs once.
    fallback = "1" if env.get("ENVIRONMENT") == "BATCH" else env.get("SLURM_NTASKS", "1")
    tasks = env.get("SLURM_STEP_NUM_TASKS", fallback)
    if "SLURM_PROCID" in env and tasks != "1" and env.get("WORLD_SIZE") != "1":
        raise SurefootError(
            f"Slurm started {tasks} tasks, but not through a launcher such as torchrun, so each "
            "would train alone. Start them as `srun surefoot run SCRIPT`. If each task is a run "
            "of its own, in a folder of its own, set WORLD_SIZE=1."
        )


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
