"""Damaged, moved and half-deleted run folders, resumed end to end."""

import json
import shutil

import pytest
import torch
from support import survivor
from support.command import surefoot as command
from support.folders import DAMAGES, contents, flip
from support.processes import Child, die, wait_until

import surefoot
from surefoot.errors import Damage, StorageError
from surefoot.folder.folder import RunFolder
from surefoot.folder.verify import verify

STATE, FROZEN = "state-00000.safetensors", "frozen-00000.safetensors"


def killed_in_step_6(path, **options):
    def each(run):
        if run.step == 5:
            wait_until(lambda: 4 in RunFolder(path).steps())
            die()

    assert Child(survivor.loop, path, each=each, **options).wait() == -9


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    path = tmp_path_factory.mktemp("made")
    survivor.loop(path / "straight")
    killed_in_step_6(path / "killed")
    return path


@pytest.fixture(scope="module")
def expected(made):
    return survivor.outcome(made / "straight")


@pytest.fixture
def path(made, tmp_path):
    """A copy, with no hard links, of a killed run that has steps 0, 2 and 4."""
    return shutil.copytree(made / "killed", tmp_path / "run")


def events(path, kind):
    return [event for event in RunFolder(path).events.read() if event["event"] == kind]


@pytest.mark.parametrize("file", [STATE, "manifest.json"])
@pytest.mark.parametrize("kind", DAMAGES)
def test_damage_is_named_and_set_aside_and_the_bits_are_the_same(path, expected, file, kind):
    name = f"checkpoints/step-00000004/{file}"
    DAMAGES[kind](path / name)
    evidence = contents(path / "checkpoints/step-00000004")
    assert [damage.file for damage in verify(path).damage] == [name]
    assert survivor.loop(path) == 2
    assert survivor.outcome(path) == expected
    assert [event["file"] for event in events(path, "damage")] == [name]
    (aside,) = surefoot.status(path)["aside"]
    assert contents(aside["path"]) == evidence
    assert aside["size"] == sum(map(len, evidence.values()))
    assert verify(path).damage == []


def test_the_commands_name_the_damage(path):
    command("verify", path).ok()
    flip(path / "checkpoints/step-00000002" / STATE, -1)
    result = command("verify", path)
    assert result.status == 1
    assert f"step-00000002/{STATE}" in result.out + result.err


def test_the_run_falls_back_past_several_damaged_checkpoints(path, expected):
    shutil.rmtree(path / "checkpoints/step-00000004")
    flip(path / "checkpoints/step-00000002" / STATE, -1)
    assert survivor.loop(path) == 0
    assert survivor.outcome(path) == expected


@pytest.mark.parametrize("loss", ["state", "manifests", "folders", "manifests and logs"])
def test_with_no_sound_checkpoint_every_try_is_refused(path, expected, loss):
    for step in (path / "checkpoints").iterdir():
        if loss == "folders":
            shutil.rmtree(step)
        else:
            (step / (STATE if loss == "state" else "manifest.json")).unlink()
    if "logs" in loss:
        (path / "metrics.jsonl").unlink()
    before = contents(path / "checkpoints")
    for seed in (0, 0, 1):
        with pytest.raises(StorageError, match="no sound checkpoint"):
            survivor.loop(path, seed=seed)
    assert contents(path / "checkpoints") == before
    assert survivor.loop(path, fresh=True) == 0
    assert survivor.outcome(path) == expected


def test_a_damaged_final_checkpoint_is_trained_again(tmp_path):
    survivor.fit(tmp_path)
    expected = survivor.outcome(tmp_path)
    flip(tmp_path / "checkpoints/step-00000006" / STATE, -1)
    with pytest.raises(Damage, match=STATE):
        surefoot.load_weights(tmp_path)
    survivor.fit(tmp_path)
    assert survivor.outcome(tmp_path) == expected


@pytest.mark.parametrize("kind", ["flipped", "emptied", "missing"])
def test_damaged_settings_are_rebuilt_and_still_guard_the_run(path, expected, kind):
    DAMAGES[kind](path / "run.json")
    with pytest.raises(surefoot.SurefootError, match="seed"):
        survivor.loop(path, seed=1)
    assert survivor.loop(path) == 4
    assert survivor.outcome(path) == expected
    assert verify(path).damage == []


def test_torn_last_lines_are_harmless(path, expected):
    for name in ("metrics.jsonl", "events.jsonl"):
        with open(path / name, "a") as log:
            log.write('{"step": 6, "lo')
    assert survivor.loop(path) == 4
    assert survivor.outcome(path) == expected
    assert all(map(json.loads, (path / "events.jsonl").read_text().splitlines()))


@pytest.mark.parametrize("name", ["run.json", "checkpoints/step-00000004/manifest.json"])
def test_a_newer_format_stops_the_run_and_nothing_is_set_aside(path, name):
    (path / name).write_text(json.dumps(json.loads((path / name).read_text()) | {"format": 4}))
    with pytest.raises(StorageError, match="Upgrade surefoot"):
        survivor.loop(path)
    assert RunFolder(path).steps() == [0, 2, 4]


def test_a_moved_folder_resumes_and_each_step_is_complete_by_itself(tmp_path, expected):
    killed_in_step_6(tmp_path / "here")
    path = (tmp_path / "here").rename(tmp_path / "there")
    for step in (0, 2):
        shutil.rmtree(RunFolder(path).step_path(step))
    assert survivor.loop(path) == 4
    assert survivor.outcome(path) == expected


@pytest.mark.parametrize("kind", ["flipped at the end", "truncated"])
def test_damage_to_the_shared_frozen_file_is_repaired_in_every_step(tmp_path, expected, kind):
    killed_in_step_6(tmp_path)
    DAMAGES[kind](tmp_path / "checkpoints/step-00000004" / FROZEN)
    assert len(verify(tmp_path).damage) == 3
    assert survivor.loop(tmp_path) == 4
    assert survivor.outcome(tmp_path) == expected
    assert verify(tmp_path).damage == []
    assert len({file.stat().st_ino for file in tmp_path.rglob(FROZEN)}) == 1


@pytest.mark.parametrize("kind", ["missing", "truncated"])
def test_a_live_run_outlives_the_frozen_file_that_it_shares(tmp_path, expected, kind):
    def each(run):
        if run.step == 3:
            DAMAGES[kind](tmp_path / "checkpoints/step-00000002" / FROZEN)

    survivor.loop(tmp_path, each=each, background_save=False)
    assert survivor.outcome(tmp_path) == expected


def test_a_damaged_frozen_file_is_not_repaired_from_other_weights(path, monkeypatch):
    for file in path.rglob(FROZEN):
        flip(file, -1)
    model, data = survivor.build()
    with torch.no_grad():
        model[0].weight[0, 0] += 1
    monkeypatch.setattr(survivor, "build", lambda width: (model, data))
    with pytest.raises(StorageError, match=FROZEN):
        survivor.loop(path)
