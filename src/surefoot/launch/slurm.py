"""Taking a job's layout from Slurm, and putting the job back in its queue."""

import os
import subprocess
from dataclasses import dataclass

from surefoot.errors import SurefootError
from surefoot.launch.addresses import LOOPBACK, Endpoint


@dataclass(frozen=True)
class Step:
    """The tasks of one `srun`. Each runs a supervisor, and so counts as a node."""

    tasks: int
    local_task: int
    gpus: int
    """For each task."""

    @classmethod
    def find(cls) -> "Step | None":
        """None outside `srun`. A batch script has the job's variables, and runs once."""
        env = os.environ
        if "SLURM_STEP_NUM_TASKS" not in env or env.get("WORLD_SIZE") == "1":
            return None
        tasks = int(env["SLURM_STEP_NUM_TASKS"])
        alone = tasks == int(env.get("SLURM_STEP_NUM_NODES", "1"))
        gpus = int(env.get("SLURM_GPUS_ON_NODE", "0")) if alone else 0
        return cls(tasks, int(env.get("SLURM_LOCALID", "0")), gpus)

    def endpoint(self) -> Endpoint:
        env = os.environ
        host = LOOPBACK
        if env.get("SLURM_STEP_NUM_NODES", "1") != "1":
            host = _scontrol("show", "hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
        # Below the ports that Linux hands out, and different for steps that may share a node.
        number = 16 * int(env["SLURM_JOB_ID"]) + int(env.get("SLURM_STEP_ID", "0"))
        return Endpoint(host, 20000 + number % 12000)


def is_batch_job() -> bool:
    """Only those can be requeued."""
    return "SLURM_JOB_ID" in os.environ and os.environ.get("ENVIRONMENT") == "BATCH"


def requeue() -> None:
    _scontrol("requeue", os.environ["SLURM_JOB_ID"])


def _scontrol(*words: str) -> str:
    try:
        return subprocess.run(
            ["scontrol", *words], capture_output=True, text=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        why = getattr(error, "stderr", "").strip() or error
        raise SurefootError(f"`scontrol {' '.join(words)}` failed: {why}") from None
