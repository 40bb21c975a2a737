"""The manifest reader, against files whose own checksum is right and whose content is not."""

import copy
import json
import random
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.folders import FILE, load, payload, save

from surefoot.errors import Damage, StorageError, SurefootError
from surefoot.folder import document
from surefoot.folder.fingerprint import fingerprint
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest, decode, encode
from surefoot.folder.status import status
from surefoot.storage import disk

RUN = {"finished": False, "metrics": {"loss": 0.5}, "best": {"scores": [[1, 0.5]]}}
HOSTILE = [
    *(None, True, -1, 0, 1, 3, 16, 1.5, 2**31, 2**47, 2**63, 10**400, [], {}, [[]], [2**40] * 60),
    *("", ".", "..", "../run.json", "/etc/passwd", "a/b", "a\\b", "a\0", "\ud800", "x" * 5000),
    *("manifest.json", FILE, "w0", "w1", "F64", "BOOL", "0" * 32, {"start": 0}),
]


@pytest.fixture
def stored(tmp_path):
    folder = RunFolder(tmp_path / "run")
    save(folder, 1, cuts=(8,), run=RUN)
    path = tmp_path / "run/checkpoints/step-00000001/manifest.json"
    return folder, path, json.loads(path.read_text())


def rename_file(content, name):
    content["files"][name] = content["files"].pop(FILE)
    for piece in content["tensors"]["model/w"]["pieces"]:
        piece["file"] = name


def test_a_file_outside_the_step_is_refused_though_its_checksums_are_right(stored, tmp_path):
    folder, path, content = stored
    (tmp_path / FILE).write_bytes((path.parent / FILE).read_bytes())
    for name in (f"../../../{FILE}", str(tmp_path / FILE), f"./{FILE}", f"..\\{FILE}", "..", ""):
        changed = copy.deepcopy(content)
        rename_file(changed, name)
        path.write_bytes(document.dump(changed, "manifest"))
        with pytest.raises(Damage, match="not a data file of its own folder"):
            folder.manifest(1)


def claim_size(content, elements, file_size):
    tensor = content["tensors"]["model/w"]
    tensor["shape"], tensor["pieces"][1]["stop"] = [elements], elements
    content["files"][FILE]["size"] = file_size or content["files"][FILE]["size"]


def repeat_piece(content):
    tensor = content["tensors"]["model/w"]
    tensor["pieces"][1] |= {key: tensor["pieces"][0][key] for key in ("key", "checksum")}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c: c["tensors"]["model/w"].update(shape=[2**40] * 60), "absurdly large"),
        (lambda c: c["tensors"]["model/w"].update(shape=[0, 2**62], pieces=[]), "absurdly large"),
        (lambda c: c["tensors"]["model/w"].update(shape=[1] * 100_000), "100000 dimensions"),
        (lambda c: c["tensors"]["model/w"].update(shape=[2**40]), "pieces hold 16 elements"),
        (lambda c: claim_size(c, 2**40, None), "larger than"),
        (lambda c: claim_size(c, 2**40, 2**45), "bytes, not 35,184"),
        (lambda c: claim_size(c, 17, None), "does not hold 'w1'"),
        (lambda c: c["tensors"]["model/w"]["pieces"].reverse(), "overlap or leave a gap"),
        (repeat_piece, "listed twice"),
    ],
)
def test_impossible_sizes_are_refused_quickly(stored, change, message):
    folder, path, content = stored
    change(content)
    path.write_bytes(document.dump(content, "manifest"))
    began = time.process_time()
    with pytest.raises(Damage, match=message):
        load(folder, 1)
    assert time.process_time() - began < 1


def test_a_huge_manifest_is_refused_unread(stored, monkeypatch):
    folder, path, _ = stored
    with path.open("wb") as file:
        file.truncate(1 << 30)
    monkeypatch.setattr(disk, "read", None)
    with pytest.raises(Damage, match="absurdly many"):
        folder.manifest(1)


@pytest.mark.parametrize(
    "text",
    ["[" * 100_000, "9" * 100_000, '{"format":1,"step":NaN}', '{"format":1,"step":1e999}', "[]"],
    ids=lambda text: text[:20],
)
def test_json_that_troubles_a_parser_is_damage(stored, text):
    folder, path, _ = stored
    path.write_text(text)
    with pytest.raises(Damage):
        folder.manifest(1)


def test_a_newer_format_is_not_damage(stored):
    folder, path, content = stored
    path.write_text(json.dumps(content | {"format": 4}))
    with pytest.raises(StorageError, match=r"has format 4.*Upgrade") as caught:
        folder.manifest(1)
    assert not isinstance(caught.value, Damage)


def places(value):
    keys = value if isinstance(value, dict) else range(len(value))
    for key in list(keys):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from places(value[key])


def test_fuzzed_manifests_load_or_raise_our_own_error(stored, monkeypatch):
    folder, path, content = stored
    opened, real_open = set(), disk.open_to_read
    monkeypatch.setattr(disk, "open_to_read", lambda p: opened.add(p) or real_open(p))
    accepted = 0
    for seed in range(2000):
        rng, changed = random.Random(seed), copy.deepcopy(content)
        for _ in range(rng.choice([1, 1, 2, 4])):
            parent, key = rng.choice(list(places(changed)))
            action = rng.random()
            if action < 0.15:
                del parent[key]
            elif action < 0.3 and isinstance(parent, dict):
                parent[rng.choice([h for h in HOSTILE if isinstance(h, str)])] = parent.pop(key)
            else:
                parent[key] = copy.deepcopy(rng.choice(HOSTILE))
        with path.open("r+b") as file:
            file.write(document.dump(changed, "manifest"))
            file.truncate()
        try:
            json.dumps(status(folder.location), allow_nan=False)
            manifest = folder.manifest(1)
            folder.verify(manifest)
            fingerprint(folder, manifest)
            if "model/w" in manifest.tensors:
                assert load(folder, 1) in (payload(1), payload(1)[:32], b""), seed
            folder.resolve("best")
            accepted += 1
        except SurefootError:
            pass
    assert 100 < accepted < 1000
    assert all(p.startswith(f"{folder.location}/") and "/../" not in p for p in opened)


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(JSON, JSON)
def test_any_strict_json_round_trips(state, run):
    manifest = Manifest(3, {}, {}, {"state": state}, {"run": run})
    assert repr(decode(encode(manifest), "here")) == repr(manifest)


def test_the_checksums_of_format_1_are_pinned(tmp_path, monkeypatch):
    """Folders written by a release must open in every later one."""
    monkeypatch.setattr(document, "FORMAT", 1)
    folder = RunFolder(tmp_path)
    manifest = save(folder, 1, bytes(range(16)), cuts=(1,), run={"loss": 1e-7, "name": "é"})
    assert json.loads(encode(manifest))["checksum"] == "b4212ce8bc46381417b91f88d7179e02"
    assert fingerprint(folder, manifest) == "665cbadc407b177043d90358f1690c15"
