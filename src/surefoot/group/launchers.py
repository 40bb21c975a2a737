"""What the environment says about how this process was started."""

import os

from surefoot.errors import SurefootError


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
