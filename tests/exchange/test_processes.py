"""An imported or branched run may go on under another strategy."""

from functools import partial

import pytest
from support import exchange as ex
from support.distributed import run_cases

import surefoot

ADAM = {"name": "AdamW", "lr": 0.001, "weight_decay": 0.1, "eps": 1e-6}
STRATEGIES = ("ddp", "fsdp")


def train(folder, strategy="single", steps=6, optimizer=ADAM):
    trainer = ex.trainer(folder, optimizer=optimizer, scheduler=ex.decay, strategy=strategy)
    return trainer.fit(ex.DATA, steps=steps).step


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("processes")
    old = ex.saprot(ex.plain(ex.two_groups, steps=3), root)
    train(root / "parent", steps=3, optimizer={**ADAM, "lr": 0.01, "weight_decay": 0.0})
    cases = {}
    for strategy in ("single", *STRATEGIES):
        surefoot.import_checkpoint(old, root / f"import-{strategy}")
        surefoot.branch(root / "parent", root / f"branch-{strategy}")
        for name in (f"import-{strategy}", f"branch-{strategy}"):
            cases[name] = partial(train, root / name, strategy)
    for name in ("import-single", "branch-single"):
        cases.pop(name)()
    assert run_cases(2, root / "scratch", cases) == {name: [6, 6] for name in cases}
    return root


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("start", ["import", "branch"])
def test_two_processes_match_one(root, start, strategy):
    weights = (surefoot.load_weights(root / f"{start}-{each}") for each in (strategy, "single"))
    ex.assert_same(*weights, 1e-6)
