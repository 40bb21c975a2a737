"""For tests/gpu, on real GPUs or simulated ones."""

import contextlib
import os
import warnings
from importlib import metadata

import pytest
import torch
from packaging.requirements import Requirement

SIMULATED = os.environ.get("SUREFOOT_TEST_GPU") == "pretend"


def needs(gpus):
    return pytest.mark.skipif(
        torch.cuda.device_count() < gpus,
        reason=f"needs {gpus} GPU(s), and SUREFOOT_TEST_GPU=real or pretend",
    )


def packages(*requirements):
    """Skips without them. It imports none, as an import may start CUDA."""

    def is_met(requirement):
        with contextlib.suppress(metadata.PackageNotFoundError):
            version = metadata.version(requirement.name)
            return requirement.specifier.contains(version, prereleases=True)

    missing = [each for each in requirements if not is_met(Requirement(each))]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def keep_busy(device):
    """Queue work, so that whatever reads a later result without waiting reads it too early."""
    with torch.cuda.device(device):
        torch.cuda._sleep(50_000_000)


@contextlib.contextmanager
def host_waits():
    """A list that grows whenever the host waits for a stream or a device."""
    with warnings.catch_warnings(record=True) as caught:
        torch.cuda.set_sync_debug_mode("warn")
        warnings.simplefilter("ignore")
        warnings.filterwarnings("always", ".*synchronizing CUDA operation")
        try:
            yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")


class WaitsByStep:
    """A callback that notes where the host waited since the step before."""

    def __init__(self, waits):
        self._waits, self.steps = waits, {}

    def after_step(self, trainer, values):
        self.steps[trainer.step] = [f"{wait.filename}:{wait.lineno}" for wait in self._waits]
        self._waits.clear()
