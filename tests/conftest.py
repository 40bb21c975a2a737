import logging
import os

# Set before torch loads: one thread keeps forks safe and results the same in every process.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Keep each file on one worker, so that its shared fixtures are made once."""
    for item in items:
        if item.get_closest_marker("xdist_group") is None:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


@pytest.fixture(autouse=True)
def plain_logging():
    """Each test finds logging as a new process would, whatever an earlier one's libraries did."""
    logging.disable(logging.NOTSET)
    log = logging.getLogger("surefoot")
    log.handlers.clear()
    log.setLevel(logging.NOTSET)
    log.disabled, log.propagate = False, True
