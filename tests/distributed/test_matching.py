"""Each engine, on two and three processes, against one process."""

from functools import cache, partial
from itertools import product

import pytest
from support.distributed import run_cases
from support.distributed_scenarios import (
    OPTIMIZERS,
    SCENARIOS,
    assert_same_log,
    assert_same_state,
    train,
)
from support.training import outcome

from surefoot.strategies.reducer import Reducer
from surefoot.trainer.step import Stepper

CASES = [f"{scenario}-{optimizer}" for scenario, optimizer in product(SCENARIOS, OPTIMIZERS)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @cache
    def run_all(strategy, size):
        root = tmp_path_factory.mktemp(f"{strategy}{size}")
        cases = {}
        for case in CASES:
            scenario, optimizer = case.split("-")
            cases[case] = partial(train, root / case, scenario, strategy, optimizer, steps=5)
        return root, run_cases(size, root, cases)

    return run_all


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_matches_one_process(trained, strategy, size, case):
    (root, results), (reference, _) = trained(strategy, size), trained("single", 1)
    assert "error" not in results[case][0]
    assert results[case] == [results[case][0]] * size
    assert_same_state(root / case, reference / case)
    assert_same_log(root / case, reference / case)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_order_of_talk_on_gpus_gives_the_same_bits(trained, tmp_path, monkeypatch, strategy):
    """There, flags and losses go from host to host, so that a step waits for the device once."""
    build = Stepper.__init__

    def as_on_a_gpu(self, *arguments):
        build(self, *arguments)
        self._on_host = False

    cases = [case for case in CASES if case.endswith(next(iter(OPTIMIZERS)))]
    reference, _ = trained(strategy, 3)
    monkeypatch.setattr(Stepper, "__init__", as_on_a_gpu)
    monkeypatch.setattr(Reducer, "_send_in_tail", Reducer._send_beside)
    jobs = {}
    for case in cases:
        scenario, optimizer = case.split("-")
        jobs[case] = partial(train, tmp_path / case, scenario, strategy, optimizer, steps=5)
    run_cases(3, tmp_path, jobs)
    for case in cases:
        assert outcome(tmp_path / case) == outcome(reference / case), case
