"""A test either takes `device`, or uses GPUs only in processes that it forks."""

from pathlib import Path

import pytest
import torch
from support.gpus import host_waits, needs


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: too costly for CI, and run by scripts/test-gpu")
    config.addinivalue_line("markers", "lapse: a resume in this test is meant not to be exact")


def pytest_collection_modifyitems(items):
    """Those that fork go first: once a process has used CUDA, its forks cannot."""
    items.sort(key=lambda item: item.path.parent == Path(__file__).parent and _in_process(item))


def _in_process(item):
    return "device" in item.fixturenames


@pytest.fixture(
    params=[pytest.param("cuda:0", marks=needs(1)), pytest.param("cuda:1", marks=needs(2))]
)
def device(request):
    """The second GPU is not the current one, whose stream is then the wrong one to wait for."""
    return torch.device(request.param)


@pytest.fixture
def waits(device):
    with host_waits() as caught:
        yield caught
