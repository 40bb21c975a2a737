"""Helpers for the tests of the deepspeed strategy."""

import gc
from contextlib import contextmanager
from importlib import import_module

from support import distributed

STAGES = (1, 2, 3)


@contextmanager
def forking():
    """Spare the processes that are forked inside some seconds each."""
    import_module("deepspeed")
    import_module("deepspeed.runtime.zero.muon.muon_optimizer")
    gc.freeze()  # ZeRO-3 runs the collector as it starts, over every imported module
    yield


def zero(stage, *, config=None, **options):
    """A strategy. Stage 3 really frees weights, and buckets leave during the backward pass."""
    small = {"reduce_bucket_size": 150, "stage3_param_persistence_threshold": 10}
    settings = {"stage": stage, **small, **options}
    return {"name": "deepspeed", "config": {"zero_optimization": settings, **(config or {})}}


def run_cases(size, scratch, cases):
    with forking():
        return distributed.run_cases(size, scratch, cases)


def assert_ran(ranks):
    assert not any(isinstance(each, dict) and "error" in each for each in ranks), ranks


def assert_refused(ranks, words):
    for each in ranks:
        assert each.get("error") == "SurefootError", each
        assert words in each["message"]
