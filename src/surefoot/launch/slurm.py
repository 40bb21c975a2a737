"""Taking a job's layout from Slurm, and putting the job back in its queue."""

import os
import re
import subprocess
from dataclasses import dataclass

from surefoot.errors import SurefootError
from surefoot.launch.addresses import Endpoint
from surefoot.network import LOOPBACK

_SPARE_PORTS = 7


@dataclass(frozen=True)
class Step:
    """The tasks of one `srun`. Each runs a supervisor, and so counts as a node."""

    tasks: int
    task: int
    local_task: int
    local_tasks: int
    gpus: int
    """For each task."""

    @classmethod
    def find(cls) -> "Step | None":
        """None outside `srun`. A batch script has the job's variables, and runs once."""
        env = os.environ
        if "SLURM_STEP_NUM_TASKS" not in env or env.get("WORLD_SIZE") == "1":
            return None
        tasks = int(env["SLURM_STEP_NUM_TASKS"])
        local_task = int(env.get("SLURM_LOCALID", "0"))
        local_tasks = max(_tasks_on_this_node(tasks), local_task + 1)
        if tasks == int(env.get("SLURM_STEP_NUM_NODES", "1")):
            gpus = env.get("SLURM_GPUS_ON_NODE", "0")
        else:
            gpus = env.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2]  # as in "h100:4"
        task = int(env.get("SLURM_PROCID", "0"))
        return cls(tasks, task, local_task, local_tasks, int(gpus))

    def endpoint(self) -> Endpoint:
        env = os.environ
        host = LOOPBACK
        if env.get("SLURM_STEP_NUM_NODES", "1") != "1":
            host = _scontrol("show", "hostnames", env["SLURM_STEP_NODELIST"]).split()[0]
        # Below the ports that Linux hands out, and different for steps that may share a node.
        job, step = int(env["SLURM_JOB_ID"]), int(env.get("SLURM_STEP_ID", "0"))
        return Endpoint(host, 20000 + (16 * job + step) % 12000, _SPARE_PORTS, f"{job}.{step}")


def _tasks_on_this_node(tasks: int) -> int:
    """Slurm lists them by node, as in "2(x3),1"."""
    env = os.environ
    listed = re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, nodes in listed for _ in range(int(nodes or 1))]
    if (node := int(env.get("SLURM_NODEID", "0"))) < len(counts):
        return counts[node]
    return tasks // int(env.get("SLURM_STEP_NUM_NODES", "1"))


def is_batch_job() -> bool:
    """Only those can be requeued."""
    return "SLURM_JOB_ID" in os.environ and os.environ.get("ENVIRONMENT") == "BATCH"


def requeue() -> None:
    env = os.environ
    job = env["SLURM_JOB_ID"]
    # An array's last task has the number of the array itself, which would requeue every task.
    if "SLURM_ARRAY_TASK_ID" in env:
        job = f"{env['SLURM_ARRAY_JOB_ID']}_{env['SLURM_ARRAY_TASK_ID']}"
    _scontrol("requeue", job)


def _scontrol(*words: str) -> str:
    try:
        return subprocess.run(
            ["scontrol", *words], capture_output=True, text=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError) as error:
        why = getattr(error, "stderr", "").strip() or error
        raise SurefootError(f"`scontrol {' '.join(words)}` failed: {why}") from None
