"""Telling a job that repeats its command from a new one, so that `fresh=True` acts once a job."""

import os

from surefoot.folder.folder import RunFolder, stored_info
from surefoot.folder.stages import Location, read_stages, stage_location
from surefoot.supervision import supervisor


def _jobs() -> dict[str, bool]:
    """The names of the jobs that this process is part of, and whether each has started before."""
    jobs = {}
    if number := os.environ.get("SLURM_JOB_ID"):
        jobs[f"slurm-{number}"] = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if above := supervisor():
        jobs[above.job] = above.restarts > 0
    return jobs


def job_names() -> list[str]:
    """For the record of a new run."""
    return list(_jobs())


def may_start_over(location: Location) -> bool:
    """False if the folder's run was begun by this very job, before a restart or a requeue."""
    if supervisor() is None and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        return False  # torchrun gives its job no name of its own
    repeated = {name for name, again in _jobs().items() if again}
    if not repeated:
        return True
    if staged := read_stages(location):
        location = stage_location(location, staged["stages"][0])
    info = stored_info(RunFolder(location))
    return info is None or not any(name in info.jobs for name in repeated)
