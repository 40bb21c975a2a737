"""Runs whose folder is a URL: against moto's S3 server, and fsspec's store in memory."""

import os
import tempfile
import threading
import time
import uuid

import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import survivor
from support.command import surefoot as command
from support.folders import FILE, load, payload, save, start
from support.processes import Child, die, wait_until
from support.s3 import BUCKET, S3

import surefoot
from surefoot.errors import Damage, StorageError, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.status import status
from surefoot.storage import transfer
from surefoot.storage.content import Invalid

LARGE = 11 << 20  # three parts


@pytest.fixture(scope="module")
def server():
    server = S3()
    yield server
    server.close()


@pytest.fixture
def url(server, monkeypatch):
    import s3fs

    for name, value in server.environment().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(transfer, "PART_BYTES", 5 << 20)
    s3fs.S3FileSystem.clear_instance_cache()
    yield f"s3://{BUCKET}/{uuid.uuid4()}/a [1]"
    server.end_outage()


def test_a_folder_in_a_bucket(url):
    folder = start(url, [1, 2, 3])
    with pytest.raises(SurefootError, match="in use"):
        RunFolder(url).claim()
    folder.remove(1)
    folder.set_aside(3, "damaged")
    folder.metrics.append(4, {"loss": 0.0})
    folder.release()
    found = status(url)
    assert (found["state"], found["step"], found["logged_step"]) == ("stopped", 2, 4)
    assert [(a["step"], a["size"]) for a in found["aside"]] == [
        (3, found["checkpoints"][0]["size"])
    ]
    start(url, fresh=True).release()
    assert folder.store.names() == ["previous", "run.json"]
    assert load(RunFolder(f"{url}/previous/run-1"), 2) == payload(2)


def test_an_upload_goes_on_after_an_outage_in_its_middle(url, server, caplog):
    folder, data = start(url), payload(1, LARGE)
    server.plan_outage(after_bytes=7 << 20, seconds=1)
    save(folder, 1, data, cuts=(1000,))
    folder.release()
    assert server.dropped >= 2 and "Trying for 600 s" in caplog.text
    assert load(RunFolder(url), 1) == data


def test_parts_are_equal_and_go_together_and_only_a_failed_one_goes_again(url, monkeypatch):
    folder, data, sent = start(url), payload(1, LARGE), []
    usual, together = folder.store._call, threading.Barrier(3, timeout=120)

    def call(method, name, **arguments):
        if method == "upload_part":
            sent.append((arguments["PartNumber"], len(arguments["Body"])))
            if len(sent) <= 3:
                together.wait()
                if arguments["PartNumber"] == 2:
                    raise ConnectionError
        return usual(method, name, **arguments)

    monkeypatch.setattr(folder.store, "_call", call)
    size = save(folder, 1, data, cuts=(1000, 2_000_000)).files[FILE].size
    folder.release()
    assert sorted(sent) == [(1, 5 << 20), (2, 5 << 20), (2, 5 << 20), (3, size - (10 << 20))]
    assert load(RunFolder(url), 1) == data


def test_a_long_outage_stops_the_save_and_the_next_start_clears_it(url, server, monkeypatch):
    folder = start(url, [1])
    monkeypatch.setenv("SUREFOOT_RETRY_SECONDS", "0.3")
    server.plan_outage(after_bytes=7 << 20, seconds=600)
    with pytest.raises(StorageError, match=r"Could not save step 2 .* \(tried for"):
        save(folder, 2, bytes(LARGE))
    with pytest.raises(StorageError) as caught:
        folder.manifest(1)
    assert not isinstance(caught.value, Damage)
    with pytest.raises(StorageError):
        folder.steps()  # never "no checkpoints", which would start the run again from zero
    server.end_outage()
    folder.release()

    def unfinished_uploads():
        uploads = folder.store._fs.list_multipart_uploads(BUCKET)
        return [
            upload for upload in uploads if url.endswith(upload["Key"].split("/checkpoints")[0])
        ]

    assert unfinished_uploads()
    folder.claim()
    folder.release()
    assert not unfinished_uploads()
    assert folder.store.names("checkpoints") == ["step-00000001"]
    assert load(folder, 1) == payload(1)


def test_leaving_does_not_wait_out_an_outage(url, server, monkeypatch, caplog):
    folder = start(url)
    folder.metrics.append(1, {"loss": 1.0})
    monkeypatch.setattr(transfer, "BRIEF_SECONDS", 0.2)
    server.plan_outage(after_bytes=1, seconds=30)
    folder.release()
    assert "log lines since the last checkpoint may be lost" in caplog.text


def test_a_failed_rewrite_publishes_no_part(url):
    def content():
        yield bytes(6 << 20)
        raise PermissionError

    folder = start(url, [1])
    with pytest.raises(PermissionError):
        folder.store.replace(f"checkpoints/step-00000001/{FILE}", content, LARGE)
    folder.release()
    assert load(folder, 1) == payload(1)


def test_reading_past_the_end_of_a_log_that_was_cut_is_not_retried(url, monkeypatch):
    monkeypatch.setenv("SUREFOOT_RETRY_SECONDS", "0")
    store = RunFolder(url).store
    store.put("metrics.jsonl", b"{}\n")
    with pytest.raises(Invalid, match="ends too early"):
        store.read_range("metrics.jsonl", 100, memoryview(bytearray(5)))


def test_a_wrong_bucket_or_a_dead_endpoint_is_told_soon(url, server, monkeypatch):
    with pytest.raises(StorageError, match="bucket does not exist"):
        RunFolder("s3://mistyped/run").claim()
    monkeypatch.setattr(transfer, "BRIEF_SECONDS", 0.2)
    server.plan_outage(after_bytes=1, seconds=600)
    began = time.monotonic()
    with pytest.raises(StorageError, match="Could not open"):
        RunFolder(url).claim()
    assert time.monotonic() - began < transfer.RETRY_SECONDS / 10


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("straight")
    survivor.loop(path)
    return survivor.outcome(path)


def test_a_killed_run_resumes_on_a_machine_with_an_empty_disk(url, expected, tmp_path):
    def job(machine, **options):
        (tmp_path / machine).mkdir()
        os.chdir(tmp_path / machine)
        os.environ["HOME"] = tempfile.tempdir = str(tmp_path / machine)
        assert survivor.loop(url, keep=2, **options) == 4

    def each(run):
        if run.step == 5:
            die()

    assert Child(job, "first", each=each, background_save=False).wait() == -9
    assert Child(job, "second").wait() == 0
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    assert survivor.outcome(url) == expected
    assert surefoot.load_weights(url, 4)["3.weight"].shape == (1, 8)
    assert RunFolder(url).store.names("checkpoints") == ["step-00000004", "step-00000006"]


def test_training_goes_on_through_an_outage(url, server, expected):
    def each(run):
        if run.step == 2:
            server.plan_outage(after_bytes=2000, seconds=600)
        elif run.step == 5:
            # The save of step 3 cannot end until this step has run.
            wait_until(lambda: server.dropped >= 2)
            server.end_outage()

    survivor.loop(url, each=each, save_every=3)
    assert survivor.outcome(url) == expected
    assert RunFolder(url).steps() == [0, 3, 6]


def test_a_kill_before_every_request_that_changes_the_store(expected, monkeypatch):
    def watched(real):
        def call(self, path, *args, **options):
            files = MemoryFileSystem.store.copy().items()
            images.append(
                {k: f.getvalue() for k, f in files if k.startswith(root) and "lease" not in k}
            )
            return real(self, path, *args, **options)

        return call

    root, images = f"/{uuid.uuid4()}", []
    with monkeypatch.context() as patch:
        for name in ("pipe_file", "cp_file", "rm_file"):
            patch.setattr(MemoryFileSystem, name, watched(getattr(MemoryFileSystem, name)))
        survivor.loop(f"memory://{root}", keep=1, save_every=3)
    newest = 0
    for number, image in enumerate(images):
        url = f"memory://{root}-{number}"
        MemoryFileSystem().pipe({url + name[len(root) :]: data for name, data in image.items()})
        found = survivor.loop(url, keep=1, save_every=3)
        assert found >= newest, number
        newest = found
        assert survivor.outcome(url) == expected, number
        store = RunFolder(url).store
        assert store.names() == ["checkpoints", "events.jsonl", "metrics.jsonl", "run.json"], number
        assert store.names("checkpoints") == ["step-00000006"], number
    print(f"{len(images)} points")
    assert newest == 6 and len(images) > 25


def test_the_commands_take_a_url(url):
    tiny = ["width=16", "heads=2", "layers=1", "context=16", "valid_tokens=64", "steps=2"]
    command("train", "lm", "--out", url, *tiny).ok()
    assert command("status", url, "--json").json()["finished"]
    command("verify", url).ok()
