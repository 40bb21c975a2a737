import errno
import json
import os
import shutil
import tracemalloc
import uuid
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support.folders import DAMAGES, FILE, contents, flip, litter, load, payload, save, start

from surefoot.errors import Damage, StorageError, SurefootError
from surefoot.folder.fingerprint import fingerprint
from surefoot.folder.folder import Blob, RunFolder
from surefoot.storage import disk
from surefoot.storage.content import checksum


@pytest.fixture(params=["file system", "object store"])
def location(request, tmp_path):
    return f"{tmp_path}/run" if request.param == "file system" else f"memory://{uuid.uuid4()}/run"


@pytest.fixture
def folder(location):
    folder = start(location, [1, 2, 3])
    yield folder
    folder.release()


def test_files_are_safetensors_and_checksums_are_of_the_bytes(tmp_path):
    tensors = {
        "odd": ("U8", torch.arange(3, dtype=torch.uint8)),
        "scalar": ("F64", torch.tensor(0.1, dtype=torch.float64)),
        "empty": ("F32", torch.zeros(0, 3)),
        "several chunks": ("F32", torch.randn(1100, 2000)),
        **{f"small {i}": ("I32", torch.full((2,), i, dtype=torch.int32)) for i in range(1500)},
    }
    blobs = [Blob(k, d, tuple(t.shape), t.numpy().data) for k, (d, t) in tensors.items()]
    record, hashes = RunFolder(tmp_path).stage(0, "token").write(FILE, blobs)
    (path,) = tmp_path.rglob(FILE)
    assert record.size == path.stat().st_size
    loaded = load_file(path)
    for key, (_, tensor) in tensors.items():
        assert torch.equal(loaded[key], tensor)
        assert hashes[key] == checksum(tensor.numpy().tobytes())


def test_short_writes_and_reads_are_completed(tmp_path, monkeypatch):
    monkeypatch.setattr(disk, "write", lambda fd, buffers: os.write(fd, b"".join(buffers)[:7]))
    monkeypatch.setattr(disk, "read", lambda fd, offset, out: os.preadv(fd, [out[:5]], offset))
    folder = start(tmp_path, [1])
    assert load(folder, 1) == payload(1)
    assert list(folder.metrics.read()) == [{"step": 1, "loss": 0.5}]
    folder.release()


def test_any_range_reads_across_uneven_pieces(folder):
    manifest = save(folder, 4, cuts=(1, 1, 11))
    with folder.reader(manifest) as reader:
        for first in range(17):
            for stop in range(first, 17):
                out = bytearray(4 * (stop - first))
                reader.read("model/w", first, stop, memoryview(out))
                assert out == payload(4)[4 * first : 4 * stop]


def test_saving_and_verifying_copy_nothing_large(tmp_path):
    folder, data = RunFolder(tmp_path), bytes(24 << 20)
    tracemalloc.start()
    manifest = save(folder, 1, data, cuts=(5,))
    folder.verify(manifest)
    fingerprint(folder, manifest)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 << 20


def test_fingerprint_follows_names_types_shapes_and_bytes_but_not_pieces(folder):
    data = payload(0, 3 << 20)
    whole = save(folder, 4, data)
    record = whole.tensors["model/w"]
    same = [
        save(folder, 5, data, cuts=(7, 300_001)),
        replace(whole, tensors={"model/w": record, "optimizer/w": record}),
    ]
    different = [
        whole,
        save(folder, 6, data[:-1] + bytes([data[-1] ^ 1]), cuts=(7,)),
        replace(whole, tensors={"model/v": record}),
        replace(whole, tensors={"model/w": replace(record, dtype="I32")}),
        replace(whole, tensors={"model/w": replace(record, shape=(1, *record.shape))}),
        # With no entry named model, the other entries count.
        replace(whole, tensors={"generator/w": record}),
        replace(whole, tensors={"generator/w": replace(record, dtype="I32")}),
    ]
    assert {fingerprint(folder, m) for m in same} == {fingerprint(folder, whole)}
    assert len({fingerprint(folder, m) for m in different}) == len(different)


def test_every_bit_flip_in_a_checkpoint_is_damage_in_that_file(tmp_path):
    folder = RunFolder(tmp_path)
    save(folder, 1, cuts=(3,), run={"metrics": {"loss": 0.25}})
    for name in (FILE, "manifest.json"):
        name = f"checkpoints/step-00000001/{name}"
        with open(tmp_path / name, "r+b", buffering=0) as file:
            for offset, byte in enumerate(file.read()):
                for bit in range(8):
                    os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)
                    with pytest.raises(Damage) as caught:
                        load(folder, 1)
                    assert caught.value.file == name
                os.pwrite(file.fileno(), bytes([byte]), offset)
    assert load(folder, 1) == payload(1)


@pytest.mark.parametrize("name", [FILE, "manifest.json"])
@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")])
def test_something_else_in_a_files_place_is_damage(tmp_path, name, make):
    folder = RunFolder(tmp_path)
    save(folder, 1)
    path = tmp_path / "checkpoints/step-00000001" / name
    path.unlink()
    make(path)
    with pytest.raises(Damage, match=name):
        load(folder, 1)


def test_a_read_error_is_not_damage(tmp_path, monkeypatch):
    def fail(*args):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    folder = RunFolder(tmp_path)
    manifest = save(folder, 1)
    monkeypatch.setattr(disk, "read", fail)
    for action in (lambda: folder.manifest(1), lambda: folder.verify(manifest)):
        with pytest.raises(StorageError, match="Input/output error") as caught:
            action()
        assert not isinstance(caught.value, Damage)


def test_a_step_that_lost_its_manifest_is_damage_and_an_unfinished_one_is_litter(folder):
    folder.store.delete("checkpoints/step-00000003/manifest.json")
    folder.stage(4, "token").write(FILE, [Blob("w", "U8", (1,), memoryview(b"x"))])
    assert folder.steps() == [1, 2, 3]
    folder.release()
    folder.claim()
    assert folder.store.names("checkpoints") == [f"step-0000000{n}" for n in (1, 2, 3)]
    with pytest.raises(Damage, match=r"manifest\.json is missing"):
        folder.manifest(3)


def test_a_checkpoint_is_never_overwritten(folder):
    with pytest.raises(StorageError, match="already exists"):
        save(folder, 3, payload(9))
    assert load(folder, 3) == payload(3)


def test_a_manifest_is_not_committed_without_its_files(folder):
    with pytest.raises(StorageError, match="Every process must see the same folder"):
        folder.stage(4, "token").commit(replace(folder.manifest(3), step=4))
    assert folder.steps() == [1, 2, 3]


def test_set_aside_keeps_every_copy_and_frees_the_step(folder):
    size = sum(folder.store.sizes("checkpoints/step-00000003").values())
    folder.set_aside(3, "damaged")
    save(folder, 3)
    folder.set_aside(3, "damaged")
    folder.set_aside(2, "rollback")
    assert folder.steps() == [1]
    aside = folder.aside()
    assert [(a.step, a.reason) for a in aside] == [(2, "rollback"), (3, "damaged"), (3, "damaged")]
    assert aside[1].size == size


def test_a_linked_file_outlives_its_source_and_can_be_rewritten(folder):
    staging = folder.stage(4, "token")
    assert not staging.link(FILE, 0)
    assert not staging.link(FILE, 3, size=1)
    assert staging.link(FILE, 3, size=folder.manifest(3).files[FILE].size)
    staging.commit(replace(folder.manifest(3), step=4))
    folder.remove(3)
    assert folder.steps() == [1, 2, 4]
    assert load(folder, 4) == payload(3)
    folder.store.put(f"checkpoints/step-00000004/{FILE}", b"spoilt")
    folder.rewrite(4, FILE, [Blob("w0", "F32", (16,), memoryview(payload(3)))])
    assert load(folder, 4) == payload(3)


def test_resolve(folder):
    assert [folder.resolve(which).step for which in ("last", 2, "1")] == [3, 2, 1]
    for which, message in [("best", "no best"), (7, "kept are 1, 2, 3"), ("top", "names no")]:
        with pytest.raises(SurefootError, match=message):
            folder.resolve(which)
    folder.amend(replace(folder.manifest(3), run={"best": {"scores": [[2, 0.1], [1, 0.2]]}}))
    assert folder.resolve("best").step == 2
    folder.remove(2)
    with pytest.raises(SurefootError, match="step 2, its best"):
        folder.resolve("best")


def test_a_copied_step_shares_nothing_and_damage_is_not_copied(folder, tmp_path):
    other = start(tmp_path / "branch")
    folder.copy_step(folder.manifest(2), other)
    assert load(other, 2) == payload(2)
    flip(tmp_path / "branch/checkpoints/step-00000002" / FILE, -1)
    assert load(folder, 2) == payload(2)
    folder.remove(2)
    with pytest.raises(Damage):
        other.copy_step(other.manifest(2), folder)
    assert folder.steps() == [1, 3]
    other.release()


def test_fresh_moves_each_old_run_aside_whole(folder, location):
    folder.release()
    start(location, [7], fresh=True).release()
    folder.claim(fresh=True)
    assert (folder.steps(), folder.read_info(), folder.metrics.tail()) == ([], None, {})
    first, second = (RunFolder(f"{location}/previous/run-{n}") for n in (1, 2))
    assert (first.steps(), second.steps()) == ([1, 2, 3], [7])
    assert load(first, 3) == payload(3)
    assert first.metrics.tail() == {"step": 3, "loss": 1.5}


def test_reset_drops_checkpoints_and_logs(folder):
    folder.reset()
    folder.metrics.append(1, {"loss": 9.0})
    assert folder.steps() == []
    assert list(folder.metrics.read()) == [{"step": 1, "loss": 9.0}]


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize(
    "name",
    ["thesis.tex", "run.json", "metrics.jsonl", "checkpoints/step-00000001/model.pt", "previous/a"],
)
def test_a_folder_that_holds_something_else_is_refused_untouched(tmp_path, name, fresh):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"format": 1}')
    before = contents(tmp_path)
    with pytest.raises(SurefootError, match="not a surefoot run folder") as caught:
        RunFolder(tmp_path).claim(fresh=fresh)
    assert caught.value.exit_status == 2
    assert contents(tmp_path) == before


@pytest.mark.parametrize("below", ["", "/run"])
def test_a_file_is_not_a_folder(tmp_path, below):
    (tmp_path / "data.txt").write_text("mine")
    with pytest.raises(SurefootError, match=r"data\.txt is a file"):
        RunFolder(f"{tmp_path}/data.txt{below}").claim()


def test_a_jobs_own_output_may_be_there_first(tmp_path):
    (tmp_path / "slurm-1.out").write_text("starting")
    start(tmp_path, [1]).release()
    start(tmp_path, fresh=True).release()
    assert (tmp_path / "slurm-1.out").read_text() == "starting"


def test_the_folder_stays_put_when_the_program_changes_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder = start("runs/a [1] é", [1])
    monkeypatch.chdir(tmp_path / "runs")
    save(folder, 2)
    folder.release()
    assert RunFolder(f"file://{tmp_path}/runs/a [1] é/").steps() == [1, 2]
    assert litter(tmp_path) == []


def test_a_renamed_step_is_damage(tmp_path):
    folder = RunFolder(tmp_path)
    save(folder, 1)
    shutil.copytree(folder.step_path(1), folder.step_path(2))
    with pytest.raises(Damage, match="describes step 1"):
        folder.manifest(2)


@pytest.mark.parametrize("kind", ["flipped", "emptied", "zeroed", "extended"])
def test_damaged_settings_are_noticed_and_the_folder_is_still_ours(tmp_path, kind):
    start(tmp_path, [1]).release()
    DAMAGES[kind](tmp_path / "run.json")
    folder = RunFolder(tmp_path)
    folder.claim()
    with pytest.raises(Damage, match=r"run\.json"):
        folder.read_info()
    folder.release()


def test_settings_survive_an_editor_and_may_be_edited_without_the_checksum(tmp_path):
    start(tmp_path).release()
    folder, path = RunFolder(tmp_path), tmp_path / "run.json"
    info, stored = folder.read_info(), json.loads(path.read_text())
    text = json.dumps(stored, indent="\t", ensure_ascii=False)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert folder.read_info() == info
    path.write_text(json.dumps(info | {"extra": 5}))
    assert folder.read_info()["extra"] == 5


def test_settings_that_are_not_json_are_refused(tmp_path):
    for value in (float("nan"), object()):
        with pytest.raises(SurefootError, match=r"run\.json cannot be written"):
            RunFolder(tmp_path).write_info({"extra": value})
    assert contents(tmp_path) == {}


def test_an_unknown_kind_of_url_is_bad_input():
    with pytest.raises(SurefootError, match="cannot be opened") as caught:
        RunFolder("nosuch://bucket/run").claim()
    assert caught.value.exit_status == 2
