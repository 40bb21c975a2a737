"""Run folders that released versions wrote open whole, and resume. They are never regenerated.

To keep a new format, call `write(FIXTURES / "format-N", scratch)`, with the code that releases it.
"""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from support.command import surefoot as command
from support.distributed import on_ranks
from support.training import At, Augmented, Crash, cross_entropy, logged, seeded, trainer

import surefoot

FIXTURES = Path(__file__).parents[1] / "fixtures"
FORMATS = sorted(int(path.name.removeprefix("format-")) for path in FIXTURES.glob("format-*"))


def partly_frozen():
    layers = torch.nn.Linear(6, 5).requires_grad_(False), torch.nn.Tanh(), torch.nn.Linear(5, 2)
    return torch.nn.Sequential(*layers)


def with_trainer(folder, crash=False, strategy="single"):
    job = trainer(
        folder,
        model=partly_frozen,
        optimizer={"name": "AdamW", "lr": 0.01, "eps": 1e-6},
        scheduler={"name": "cosine", "warmup": 2},
        micro_batch_size=4,
        best="min:loss",
        save_every=4,
        keep=1,
        config={"note": "a fixture"},
        callbacks=[At(10)] if crash else [],
        strategy=strategy,
    )
    with contextlib.suppress(Crash):
        job.fit(Augmented(poisoned=[3]), Augmented(8), steps=14)


def with_run(folder, crash=False):
    model = seeded()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2])
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with (
        contextlib.suppress(Crash),
        surefoot.Run(folder, state, seed=0, save_every=4, keep=1) as run,
    ):
        for _ in run.epochs(3):
            for batch in run.batches(Augmented(), 8):
                if crash and run.step == 9:
                    raise Crash
                loss = cross_entropy(model, batch)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                run.log(loss=loss)
            scheduler.step()


JOBS = {"run": with_run, "trainer": with_trainer, "sharded": with_trainer}


def write(folder, scratch):
    with_run(folder / "run", crash=True)
    with_trainer(folder / "trainer", crash=True)
    on_ranks(2, scratch, lambda rank: with_trainer(folder / "sharded", True, "fsdp"))
    # A traceback names this machine's paths, and a step's record holds its processor's bits.
    for file in [*folder.rglob(".surefoot-crash"), *folder.rglob("checks.json")]:
        file.unlink()
    for log in folder.rglob("events.jsonl"):
        lines = log.read_text().splitlines(keepends=True)
        log.write_text("".join(line for line in lines if json.loads(line)["event"] != "crash"))


def test_every_format_up_to_the_present_one_is_kept(tmp_path):
    with_run(tmp_path / "new")
    present = json.loads((tmp_path / "new" / "run.json").read_text())["format"]
    assert set(range(1, present + 1)) == set(FORMATS)


@pytest.mark.parametrize("kind", JOBS)
@pytest.mark.parametrize("version", FORMATS)
def test_an_old_folder_opens_and_ends_where_a_new_run_does(tmp_path, version, kind):
    old = shutil.copytree(FIXTURES / f"format-{version}" / kind, tmp_path / "old")
    status = surefoot.status(old)
    assert (status["step"], status["finished"]) == (8, False)
    assert "No damage" in command("verify", old).ok().out

    # Close, and not equal: the fixture's first 8 steps ran on another processor.
    JOBS[kind](old)
    JOBS[kind](tmp_path / "new")
    weights = [surefoot.load_weights(tmp_path / name) for name in ("old", "new")]
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    assert dict(logged(old)) == pytest.approx(dict(logged(tmp_path / "new")), abs=1e-4)
