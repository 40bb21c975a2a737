"""Exports hold the chosen weights, and never replace anything unasked."""

import pytest
import safetensors
import torch
from safetensors.torch import load_file
from support import exchange as ex
from support.command import surefoot as command
from torch import nn

import surefoot
from surefoot import SurefootError

SCORES = [0.9, 0.25, 0.3, 0.8, 0.4, 0.7]


def build():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)).bfloat16()
    model[1].weight = model[0].weight
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """After step n, every number is n. The best steps are 2, 3 and 5."""
    folder, model = tmp_path_factory.mktemp("export") / "run", build()
    state = {"model": model, "ema": nn.Linear(1, 1)}
    with surefoot.Run(
        folder, state, keep=1, keep_best=3, best="min:valid/loss", progress=False
    ) as run:
        for step in run.steps(6):
            for tensor in model.state_dict().values():
                tensor.fill_(step + 1)
            run.log({"valid/loss": SCORES[step]})
    return folder


@pytest.mark.parametrize(("which", "step"), [(None, 6), ("best", 2), (5, 5)])
@pytest.mark.parametrize(("name", "load"), [("w.safetensors", load_file), ("w.pt", torch.load)])
def test_a_file_loads_strictly(folder, tmp_path, which, step, name, load):
    weights = load(surefoot.export(folder, tmp_path / name, which=which))
    build().load_state_dict(weights)
    ex.assert_same(weights, surefoot.load_weights(folder, step))
    assert (weights["0.weight"] is weights["1.weight"]) == (name == "w.pt")
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_the_average_of_the_best_three_leaves_them_there(folder, tmp_path):
    weights = load_file(
        surefoot.export(folder, tmp_path / "mean.safetensors", average=3, fp32=True)
    )
    count = weights.pop("2.num_batches_tracked")
    assert (count.dtype, count.item()) == (torch.int64, 2)
    assert all(torch.equal(t, torch.full(t.shape, 10 / 3)) for t in weights.values())
    assert [each["step"] for each in surefoot.status(folder)["checkpoints"]] == [2, 3, 5, 6]


def test_the_command_fills_the_name_and_stores_the_information(folder, tmp_path):
    name = tmp_path / "{task}-{step:03d}-{valid/loss:.2f}.safetensors"
    words = ["export", folder, name, "--best", "--info", "task=../a=b"]
    path = tmp_path / ".._a=b-002-0.25.safetensors"
    assert command(*words).ok().out == f"{path}\n"
    with safetensors.safe_open(path, "pt") as file:
        assert file.metadata() == {"format": "pt", "task": "../a=b"}
    path.write_text("mine")
    assert "--overwrite" in command(*words).refused()
    assert path.read_text() == "mine"
    command(*words, "--overwrite").ok()
    assert load_file(path)["0.bias"].tolist() == [2, 2]


def test_a_torch_file_with_information_can_be_imported(folder, tmp_path):
    path = surefoot.export(folder, tmp_path / "w.pt", info={"classes": ["a", "b"]})
    assert torch.load(path)["classes"] == ["a", "b"]
    surefoot.import_checkpoint(path, tmp_path / "run")
    assert (
        surefoot.status(tmp_path / "run")["fingerprint"] == surefoot.status(folder)["fingerprint"]
    )


def test_another_entry_into_a_folder_that_keeps_its_files(folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    surefoot.export(folder, tmp_path, entry="ema", overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "notes.txt"]
    assert load_file(tmp_path / "model.safetensors").keys() == {"weight", "bias"}


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("{step.__class__}.pt", {}, "has no"),
        ("{step[0]}.pt", {}, "has no"),
        ("{valid/los}.pt", {}, "Did you mean 'valid/loss'"),
        ("{step:{step}}.pt", {}, "cannot take the format"),
        ("{step:999999999}.pt", {}, "cannot take the format"),
        ("{valid/loss:d}.pt", {}, "cannot take the format"),
        ("{step.pt", {}, "not a valid template"),
        ("w.pt", {"average": 4}, "keep_best=4"),
        ("w.pt", {"average": 2, "which": 3}, "cannot go with"),
        ("w.pt", {"which": 4}, "steps kept are"),
        ("w.pt", {"entry": "emma"}, "Did you mean 'ema'"),
        ("w.pt", {"info": {"model": "mine"}}, "Rename"),
        ("w.pt", {"info": {"config": object()}}, "info is a dict"),
    ],
)
def test_bad_requests_write_nothing(folder, tmp_path, name, options, message):
    with pytest.raises(SurefootError, match=message):
        surefoot.export(folder, tmp_path / name, **options)
    assert not list(tmp_path.iterdir())


def test_a_refused_export_leaves_no_new_folder(folder, tmp_path):
    with pytest.raises(SurefootError, match="no weights under the entry"):
        surefoot.export(folder, tmp_path / "new" / "newer" / "w.pt", entry="nope")
    assert not any(tmp_path.iterdir())


def test_a_failed_write_keeps_the_old_file(folder, tmp_path, monkeypatch):
    def full(content, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    (tmp_path / "w.pt").write_text("old")
    monkeypatch.setattr(torch, "save", full)
    with pytest.raises(SurefootError, match="No space left"):
        surefoot.export(folder, tmp_path / "w.pt", overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_overwriting_removes_what_only_the_earlier_export_wrote(folder, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    surefoot.export(folder, tmp_path, info={"task": "old"}, overwrite=True)
    surefoot.export(folder, tmp_path, overwrite=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "model.safetensors"]


def test_overwriting_keeps_and_names_a_file_that_was_edited_since(folder, tmp_path, caplog):
    surefoot.export(folder, tmp_path, info={"task": "old"})
    info = tmp_path / "info.json"
    info.write_text(info.read_text().replace("old", "own"))
    surefoot.export(folder, tmp_path, overwrite=True)
    assert "own" in info.read_text() and "info.json" in caplog.text


@pytest.mark.parametrize("record", ["{", "[1]", "outside"])
def test_a_spoilt_list_of_exported_files_deletes_nothing(folder, tmp_path, record):
    out = surefoot.export(folder, tmp_path / "out", format="folder", info={"task": "old"})
    (tmp_path / "info.json").write_bytes((out / "info.json").read_bytes())
    listed = out / ".surefoot-export"
    outside = listed.read_text().replace("info.json", "../info.json")
    listed.write_text(outside if record == "outside" else record)
    surefoot.export(folder, out, overwrite=True)
    assert (tmp_path / "info.json").exists() and (out / "info.json").exists()
