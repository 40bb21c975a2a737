"""The readers: every format gives torch's own values, and no file runs code."""

import argparse
import collections
import dataclasses
import json
import os
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from support import exchange as ex
from support.command import surefoot as command
from torch import nn

import surefoot
from surefoot import SurefootError
from surefoot.convert.importing.files import read_file
from surefoot.convert.importing.reading import read_checkpoint


class Calls:
    def __init__(self, function, *args):
        self.call = function, args

    def __reduce__(self):
        return self.call


@dataclasses.dataclass
class Config:
    marker: str

    def __setstate__(self, state):
        Path(state["marker"]).touch()


class Attributes(dict):
    pass


def touch(path):
    Path(path).touch()


FORMS = [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 4}]


@pytest.mark.parametrize("form", FORMS)
def test_values_are_those_that_were_saved(tmp_path, form):
    base = torch.randn(4, 6)
    tensors = {
        "views": [base, base.t(), base[1:, ::2], base[2, 3], torch.arange(3).expand(2, 3)],
        "types": [base.to(dtype) for dtype in (torch.bfloat16, torch.half, torch.int8, torch.bool)],
        "others": [
            torch.empty(0, 3),
            nn.Parameter(base),
            torch.randn(2, dtype=torch.cfloat).conj(),
        ],
        "arrays": [np.arange(6, dtype="u4").reshape(2, 3).T, np.float32(1.5)],
    }
    if not form:
        tensors["types"].append(torch.tensor([1, 2], dtype=torch.uint16))
    plain = {"a": Attributes(b=(1, {2})), "c": collections.Counter([3]), "d": b"\xff"}
    plain |= {"e": collections.defaultdict(list, f=[torch.float16])}
    torch.save({"tensors": tensors, "plain": plain}, tmp_path / "file", **form)
    found = read_file(tmp_path / "file")
    assert found["plain"] == plain
    torch.testing.assert_close(found["tensors"], tensors, rtol=0, atol=0)


@pytest.mark.parametrize("form", FORMS)
def test_no_file_runs_code(tmp_path, form):
    marker, path = str(tmp_path / "marker"), tmp_path / "file.ckpt"
    hostile = [
        Calls(os.mkdir, marker),
        Calls(open, marker, "w"),
        Calls(exec, f"open({marker!r}, 'w')"),
    ]
    unknown = [Calls(touch, marker), Config(marker), np.array([Calls(touch, marker)], dtype=object)]
    unknown += [Calls(pickle.loads, pickle.dumps(hostile[0])), Calls(Path(marker).touch)]
    weights = ex.Net().state_dict()
    for payload in hostile:
        torch.save({"state_dict": weights, "hyper_parameters": payload}, path, **form)
        with pytest.raises(SurefootError, match="would run code"):
            read_checkpoint(path)
    for payload in unknown:
        torch.save({"state_dict": weights, "hyper_parameters": payload}, path, **form)
        ex.assert_same(read_checkpoint(path).weights, weights)
    assert not os.path.exists(marker)
    torch.load(path, weights_only=False)  # the file is live: ordinary unpickling does run it
    assert os.path.exists(marker)


def test_a_foreign_config_is_named_and_its_tensors_are_imported(tmp_path):
    weights, marker = ex.Net().state_dict(), tmp_path / "marker"
    content = {"state_dict": weights, "loops": {}, "hyper_parameters": Config(str(marker))}
    torch.save(content, tmp_path / "last.ckpt")
    text = command("import", tmp_path / "last.ckpt", "--out", tmp_path / "run").ok().out
    assert "Config, a class that is never loaded" in text
    assert not marker.exists()
    ex.assert_same(surefoot.load_weights(tmp_path / "run"), weights)


@pytest.mark.parametrize("form", FORMS[:2])
def test_damaged_files_give_a_message_or_else_load(tmp_path, form):
    path = ex.lightning(ex.plain(steps=1), tmp_path)
    torch.save(torch.load(path, weights_only=False), path, **form)
    sound, weights, rng = path.read_bytes(), read_checkpoint(path).weights, random.Random(0)
    weights = {key: tensor.clone() for key, tensor in weights.items()}
    refused = 0
    for attempt in range(150):
        data, place = bytearray(sound), rng.randrange(len(sound))
        data[place] ^= 1 << rng.randrange(8)
        path.write_bytes(data[:place] if attempt % 5 == 0 else data)
        try:
            found = read_checkpoint(path).weights
        except SurefootError:
            refused += 1
        else:
            if not form:  # the zip format has checksums
                ex.assert_same(found, weights)
    assert refused > 30


def test_a_tensor_cannot_reach_past_its_data(tmp_path):
    storage = torch.ones(2)._typed_storage()
    for shape, strides in (((3,), (1,)), ((1 << 40,), (0,))):
        tensor = Calls(torch._utils._rebuild_tensor_v2, storage, 0, shape, strides, False, {})
        torch.save({"weight": tensor}, tmp_path / "file")
        with pytest.raises(SurefootError, match="cannot be read"):
            read_file(tmp_path / "file")


def test_a_whole_pickled_module_and_a_zipped_again_file(tmp_path):
    model = nn.Sequential(ex.Net(), nn.BatchNorm1d(4))
    model.register_buffer("scratch", torch.ones(1), persistent=False)
    torch.save(model, tmp_path / "whole.pt")
    with (
        zipfile.ZipFile(tmp_path / "whole.pt") as old,
        zipfile.ZipFile(tmp_path / "small.pt", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    for name in ("whole.pt", "small.pt"):
        ex.assert_same(read_checkpoint(tmp_path / name).weights, model)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"a,b\n1,2\n", "neither"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ({"epoch": 3, "args": argparse.Namespace()}, "no weights.*epoch, args"),
        ({"g": {"w": torch.ones(1)}, "d": {"w": torch.ones(1)}}, "several state dicts"),
        ({"MODEL_STATE": [1]}, "not a state dict"),
        (torch.ones(2), "no weights"),
    ],
)
def test_what_is_not_a_checkpoint_is_named(tmp_path, content, message):
    path = tmp_path / "file.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(SurefootError, match=message):
        surefoot.import_checkpoint(path, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.fixture
def sharded(tmp_path):
    """The weak-to-strong layout: shards with an index, and DataParallel inside the model."""
    model = nn.ModuleDict({"transformer": ex.Net(), "score": nn.Linear(4, 2)})
    weights = {
        k.replace("transformer.", "transformer.module."): v for k, v in model.state_dict().items()
    }
    names = {key: f"pytorch_model-0000{1 + n % 2}-of-00002.bin" for n, key in enumerate(weights)}
    for name in set(names.values()):
        torch.save({k: v for k, v in weights.items() if names[k] == name}, tmp_path / name)
    index = tmp_path / "pytorch_model.bin.index.json"
    index.write_text(json.dumps({"weight_map": names}), encoding="utf-8-sig")
    return model, index


def test_shards_are_found_beside_their_index(sharded, tmp_path):
    model, index = sharded
    for number, source in enumerate([tmp_path, index, next(tmp_path.glob("*00002.bin"))]):
        surefoot.import_checkpoint(source, tmp_path / str(number))
        ex.assert_same(surefoot.load_weights(tmp_path / str(number)), model)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"weight_map": {"a": "../other.bin"}}', "outside its folder"),
        ('{"weight_map": {"a": "gone.bin"}}', "missing"),
        ('{"weight_map": {"a": "pytorch_model-00001-of-00002.bin"}}', "different saves"),
        ('{"weight_map": ["a"]}', "not an index"),
        ('{"weight_map": {', "not valid JSON"),
    ],
)
def test_a_bad_index_is_refused(sharded, text, message):
    sharded[1].write_text(text)
    with pytest.raises(SurefootError, match=message):
        read_checkpoint(sharded[1].parent)


def test_matching_reports_each_kind_and_leaves_the_rest_alone(tmp_path):
    old, new = ex.Net(0), ex.Net(1)
    old.extra, new.head, new.decoder.down = nn.Linear(1, 1), nn.Linear(1, 1), nn.Linear(4, 2)
    untouched = new.decoder.down.weight.clone()
    weights = {f"module._orig_mod.model.{k}": v.half() for k, v in old.state_dict().items()}
    safetensors.torch.save_file(weights, tmp_path / "old.safetensors")
    match = surefoot.load_matching(nn.DataParallel(new), tmp_path / "old.safetensors")
    assert len(match.loaded) == 10
    assert match.missing == ("head.weight", "head.bias")
    assert set(match.unused) == {"model.extra.weight", "model.extra.bias"}
    assert match.mismatched == ("decoder.down.weight", "decoder.down.bias")
    ex.assert_same(new.encoder, old.encoder.half().float())
    assert torch.equal(new.decoder.down.weight, untouched)


def test_matching_reads_a_run_and_keeps_a_real_child_named_module(tmp_path):
    def build(seed):
        return nn.ModuleDict({"module": ex.Net(seed)})

    with surefoot.Run(tmp_path / "run", {"model": build(0)}):
        torch.save(build(0).state_dict(), tmp_path / "file.pt")
    for source in (tmp_path / "run", tmp_path / "file.pt", build(0).state_dict()):
        model = build(1)
        assert not surefoot.load_matching(model, source).missing
        ex.assert_same(model, build(0))


def test_matching_refuses_when_nothing_fits():
    with pytest.raises(SurefootError, match=r"No weight .* fits.*encoder.up.weight \[4, 4\]"):
        surefoot.load_matching(nn.Linear(4, 4), ex.Net().state_dict())
