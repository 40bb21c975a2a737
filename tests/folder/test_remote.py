"""What a remote store is sent and asked for, on fsspec's store in memory and on `local://`."""

import gc
import itertools
import os
import random
import tempfile
import threading
import time
import uuid
from pathlib import Path
from types import SimpleNamespace

import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from hypothesis import given
from hypothesis import strategies as st
from support import survivor
from support.distributed import on_ranks
from support.folders import FILE, contents, flip, load, payload, save, start
from support.processes import Child, die, wait_until

from surefoot.errors import Damage, StorageError, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.status import status
from surefoot.storage import disk, lease, segments, transfer
from surefoot.storage.layout import LEASE


@pytest.fixture
def url():
    return f"memory://{uuid.uuid4()}"


@pytest.fixture(autouse=True)
def spool(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture
def downloaded(tmp_path, monkeypatch):
    """How many bytes of tensor files this process and its forks have fetched from `local://`."""
    usual, tally = LocalFileSystem.cat_file, tmp_path / "tally"
    tally.touch()

    def cat_file(self, path, **options):
        data = usual(self, path, **options)
        with open(tally, "a") as file:
            print(len(data) * path.endswith(".safetensors"), file=file)
        return data

    monkeypatch.setattr(LocalFileSystem, "cat_file", cat_file)
    return lambda: sum(map(int, tally.read_text().split()))


@given(st.lists(st.binary(max_size=20)), st.integers(1, 12))
def test_parts_are_equal_however_the_bytes_arrive(chunks, size):
    whole = b"".join(chunks)
    expected = [whole[start : start + size] for start in range(0, len(whole), size)]
    assert list(transfer.equal_parts(chunks, size)) == expected


def test_patience_counts_from_the_failure(url, monkeypatch):
    folder, usual = start(url), MemoryFileSystem.pipe_file

    def fail_late(self, path, data):
        if path.endswith(FILE):
            monkeypatch.setattr(MemoryFileSystem, "pipe_file", usual)
            time.sleep(0.3)
            raise ConnectionError
        usual(self, path, data)

    monkeypatch.setenv("SUREFOOT_RETRY_SECONDS", "0.2")
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", fail_late)
    save(folder, 1)
    folder.release()
    assert load(folder, 1) == payload(1)


@pytest.mark.parametrize("processes", [1, 2])
def test_a_machine_downloads_a_checkpoint_once(tmp_path, spool, downloaded, processes):
    def fit(location, steps):
        on_ranks(processes, tmp_path / "logs", lambda rank: survivor.fit(location, steps=steps))

    fit(f"local://{tmp_path}/run", 2)
    files = (tmp_path / "run/checkpoints/step-00000002").glob("*.safetensors")
    size, before = sum(file.stat().st_size for file in files), downloaded()
    fit(f"local://{tmp_path}/run", 3)
    assert downloaded() - before == size
    assert not any(spool.glob("surefoot*"))
    fit(tmp_path / "straight", 3)
    assert survivor.outcome(tmp_path / "run")[1] == survivor.outcome(tmp_path / "straight")[1]


def test_a_start_asks_for_nothing_that_its_first_listings_answer(url, monkeypatch):
    start(url, [1, 2]).release()
    monkeypatch.setattr(lease, "RENEWALS", 0.1)  # a renewal is a write
    (folder := RunFolder(url)).claim()
    with monkeypatch.context() as patch:
        for request in ("ls", "info", "cat_file"):
            patch.setattr(MemoryFileSystem, request, lambda *_, **__: pytest.fail("it asked"))
        assert (folder.steps(), folder.aside(), folder.read_json("late.json")) == ([1, 2], [], None)
    folder.release()


@pytest.mark.parametrize("then", [lambda folder: save(folder, 2), RunFolder.release])
def test_what_others_write_is_seen_from_the_first_write_on(url, then):
    start(url, [1]).release()
    (folder := RunFolder(url)).claim()
    RunFolder(url).write_json("late.json", {"n": 1})
    then(folder)
    assert "late.json" in folder.store.names() and folder.read_json("late.json")["n"] == 1
    folder.release()


@pytest.mark.parametrize("failing", range(8))
def test_a_name_that_vanishes_during_a_listing_hides_no_other(tmp_path, monkeypatch, failing):
    url = f"local://{tmp_path}/run"
    survivor.loop(url, steps=4)
    usual, calls = LocalFileSystem.ls, itertools.count()

    def ls(self, path, **options):
        if next(calls) == failing:  # as on SMB, which lists the names and then looks at each
            raise FileNotFoundError(f"{path}/a request that was withdrawn")
        return usual(self, path, **options)

    monkeypatch.setattr(LocalFileSystem, "ls", ls)
    assert survivor.loop(url) == 4 and next(calls) > failing
    survivor.loop(tmp_path / "straight")
    assert survivor.outcome(url) == survivor.outcome(tmp_path / "straight")


def test_a_listing_that_lacks_the_jobs_own_lease_is_not_remembered(url, monkeypatch):
    start(url, [1]).release()
    usual, hidden = MemoryFileSystem.ls, []

    def ls(self, path, **options):
        entries = usual(self, path, **options)
        if not hidden and any(each["name"].endswith(LEASE) for each in entries):
            hidden.extend(entries)
            return []
        return entries

    monkeypatch.setattr(MemoryFileSystem, "ls", ls)
    (folder := RunFolder(url)).claim()
    assert hidden and folder.steps() == [1] and folder.read_info()
    folder.release()


def test_a_files_parts_are_downloaded_together(url, monkeypatch):
    folder, data = start(url), payload(1, 3500)
    save(folder, 1, data)
    folder.release()
    usual, together = MemoryFileSystem.cat_file, threading.Barrier(4, timeout=120)

    def cat_file(self, path, **options):
        if path.endswith(FILE):
            together.wait()
        return usual(self, path, **options)

    monkeypatch.setenv("SUREFOOT_RETRY_SECONDS", "0")
    monkeypatch.setattr(transfer, "PART_BYTES", 1000)
    monkeypatch.setattr(MemoryFileSystem, "cat_file", cat_file)
    assert load(folder, 1) == data


def test_a_killed_jobs_copy_is_deleted_and_not_trusted(tmp_path, spool):
    url = f"local://{tmp_path}/run"
    start(url, [1]).release()

    def job():
        load(folder := RunFolder(url), 1)
        die()
        return folder

    assert Child(job).wait() == -9
    (copy,) = spool.rglob(FILE)
    flip(copy, -1)
    assert load(RunFolder(url), 1) == payload(1)
    gc.collect()  # a folder that is only read holds its copies for as long as it lives
    assert contents(spool) == {}


def test_a_copy_serves_no_other_checkpoint_of_the_same_name(url):
    writer, earlier = start(url, [1]), RunFolder(url)
    load(earlier, 1)
    writer.remove(1)
    save(writer, 1, payload(2))
    writer.release()
    assert load(RunFolder(url), 1) == load(earlier, 1) == payload(2)


def test_a_damaged_file_is_fetched_again_once_it_is_mended(tmp_path):
    folder = start(f"local://{tmp_path}/run", [1])
    flip(file := Path(tmp_path, "run/checkpoints/step-00000001", FILE), -1)
    with pytest.raises(Damage, match="checksum"):
        load(folder, 1)
    flip(file, -1)
    assert load(folder, 1) == payload(1)
    folder.release()


def test_without_room_for_a_copy_the_store_is_read(url, monkeypatch, caplog):
    start(url, [1]).release()
    monkeypatch.setattr(disk, "free_bytes", lambda path: 10)
    assert load(RunFolder(url), 1) == payload(1)
    assert caplog.text.count("Set TMPDIR") == 1


def test_a_commit_uploads_only_the_end_of_the_log(url, monkeypatch):
    folder, usual, sent = start(url), MemoryFileSystem.pipe_file, []

    def pipe_file(self, path, data):
        sent.append(len(data) * ("metrics" in path))
        usual(self, path, data)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", pipe_file)
    for step in range(1, 201):
        folder.metrics.append(step, {"text": "x" * 5000})
        folder.metrics.sync()
        assert RunFolder(url).metrics.tail()["step"] == step
    assert 1 < sum(name.startswith("metrics") for name in folder.store.names()) < 10
    assert sum(sent) < 6 * 200 * 5000  # whole logs would add up to 100 times
    folder.metrics.sync(whole=True)
    folder.release()
    assert folder.store.names() == ["metrics.jsonl", "run.json"]
    assert len(folder.store.read("metrics.jsonl").splitlines()) == 200


def test_a_reader_follows_a_log_whose_segments_are_merged(url, monkeypatch):
    monkeypatch.setattr(segments, "SMALL_BYTES", 0)
    folder = start(url)
    for step in range(7):
        folder.metrics.append(step, {})
        folder.metrics.sync()
    with RunFolder(url).metrics.source() as source:
        folder.metrics.sync(whole=True)
        assert source.read(0, source.size) == folder.store.read("metrics.jsonl")
    folder.release()


@pytest.mark.parametrize("seed", range(20))
def test_a_log_survives_cuts_failures_and_kills_at_any_request(url, monkeypatch, seed):
    chance, lines, safe = random.Random(seed), [], []

    def unreliable(usual):
        def call(*arguments):
            if chance.random() < 0.1:
                raise ConnectionError
            usual(*arguments)
            if chance.random() < 0.1:
                raise ConnectionError("the answer was lost")

        return call

    monkeypatch.setenv("SUREFOOT_RETRY_SECONDS", "0")
    monkeypatch.setattr(segments, "SMALL_BYTES", 0)
    for name in ("pipe_file", "rm_file"):
        monkeypatch.setattr(MemoryFileSystem, name, unreliable(getattr(MemoryFileSystem, name)))
    log, stored = RunFolder(url).metrics, []
    for number in range(100, 200):
        if chance.random() < 0.2:
            step = max(0, len(lines) - chance.randrange(6))
            log.rewind(step)
            del lines[step:], safe[step:]
        for _ in range(chance.randrange(3)):
            lines.append({"step": len(lines) + 1, "number": number})
            log.append(len(lines), lines[-1])
        try:
            log.sync(whole=chance.random() < 0.05)
            safe = list(lines)
        except StorageError:
            before, stored = stored, list(RunFolder(url).metrics.read())
            assert stored[: len(safe)] == safe
            assert stored in (lines, before[: len(stored)])  # never a mixture
            if chance.random() < 0.5:
                log.close()
                log, lines = RunFolder(url).metrics, list(stored)
        else:
            stored = list(RunFolder(url).metrics.read())
            assert stored == lines
    log.close()


@pytest.mark.parametrize("copies", [True, False])
def test_a_backend_with_directories_ends_like_a_local_folder(tmp_path, monkeypatch, copies):
    def cannot(*arguments):
        raise NotImplementedError

    if not copies:  # like sftp
        monkeypatch.setattr(LocalFileSystem, "cp_file", cannot)
    for location in (f"local://{tmp_path}/new/remote", tmp_path / "local"):
        survivor.loop(location, steps=2)
        survivor.loop(location, keep=2, fresh=True)
        (folder := RunFolder(location)).set_aside(4, "rollback")
        assert folder.steps() == [6] and not status(location)["damaged"]
    assert contents(tmp_path / "new/remote").keys() == contents(tmp_path / "local").keys()
    assert survivor.outcome(tmp_path / "new/remote") == survivor.outcome(tmp_path / "local")


def test_a_backend_with_directories_never_shows_half_a_manifest(tmp_path, monkeypatch):
    url, usual = f"local://{tmp_path}/run", LocalFileSystem.pipe_file

    def torn(self, path, data):
        manifest = b'"step":2,"files"' in data
        usual(self, path, data[:20] if manifest else data)
        if manifest:
            die()

    def job():
        monkeypatch.setattr(LocalFileSystem, "pipe_file", torn)
        start(url, [1, 2])

    assert Child(job).wait() == -9
    start(url).release()
    assert os.listdir(tmp_path / "run/checkpoints") == ["step-00000001"]
    assert not any((tmp_path / "run").glob(".*"))


@pytest.mark.parametrize("file", ["metrics.jsonl", "manifest.json"])
def test_a_write_retried_past_the_lease_spares_the_next_holders_run(url, monkeypatch, file):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.05)
    monkeypatch.setattr(lease, "RENEWALS", 0.001)  # as if no renewal got through
    cut_off, usual, theirs = start(url, [1]), MemoryFileSystem.pipe_file, {}

    def stored():
        files = MemoryFileSystem.store.copy().items()
        return {name: f.getvalue() for name, f in files if url.removeprefix("memory:/") in name}

    def outage(self, path, data):
        if not path.endswith(file):
            return usual(self, path, data)
        monkeypatch.setattr(MemoryFileSystem, "pipe_file", usual)
        time.sleep(0.1)
        start(url, [3]).release()
        theirs.update(stored())
        raise ConnectionError

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", outage)
    cut_off.metrics.append(2, {})
    with pytest.raises(StorageError, match="another job has used the folder"):
        save(cut_off, 2)
    with pytest.raises(StorageError, match="another job has used the folder"):
        cut_off.remove(1)
    cut_off.release()
    assert stored() == theirs


def test_leaving_cuts_short_a_retry_that_began_before(url, monkeypatch, caplog):
    folder, usual = start(url), MemoryFileSystem.pipe_file

    def down(self, path, data):
        if path.endswith("checks.json"):
            raise ConnectionError
        usual(self, path, data)

    monkeypatch.setenv("SUREFOOT_RETRY_SECONDS", "20")
    monkeypatch.setattr(transfer, "BRIEF_SECONDS", 0.1)
    monkeypatch.setattr(MemoryFileSystem, "pipe_file", down)
    folder.step_records.add("token", SimpleNamespace(as_json=dict))
    wait_until(lambda: "Trying for 20 s" in caplog.text)
    began = time.monotonic()
    folder.release()
    assert time.monotonic() - began < 10


@pytest.mark.parametrize(
    ("location", "message"),
    [("s3://", "no bucket"), ("s3:///run", "no bucket"), (Path("s3://b/run"), '"s3://b/run"')],
)
def test_a_mangled_url_is_refused(location, message):
    with pytest.raises(SurefootError, match=message):
        RunFolder(location)


def test_a_server_may_drop_a_doubled_slash_from_the_names_that_it_lists(tmp_path, monkeypatch):
    usual = LocalFileSystem.ls

    def ls(self, path, detail):
        return [e | {"name": os.path.normpath(e["name"])} for e in usual(self, path, detail)]

    monkeypatch.setattr(LocalFileSystem, "ls", ls)
    start(url := f"local://{tmp_path}//run", [1]).release()
    assert RunFolder(url).steps() == [1]


def test_a_directory_is_deleted_where_rmdir_does_nothing(tmp_path, monkeypatch):
    """As on ADLS, where an empty step's directory would be taken for a damaged checkpoint."""
    store = RunFolder(f"local://{tmp_path}").store
    kind = type(store._fs)
    monkeypatch.setattr(kind, "rmdir", lambda *_: None)
    monkeypatch.setattr(
        kind, "rm_file", lambda _, p: (os.rmdir if os.path.isdir(p) else os.unlink)(p)
    )
    store.put("step/file", b"1")
    store.delete("step")
    assert "step" not in store.names()
