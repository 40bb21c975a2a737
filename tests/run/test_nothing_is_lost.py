"""No checkpoint is deleted for one that cannot take its place."""

import enum
import shutil

import numpy as np
import pytest
import torch
from support.training import At, Augmented, Crash, contents, events, kept, lines, trainer

import surefoot
from surefoot.folder.folder import RunFolder
from surefoot.run.log import RunLog
from surefoot.storage import disk


def count(folder, steps, each=lambda run: None, **options):
    value = torch.zeros(1)
    options = {"seed": 0, "save_every": 2, "keep": 1, "background_save": False} | options
    with surefoot.Run(folder, {"value": value}, progress=False, **options) as run:
        for _ in run.steps(steps):
            value += 1
            each(run)


class Split(enum.StrEnum):
    VALID = "valid"


def test_keys_that_are_not_text_survive_a_resume(tmp_path):
    keys = [0, 0.5, None, True, np.int64(7), torch.tensor(8), Split.VALID]
    for steps in (3, 6):
        count(tmp_path, steps, lambda run: run.log(dict.fromkeys(keys, 1.5)))
    expected = dict.fromkeys(["0", "0.5", "null", "true", "7", "8", "valid"], 1.5)
    assert RunFolder(tmp_path).manifest(6).record.metrics == expected
    assert lines(tmp_path)[-1] == {"step": 6, **expected}


def test_other_keys_are_refused_as_they_are_logged(tmp_path):
    with pytest.raises(surefoot.SurefootError, match=r"logged under \('a', 1\), a tuple"):
        count(tmp_path, 3, lambda run: run.log({("a", 1): 0.5}))
    assert kept(tmp_path) == [0]


def test_a_manifest_that_the_reader_refuses_is_not_committed(tmp_path, monkeypatch):
    def spoil(run):
        if run.step == 2:
            monkeypatch.setattr(RunLog, "newest_as_json", lambda self: {1: 0.1, "1": 0.2})

    with pytest.raises(surefoot.SurefootError, match="Step 4 was not saved"):
        count(tmp_path, 8, spoil)
    assert RunFolder(tmp_path).steps() == [2]


def test_a_manifest_that_the_disk_spoils_deletes_nothing(tmp_path, monkeypatch):
    write = disk.write

    def lossy(fd, buffers):
        return write(fd, [bytes(each).replace(b'"step":4,', b'"step":5,') for each in buffers])

    monkeypatch.setattr(disk, "write", lossy)
    with pytest.raises(surefoot.SurefootError, match="manifest"):
        count(tmp_path, 8)
    assert kept(tmp_path) == [2]


@pytest.mark.parametrize("lock", ["auto", "lease"])
@pytest.mark.parametrize("change", ["moved", "deleted", "replaced"])
def test_a_job_commits_only_into_its_own_run(tmp_path, monkeypatch, change, lock):
    monkeypatch.setenv("SUREFOOT_LOCK", lock)
    folder, seen = tmp_path / "run", {}

    def interfere(run):
        if run.step == 4:
            shutil.rmtree(folder) if change == "deleted" else folder.rename(tmp_path / "old")
            if change == "replaced":
                shutil.copytree(tmp_path / "other", folder)
            seen.update(contents(folder))

    count(tmp_path / "other", 3, config={"other": True})
    with pytest.raises(surefoot.SurefootError, match="moved, deleted or replaced"):
        count(folder, 9, interfere)
    assert {k: v for k, v in contents(folder).items() if "lease" not in k.name} == seen
    if change != "deleted":
        assert kept(tmp_path / "old") == [4]


def test_a_lost_run_json_does_not_stop_the_job(tmp_path):
    count(tmp_path, 6, lambda run: (tmp_path / "run.json").unlink(missing_ok=True))
    assert kept(tmp_path) == [6]


def test_what_was_kept_for_good_stays_whatever_later_starts_pass(tmp_path):
    count(tmp_path, 9, keep_every=4)
    count(tmp_path, 15, keep_every=3)
    count(tmp_path, 20)
    count(tmp_path, 22)
    assert kept(tmp_path) == [0, 4, 8, 9, 12, 15, 22]


def test_a_checkpoint_can_be_asked_for_and_kept(tmp_path):
    count(tmp_path, 8, lambda run: run.step == 2 and run._session.control.request(keep=True))
    count(tmp_path, 12)
    assert kept(tmp_path) == [3, 12]
    assert [each["step"] for each in events(tmp_path, "checkpoint")][:4] == [0, 2, 3, 4]


def test_a_branch_does_not_inherit_what_its_parent_keeps(tmp_path):
    count(tmp_path / "a", 4, keep_every=4)
    surefoot.branch(tmp_path / "a", tmp_path / "b")
    count(tmp_path / "b", 8)
    assert kept(tmp_path / "b") == [8]


@pytest.mark.parametrize("crash", [False, True])
def test_the_best_checkpoint_survives_a_rollback_past_its_successor(tmp_path, crash):
    def loss(model, batch, info):
        updates = model.weight.sum()
        if info.training:
            return (1 + updates.detach() - updates) * (1000 if info.step == 31 else 1)
        return torch.tensor({5: 0.5, 30: 0.4}.get(round(updates.item()), 0.9))

    def fit(*callbacks):
        model = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(model.weight)
        options = {"best": "min:loss", "spike": True, "eval_every": 5, "save_every": 5, "keep": 1}
        job = trainer(
            tmp_path,
            loss,
            model,
            optimizer={"name": "SGD", "lr": 1},
            callbacks=callbacks,
            **options,
        )
        job.fit(Augmented(8), Augmented(8), steps=33)

    if crash:
        with pytest.raises(Crash):
            fit(At(31))
    fit()
    assert events(tmp_path, "rollback")
    assert surefoot.load_weights(tmp_path, which="best")["weight"] == 5


def test_a_kept_step_that_a_rollback_undoes_is_saved_again(tmp_path, caplog):
    def loss(model, batch, info):
        return (1 + 0 * model.weight.sum()) * (1000 if info.step == 19 else 1)

    asked = []
    once = At(18, lambda job: asked or asked.append(job.save()))
    options = {"spike": True, "save_every": 5, "keep": 1, "callbacks": [once]}
    trainer(tmp_path, loss, torch.nn.Linear(1, 1), **options).fit(Augmented(8), steps=60)
    assert events(tmp_path, "rollback") and 18 in kept(tmp_path)
    assert "Step 18 was kept for good" in caplog.text
