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
@pytest.mark.parametrize("size", [2, pytest.param(3, marks=pytest.mark.slow)])
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_matches_one_process(trained, strategy, size, case):
    (root, results), (reference, _) = trained(strategy, size), trained("single", 1)
    assert "error" not in results[case][0]
    assert results[case] == [results[case][0]] * size
    assert_same_state(root / case, reference / case)
    assert_same_log(root / case, reference / case)
