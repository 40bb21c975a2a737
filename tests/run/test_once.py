"""What a start and a save do only once, under each loop."""

import inspect
import os
from collections import Counter
from dataclasses import fields

import pytest
from released.jobs import JOBS, Witness
from support.distributed import on_ranks
from support.processes import Child
from support.training import Augmented, trainer

import surefoot
from surefoot.checkpoint import disk, manager
from surefoot.folder.reader import Reader
from surefoot.run import resume
from surefoot.run.options import Options
from surefoot.state.state import State


def counting(counts, owner, name, key=lambda *_, **__: ""):
    real = getattr(owner, name)

    def counted(*arguments, **keywords):
        counts[name, key(*arguments, **keywords)] += 1
        return real(*arguments, **keywords)

    setattr(owner, name, counted)


@pytest.mark.parametrize("name", ["run", "single", "lightning", "transformers"])
def test_a_resume_plans_once_and_reads_its_checkpoint_once(tmp_path, name):
    job = JOBS[name]
    for package in job.needs:
        pytest.importorskip(package)
    job.start(tmp_path, kill=True).wait()

    def resumed():
        os.chdir(tmp_path)
        counts = Counter()
        counting(counts, resume, "plan_resume")
        counting(counts, resume, "plan_work")
        counting(counts, disk, "open_entries")
        counting(counts, Reader, "verify")
        counting(counts, Reader, "read", lambda _, tensor, *rest: tensor)
        job.train(Witness())
        read = {tensor.partition("/")[0] for call, tensor in counts if call == "read"}
        assert {"model", "optimizer"} <= read and len({call for call, _ in counts}) == 5
        assert set(counts.values()) == {1}, counts

    assert Child(resumed).wait() == 0


def test_a_save_encodes_the_state_once(tmp_path):
    def work(rank):
        counts, save, found = Counter(), manager.CheckpointManager.save, []
        counting(counts, State, "capture")

        def watched(*arguments, **keywords):
            counts.clear()
            save(*arguments, **keywords)
            found.append(counts.total())

        manager.CheckpointManager.save = watched
        trainer(tmp_path / "run", strategy="ddp", save_every=2).fit(Augmented(), steps=4)
        return found

    assert on_ranks(2, tmp_path, work) == [[1, 1, 1]] * 2


@pytest.mark.parametrize("kind", [surefoot.Run, surefoot.Trainer])
def test_each_loop_takes_every_option_with_its_default(kind):
    parameters = inspect.signature(kind).parameters
    for option in fields(Options):
        assert parameters[option.name].default == option.metadata["default"]
