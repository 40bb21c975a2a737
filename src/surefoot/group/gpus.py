"""Keeping a job that has lost its GPU from going on without one."""

import os

import torch

from surefoot.errors import TrainingError
from surefoot.supervision import supervisor

_DRIVER = "/dev/nvidiactl"


def refuse_lost_gpu(before: str, now: str) -> None:
    """Give the devices of the run's last start, if it has training left, and of this one.

    After a fault CUDA may fail to start. torch then reports no GPU, and scripts choose the CPU.
    """
    above = supervisor()
    if "cuda" in now:
        if above:
            above.send({"uses_gpu": True})
        return
    counts = ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT")
    restarted = any(os.environ.get(name, "0") != "0" for name in counts)
    # A container that is started again has no count, but it still has the driver.
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    meant = restarted or (os.path.exists(_DRIVER) and not hidden)
    had_one = ("cuda" in before and meant) or (above is not None and above.used_gpu)
    if had_one and not torch.cuda.is_available():
        raise TrainingError(
            f"This training was on a GPU, and torch now finds none on {os.uname().nodename}, so it "
            "would go on on the CPU. Check nvidia-smi, or move the job to another machine. If you "
            'mean to use the CPU, start a new job with CUDA_VISIBLE_DEVICES="".'
        )
