import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support.folders import contents, litter, save, start
from support.processes import Child, wait_until

from surefoot.errors import StorageError, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.storage import disk, lease, lock
from surefoot.storage.layout import LEASE
from surefoot.storage.locations import open_store


def no_locks(fd, shared=False):
    raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))


@pytest.fixture(params=["OS lock", "lease"])
def kind(request, monkeypatch):
    if request.param == "lease":
        monkeypatch.setattr(disk, "lock", no_locks)


@pytest.fixture
def other_machines(monkeypatch):
    """Leases whose holders' processes cannot be seen from here."""
    monkeypatch.setattr(disk, "lock", no_locks)
    monkeypatch.setattr(lease, "this_machine", lambda: "")
    monkeypatch.setattr(lease, "LEASE_SECONDS", 1.5)


def hold(path, *, worker=False):
    def job():
        start(path / "run")
        if worker and os.fork() == 0:
            (path / "worker").touch()
            time.sleep(60)
            os._exit(0)
        (path / "ready").touch()
        time.sleep(60)

    child = Child(job)
    wait_until((path / "ready").exists)
    return child


def test_a_second_job_is_refused_and_changes_nothing(tmp_path, kind, monkeypatch):
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0.05)
    first, second = start(tmp_path, [1]), RunFolder(tmp_path)
    first.stage(2, "token").add("partial", lambda: [b"x"], 1)
    before = contents(tmp_path)
    with pytest.raises(SurefootError, match=f"in use by another job .process {os.getpid()} on"):
        second.claim(fresh=True)
    second.release()
    assert contents(tmp_path).keys() == before.keys()
    assert second.is_live()
    first.release()
    assert not second.is_live()
    second.claim()
    second.release()
    assert litter(tmp_path) == []


def test_a_dead_job_blocks_nobody_though_its_worker_lives(tmp_path, kind):
    child, folder = hold(tmp_path, worker=True), RunFolder(tmp_path / "run")
    try:
        wait_until((tmp_path / "worker").exists)
        assert folder.is_live()
        child.kill()
        assert not folder.is_live()
        folder.claim()
        folder.release()
    finally:
        os.killpg(child.pid, signal.SIGKILL)


def test_a_fork_that_unwinds_does_not_unlock_its_parent(tmp_path, kind):
    folder = start(tmp_path)
    assert Child(folder.release).wait() == 0
    assert RunFolder(tmp_path).is_live()
    folder.release()


def test_copying_a_live_folder_neither_drops_nor_copies_the_lock(tmp_path):
    folder = start(tmp_path / "run", [1])
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert Child(lambda: os._exit(RunFolder(tmp_path / "run").is_live())).wait() == 1
    start(tmp_path / "copy").release()
    folder.release()


def test_asking_whether_a_run_is_live_does_not_fail_its_start(tmp_path, monkeypatch):
    (tmp_path / ".surefoot-lock").touch()
    real_lock = disk.lock

    def ask_slowly():
        def pause(fd, shared):
            real_lock(fd, shared=shared)
            (tmp_path / "asking").touch()
            time.sleep(0.2)

        monkeypatch.setattr(disk, "lock", pause)
        assert not RunFolder(tmp_path).is_live()

    child = Child(ask_slowly)
    wait_until((tmp_path / "asking").exists)
    start(tmp_path).release()
    assert child.wait() == 0


def test_of_jobs_that_start_together_one_wins(tmp_path, kind, monkeypatch):
    def job(number):
        wait_until((tmp_path / "go").exists)
        try:
            RunFolder(tmp_path / "run").claim()
        except SurefootError:
            (tmp_path / f"tried-{number}-lost").touch()
            return
        (tmp_path / f"tried-{number}-won").touch()
        wait_until(lambda: len(list(tmp_path.glob("tried-*"))) == 4, 30)

    monkeypatch.setattr(lock, "GRACE_SECONDS", 0.05)
    children = [Child(job, number) for number in range(4)]
    (tmp_path / "go").touch()
    assert [child.wait() for child in children] == [0] * 4
    assert len(list(tmp_path.glob("*-won"))) == 1


def test_a_lease_from_another_machine_holds_until_it_stops_being_renewed(tmp_path, other_machines):
    child, folder = hold(tmp_path), RunFolder(tmp_path / "run")
    try:
        with pytest.raises(SurefootError, match="in use"):
            folder.claim()
    finally:
        child.kill()
    folder.claim()
    folder.release()
    assert litter(tmp_path) == []


def test_a_job_that_lost_its_lease_commits_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("SUREFOOT_LOCK", "lease")
    folder, path = start(tmp_path, [1]), tmp_path / ".surefoot-lease"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"token": "theirs", "host": "node7"}))
    with pytest.raises(StorageError, match=r"on node7\) took .* over"):
        save(folder, 2)
    folder.release()
    assert folder.steps() == [1]
    assert json.loads(path.read_text())["token"] == "theirs"


def test_a_job_notices_another_that_has_come_and_gone(monkeypatch):
    url = f"memory://{uuid.uuid4()}"
    monkeypatch.setattr(lease, "RENEWALS", 0.01)  # as if the first job were paused
    paused = start(url, [1])
    monkeypatch.undo()
    monkeypatch.setattr(lease, "_is_alive", lambda found: False)
    start(url, [2]).release()
    with pytest.raises(StorageError, match="another job has used the folder"):
        save(paused, 3)
    paused.release()
    assert paused.steps() == [1, 2] and LEASE not in paused.store.names()


@pytest.mark.parametrize("dies", [True, False])
def test_another_machines_lock_is_waited_for(tmp_path, monkeypatch, caplog, dies):
    """An open file stands for the NFS server, which holds the lock for a while either way."""
    start(tmp_path, [1]).release()
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0.01)
    monkeypatch.setattr(lock, "DEAD_NODE_SECONDS", 200 if dies else 0.5)
    with open(tmp_path / ".surefoot-lock", "w") as server, ThreadPoolExecutor() as pool:
        print(f"process {os.getpid()} on node7", file=server, flush=True)
        disk.lock(server.fileno())
        folder = RunFolder(tmp_path)
        claim = pool.submit(folder.claim)
        if dies:
            wait_until(lambda: claim.done() or "on node7. Waiting up to" in caplog.text)
            server.close()
            claim.result()
        else:
            with pytest.raises(SurefootError, match=r"in use .* on node7"):
                claim.result()
    folder.release()


@pytest.mark.parametrize("moment", ["acquire", "renew", "release"])
def test_a_change_retried_through_an_outage_spares_a_new_holders_lease(moment, monkeypatch):
    store, failed = open_store(f"memory://{uuid.uuid4()}"), []
    request = "rm_file" if moment == "release" else "pipe_file"
    real, pipe = getattr(MemoryFileSystem, request), MemoryFileSystem.pipe_file
    theirs = {"token": "theirs", "host": "node7", "machine": "", "pid": 1, "birth": ""}

    def outage(self, path, *arguments, **options):
        """It lasts for one request, in which another job takes the folder."""
        if failed or not store.path(LEASE).endswith(path):
            return real(self, path, *arguments, **options)
        pipe(self, path, json.dumps({**theirs, "expires": time.time() + 30}).encode())
        failed.append(path)
        raise ConnectionError

    monkeypatch.setattr(lease, "LEASE_SECONDS", 0.6)
    mine = lease.Lease(store)
    if moment != "acquire":
        mine.acquire()
    monkeypatch.setattr(MemoryFileSystem, request, outage)
    if moment == "acquire":
        with pytest.raises(SurefootError, match=r"in use .* on node7"):
            mine.acquire()
    else:
        if moment == "release":
            mine.release()
        mine._renewer.join(5)
        mine.release()
    assert failed and json.loads(store.read(LEASE))["token"] == "theirs"


def test_a_lease_is_taken_though_the_answer_to_its_write_is_lost(monkeypatch):
    store, pipe = open_store(f"memory://{uuid.uuid4()}"), MemoryFileSystem.pipe_file

    def unanswered(*arguments):
        monkeypatch.undo()
        pipe(*arguments)
        raise ConnectionError

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", unanswered)
    mine = lease.Lease(store)
    mine.acquire()
    assert mine.is_held()
    mine.release()
    assert not mine.is_held()


@pytest.mark.parametrize("machine", ["another-boot pid:[1] 0", None])
def test_a_moved_pod_waits_for_the_lock_in_its_own_name(tmp_path, monkeypatch, machine):
    monkeypatch.setattr(lock, "GRACE_SECONDS", 0.01)
    pid = os.getppid() if machine else os.getpid()
    with open(tmp_path / ".surefoot-lock", "w") as stale:
        print(
            f"process {pid} on {os.uname().nodename}",
            machine or "",
            sep="\n",
            file=stale,
            flush=True,
        )
        disk.lock(stale.fileno())
        # The file server lets go once the new job has said that it waits.
        monkeypatch.setattr(lock.log, "warning", lambda *_: stale.close())
        start(tmp_path).release()


def mount(monkeypatch, path, kind, options, device="server:/export"):
    root = SimpleNamespace(device="/dev/a", mountpoint="/", fstype="ext4", opts="rw")
    own = SimpleNamespace(device=device, mountpoint=str(path), fstype=kind, opts=options)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [root, own])


@pytest.mark.parametrize(
    ("kind", "options", "leased"),
    [
        ("nfs4", "rw,local_lock=none", False),
        ("nfs", "rw,nolock", True),
        ("nfs4", "rw,local_lock=flock", True),
        ("lustre", "rw,localflock", True),
        ("fuse.gcsfuse", "rw", True),
    ],
)
def test_a_mount_whose_locks_are_local_gets_the_lease(tmp_path, monkeypatch, kind, options, leased):
    mount(monkeypatch, tmp_path / "mount", kind, options)
    for name, expected in (("mount/run", leased), ("mounted-elsewhere", False)):
        folder = start(tmp_path / name)
        assert (tmp_path / name / LEASE).exists() == expected
        folder.release()


def test_a_mounted_bucket_that_cannot_rename_folders_says_to_give_its_url(tmp_path, monkeypatch):
    rename = disk.rename

    def as_gcsfuse(source, target):
        if os.path.isdir(source):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        rename(source, target)

    monkeypatch.setattr(disk, "rename", as_gcsfuse)
    folder = start(tmp_path / "gcs")
    with pytest.raises(StorageError, match="give its URL"):
        save(folder, 1)
    folder.release()
    mount(monkeypatch, tmp_path, "fuse", "rw", device="mountpoint-s3")
    with pytest.raises(StorageError, match="give its URL"):
        start(tmp_path / "s3")


def test_a_mac_flushes_the_drives_cache_where_it_can(tmp_path, monkeypatch):
    calls, errors = [], [OSError(errno.ENOTSUP, ""), OSError(errno.EIO, "")]

    def full(fd, command):
        calls.append(command)
        if len(calls) > 1:
            raise errors.pop(0)

    monkeypatch.setattr(disk, "fcntl", SimpleNamespace(F_FULLFSYNC=51, fcntl=full))
    monkeypatch.setattr(os, "fsync", lambda fd: calls.append("fsync"))
    disk.fsync_dir(str(tmp_path))
    disk.fsync(0)
    with pytest.raises(OSError):
        disk.fsync(0)
    assert calls == [51, 51, "fsync", 51]


def test_windows_is_told_what_to_use():
    code = "import os, surefoot; del os.register_at_fork; surefoot.status"
    assert b"WSL" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr
