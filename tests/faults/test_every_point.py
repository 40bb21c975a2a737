"""A fault at every file operation of a run's start, saves, pruning and finish, one at a time.

Equal final bits alone would prove little, since a run that began again from zero gets them too.
Each resume must also start from the newest step that had been reported as saved.
"""

import json
import multiprocessing
import os
import shutil
import signal
import threading

import pytest
from support import survivor
from support.disks import CHANGES, Failing, PowerCuts, Watched, restore_image
from support.folders import DAMAGES, litter
from support.processes import Child

import surefoot
from surefoot.errors import Damage, StorageError, SurefootError
from surefoot.folder.folder import RunFolder, Staging
from surefoot.folder.verify import verify
from surefoot.storage import disk


def await_save(run):
    """Saves still run in the background, but the same operations happen in every run."""
    for thread in threading.enumerate():
        if thread.name == "surefoot-save":
            thread.join()


def job(folder, **options):
    # With one checkpoint kept, a mistake in the order of operations loses the whole run.
    return survivor.loop(folder, each=await_save, **{"steps": 4, "keep": 1} | options)


@pytest.fixture(autouse=True)
def quick_disk(monkeypatch):
    """Nothing here can observe a real fsync, and thousands of them take minutes."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


@pytest.fixture
def expected(tmp_path):
    job(tmp_path / "straight")
    return survivor.outcome(tmp_path / "straight")


@pytest.fixture
def promised(monkeypatch):
    """The newest step whose commit has returned, in this process or in a fork."""
    newest, commit = multiprocessing.RawValue("i", 0), Staging.commit

    def commit_and_promise(self, manifest):
        commit(self, manifest)
        newest.value = manifest.step

    monkeypatch.setattr(Staging, "commit", commit_and_promise)
    return newest


def points_of(path, action=job, **options):
    with Watched(path, **options) as watched:
        action(path)
    shutil.rmtree(path)
    return watched.points


def check_recovery(path, expected, at_least, where):
    if RunFolder(path).steps():
        assert verify(path).damage == [], where
    assert job(path) >= at_least, where
    assert survivor.outcome(path) == expected, where
    assert sorted(os.listdir(path)) == ["checkpoints", "events.jsonl", "metrics.jsonl", "run.json"]
    assert os.listdir(path / "checkpoints") == ["step-00000004"], where
    assert litter(path) == [], where
    for line in (path / "events.jsonl").read_bytes().splitlines():
        assert b"\0" in line or json.loads(line), where
    shutil.rmtree(path)


def test_a_kill_at_every_change(tmp_path, expected, promised):
    def killed(point):
        with Failing(path, point, "kill"):
            job(path)

    path = tmp_path / "run"
    # A kill at a read, or at a close, leaves what a kill at the next change leaves.
    points = points_of(path, operations=[name for name in CHANGES if name != "close"])
    for point in points:
        promised.value = 0
        assert Child(killed, point).wait() == -signal.SIGKILL, point
        check_recovery(path, expected, promised.value, point)
    print(f"{len(points)} points")
    assert len(points) > 80


@pytest.mark.parametrize(
    ("fault", "words"),
    [("ENOSPC", "is full"), pytest.param("EIO", "Input/output error", marks=pytest.mark.slow)],
)
def test_an_error_at_every_operation(tmp_path, expected, promised, fault, words):
    path = tmp_path / "run"
    points = points_of(path, **({"operations": CHANGES} if fault == "ENOSPC" else {}))
    survived = []
    for point in points:
        promised.value = 0
        with Failing(path, point, fault) as failing:
            try:
                job(path)
                survived.append(point)
            except StorageError as error:
                assert words in str(error) and not isinstance(error, Damage), point
        assert failing.struck, point
        assert not RunFolder(path).is_live(), point
        check_recovery(path, expected, promised.value, point)
    print(f"{len(points)} points, {len(survived)} without stopping")
    # No failed write of a checkpoint may pass unnoticed. A failed link becomes a copy.
    assert {name for name, file, _ in survived if file.startswith("checkpoints")} == {"link"}


def power_cuts(path, promised, action=job):
    promised.value = 0
    path.mkdir()
    with PowerCuts(path, lambda: promised.value) as cuts:
        action(path)
    shutil.rmtree(path)
    return cuts


def test_a_power_cut_at_every_change(tmp_path, expected, promised):
    path = tmp_path / "run"
    cuts = power_cuts(path, promised)
    for image, (where, at_least) in cuts.images.items():
        restore_image(image, path)
        check_recovery(path, expected, at_least, where)
    print(f"{len(cuts.points)} points, {len(cuts.images)} distinct outcomes")
    assert len(cuts.images) > 50


@pytest.mark.parametrize(
    ("operation", "forgotten"),
    [
        ("fsync", "state-"),
        ("fsync", "manifest"),
        ("fsync", "metrics"),
        ("fsync_dir", "checkpoints"),
        ("fsync_dir", ".surefoot-tmp-step"),
    ],
)
def test_the_power_cut_notices_each_forgotten_fsync(
    tmp_path, expected, promised, operation, forgotten
):
    def careless(path):
        def forget(target):
            name = target if isinstance(target, str) else os.readlink(f"/proc/self/fd/{target}")
            if not os.path.basename(name).startswith(forgotten):
                recorded(target)

        recorded = getattr(disk, operation)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(disk, operation, forget)
            job(path)

    path = tmp_path / "run"
    images = power_cuts(path, promised, careless).images
    with pytest.raises((AssertionError, SurefootError)):
        for image, (where, at_least) in reversed(images.items()):
            restore_image(image, path)
            check_recovery(path, expected, at_least, where)


def copy_of(source, path):
    shutil.rmtree(path, ignore_errors=True)
    shutil.copytree(source, path)


def test_a_kill_at_every_change_while_recovering_from_damage(tmp_path):
    """The resume repairs the frozen file, sets a checkpoint aside and cuts the log."""

    def resume(path):
        return job(path, keep=2)

    def killed(point):
        with Failing(path, point, "kill"):
            resume(path)

    source, path = tmp_path / "source", tmp_path / "run"
    resume(source)
    expected = survivor.outcome(source)
    DAMAGES["truncated"](source / "checkpoints/step-00000004/manifest.json")
    DAMAGES["flipped"](source / "checkpoints/step-00000002/frozen-00000.safetensors")
    copy_of(source, path)
    points = points_of(path, resume, operations=["create", "write", "truncate", "mkdir", "rename"])
    for point in points:
        copy_of(source, path)
        assert Child(killed, point).wait() == -signal.SIGKILL, point
        assert resume(path) >= 2, point
        assert survivor.outcome(path) == expected, point
        assert [(a["step"], a["reason"]) for a in surefoot.status(path)["aside"]] == [
            (4, "damaged")
        ]
        assert litter(path) == [], point
    print(f"{len(points)} points")


def test_a_kill_while_starting_over_never_mixes_the_two_runs(tmp_path, expected):
    def start_over(path):
        folder = RunFolder(path)
        folder.claim(fresh=True)
        folder.release()

    def killed(point):
        with Failing(path, point, "kill"):
            start_over(path)

    source, path = tmp_path / "straight", tmp_path / "run"
    copy_of(source, path)
    places = set()
    for point in points_of(path, start_over, operations=["mkdir", "rename", "unlink"]):
        copy_of(source, path)
        assert Child(killed, point).wait() == -signal.SIGKILL, point
        old = path if job(path) == 4 else path / "previous/run-1"
        assert survivor.outcome(old) == survivor.outcome(path) == expected, point
        assert litter(path) == [], point
        places.add(old)
    assert len(places) == 2
