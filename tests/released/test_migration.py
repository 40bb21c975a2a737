"""What the migration from format 1 does beyond what the kept folders show."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from released.jobs import JOBS
from support.command import surefoot as command

import surefoot
from surefoot.folder.migrate import migrate
from surefoot.state.modes import Modes
from surefoot.state.state import State
from surefoot.state.tree import decode, encode

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-0.2.0"


def migrated(entries):
    trees = {name: encode(value, name, {}) for name, value in entries.items()}
    manifest = {"step": 1, "tensors": {}, "run": {}, "state": {"entries": trees}}
    return {
        name: decode(tree, None) for name, tree in migrate(manifest)["state"]["entries"].items()
    }


@pytest.mark.parametrize("loop", ["Run", "Trainer"])
def test_what_training_had_frozen_or_put_in_another_mode_comes_back(loop):
    if loop == "Run":
        flags = {
            "requires_grad": {"0.bias": False},
            "training": {"model/": False, "model/1.": False},
        }
        old = {"_gradients": {"pending": {}, "zero": [], "kept": False, **flags}}
    else:
        changed = {"_orig_mod.0.bias/requires_grad": False, "_orig_mod/training": False}
        changed["_orig_mod.1/training"] = False  # as torch.compile names them
        old = {"_switches": {"phase": "train", "changed": changed}}
    model = torch.nn.Sequential(torch.nn.Linear(1, 1), torch.nn.Dropout())
    modes = Modes(State({"model": model}), phased=loop == "Trainer")
    modes.restore(migrated(old)["_modes"])
    if loop == "Trainer":
        modes.enter("train")
    assert [each.training for each in model.modules()] == [False, True, False]
    assert [each.requires_grad for each in model.parameters()] == [True, False]


def test_an_integrations_bad_steps_in_a_row_still_count():
    entries = migrated({"_counts": {"skips_in_a_row": 9, "groups": [1]}})
    assert (entries["_guard"]["streak"], entries["_counts"]) == (9, {"groups": [1]})


def test_a_run_that_ignored_its_offsets_predicts_and_exports_and_says_why_it_stops(
    tmp_path, monkeypatch
):
    """0.2 knew its data by the clips, so it wrote the same folder for a list with offsets."""
    for package in JOBS["speech"].needs:
        pytest.importorskip(package)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(RELEASE / "inputs", "inputs")
    with tarfile.open(RELEASE / "speech" / "killed.tar.xz") as archive:
        archive.extractall(filter="data")
    listed = Path("inputs/speech/train.jsonl")
    rows = [json.loads(line) | {"offset": 0.05} for line in listed.read_text().splitlines()]
    listed.write_text("".join(json.dumps(row) + "\n" for row in rows))

    before = surefoot.status("run")
    said = command("train", "speech", "--out", "run").refused()
    assert "ignored the offsets" in said and "init_from=run" in said
    assert surefoot.status("run")["checkpoints"] == before["checkpoints"]
    assert len(command("predict", "run", "--data", listed).ok().rows()) == len(rows)
    command("export", "run", "weights.safetensors").ok()


def test_only_a_run_that_misread_is_marked():
    def extra(**settings):
        info = {"extra": {"recipe": "protein", "given": [], "settings": settings}}
        return migrate(info)["extra"]

    assert "NA" in extra()["misreading"] and "NA" in extra(keep_na=True)["misreading"]
    assert "misreading" not in extra(keep_na=False)
    assert "keep_na" not in extra(keep_na=True)["settings"]
