"""tests/gpu on simulated GPUs, in a process of its own: they must be there before torch loads."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.skipif(not shutil.which("g++"), reason="the simulator needs g++"),
    pytest.mark.skipif(torch.backends.cuda.is_built(), reason="the simulator needs a CPU build"),
]


@pytest.mark.lapse  # its tests check their own folders
@pytest.mark.timeout(1800)
def test_the_gpu_tests_pass_on_the_simulator(tmp_path):
    done = subprocess.run(
        [
            sys.executable,
            "-m",
            "pytest",
            "-qrfEs",
            "--tb=short",
            f"--basetemp={tmp_path}",
            "tests/gpu",
        ],
        cwd=Path(__file__).parents[1],
        env={**os.environ, "SUREFOOT_TEST_GPU": "pretend"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed" in done.stdout and "GPU(s)" not in done.stdout
