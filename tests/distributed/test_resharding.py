"""A checkpoint resumes under any strategy, on any number of processes."""

import shutil
from functools import partial

import pytest
from support.distributed import run_cases
from support.distributed_scenarios import assert_same_log, assert_same_state, by_tokens, train

import surefoot

ENGINES = ("ddp", "fsdp")
RESUMES = [(old, new, size) for old in ENGINES for new in ENGINES for size in (1, 3)]


def go_on(folder, strategy, steps, **changes):
    return train(folder, "tied", strategy, steps=steps, eval_every=3, **changes)


def resume(folder, strategy):
    return go_on(folder, strategy, 6)


def save_again(folder, strategy):
    """A step of weight 0 changes nothing, so its checkpoint holds exactly what was loaded."""

    def nothing(model, batch):
        return surefoot.Loss(by_tokens(model, batch).value, weight=0)

    return go_on(folder, strategy, 4, loss_fn=nothing)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("resharding")
    results = run_cases(1, root, {"straight": partial(go_on, root / "straight", "single", 6)})
    results |= run_cases(2, root, {old: partial(go_on, root / old, old, 3) for old in ENGINES})
    for size in (1, 3):
        cases = {}
        for old, new, _ in (each for each in RESUMES if each[2] == size):
            for work in (resume, save_again):
                folder = shutil.copytree(root / old, root / f"{work.__name__}-{old}-{new}-{size}")
                cases[folder.name] = partial(work, folder, new)
        results |= run_cases(size, root, cases)
    assert not any("error" in result for ranks in results.values() for result in ranks), results
    return root


@pytest.mark.parametrize(("old", "new", "size"), RESUMES)
def test_saved_on_two_and_resumed_elsewhere(root, old, new, size):
    again, folder = (root / f"{name}-{old}-{new}-{size}" for name in ("save_again", "resume"))
    assert surefoot.status(again)["step"] == 4
    assert_same_state(again, root / old, within=0)
    assert_same_state(folder, root / "straight")
    assert_same_log(folder, root / "straight")
