"""The checkpoint manager, and the records that it reads."""

import json
from pathlib import Path

import pytest
import torch
from support.folders import flip
from support.training import Augmented, trainer

import surefoot
from surefoot.checkpoint.disk import Saving
from surefoot.checkpoint.manager import CheckpointManager
from surefoot.checkpoint.retention import Best
from surefoot.data import Cursor
from surefoot.folder.folder import RunFolder
from surefoot.folder.records import CheckpointRecord, RunInfo
from surefoot.group import Topology


@pytest.fixture
def saved(tmp_path):
    """Steps 1 to 4. tests/launch/test_memory.py covers the memory tier."""
    value, folder = torch.zeros(3), RunFolder(tmp_path)
    folder.claim()
    manager = CheckpointManager(
        folder, {"value": value}, Topology(), Saving(keep=9), Best(None, 1), list
    )
    for step in range(1, 5):
        value.fill_(step)
        manager.save(step, Cursor(0, step, step), CheckpointRecord(), block=True)
    value.zero_()
    yield manager, value, folder
    folder.release()


def test_finding_loads_nothing(saved):
    manager, value, _ = saved
    found = manager.newest_sound()
    assert (found.step, found.cursor, value.tolist()) == (4, Cursor(0, 4, 4), [0] * 3)
    manager.restore(found)
    assert value.tolist() == [4] * 3


def test_a_damaged_step_is_set_aside_only_by_the_restore(saved):
    manager, value, folder = saved
    flip(Path(folder.step_path(4)) / "state-00000.safetensors")
    found = manager.newest_sound()
    assert folder.steps() == [1, 2, 3, 4]
    manager.restore(found)
    assert (value[0], folder.steps()) == (3, [1, 2, 3])


def test_a_rollback_sets_later_steps_aside(saved):
    manager, value, folder = saved
    manager.restore(manager.newest_sound(at_most=2))
    assert (value[0], folder.steps()) == (2, [1, 2])


def test_records_give_back_what_they_read(tmp_path):
    job = trainer(tmp_path / "a", best="min:loss")
    job.fit(Augmented(), Augmented(8), steps=2)
    surefoot.branch(tmp_path / "a", tmp_path / "b")
    for folder in (RunFolder(tmp_path / "a"), RunFolder(tmp_path / "b")):
        info, manifest = folder.read_info(), folder.resolve("last")
        assert {"format": 2, **RunInfo.of(info).as_json()} == info
        assert json.dumps(manifest.record.as_json()) == json.dumps(manifest.run)


@pytest.mark.parametrize("content", [None, [], {"target": 3, "origin": "x", "failures": "2"}])
def test_values_of_the_wrong_type_read_as_defaults(content):
    assert RunInfo.of(content) == RunInfo()
