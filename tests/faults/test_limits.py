"""Retention, small disks, poor file systems and second jobs, end to end."""

import errno
import os
import resource
import shutil
import signal

import pytest
import torch
from support import survivor
from support.disks import Failing
from support.folders import contents, litter
from support.processes import Child, die, wait_until
from torch import nn

import surefoot
from surefoot.errors import StorageError
from surefoot.folder.folder import RunFolder
from surefoot.folder.verify import verify
from surefoot.storage import disk, lock


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    path = tmp_path_factory.mktemp("straight")
    survivor.loop(path)
    return survivor.outcome(path)


def kept(path):
    return [checkpoint["step"] for checkpoint in surefoot.status(path)["checkpoints"]]


def space(path):
    return sum({f.stat().st_ino: f.stat().st_size for f in path.rglob("*") if f.is_file()}.values())


def count(path, steps, score=None, **options):
    """A run whose one weight is its step."""
    model = nn.Linear(1, 1, bias=False)
    with surefoot.Run(path, state={"model": model}, seed=0, progress=False, **options) as run:
        for step in run.steps(steps):
            model.weight.data.fill_(step + 1)
            if score:
                run.log(score=score(step + 1))


def weight(path, which):
    return surefoot.load_weights(path, which)["weight"].item()


def test_with_keep_1_and_the_best_first_both_load(tmp_path):
    count(tmp_path, 5, float, save_every=1, keep=1, best="min:score")
    assert kept(tmp_path) == [1, 5]
    assert (weight(tmp_path, "best"), weight(tmp_path, "last")) == (1, 5)


def test_the_last_the_best_and_every_nth_are_kept_across_a_restart(tmp_path):
    options = {"save_every": 1, "keep": 2, "keep_best": 2, "keep_every": 5, "best": "min:score"}
    for steps in (7, 13):
        count(tmp_path, steps, lambda step: abs(step - 3.2), **options)
    assert kept(tmp_path) == [0, 3, 4, 5, 10, 12, 13]
    assert [weight(tmp_path, step) for step in (3, 4, 5, 10)] == [3, 4, 5, 10]


def test_the_newest_is_found_by_step_and_not_by_spelling_or_time(tmp_path):
    count(tmp_path, 9_998, save_every=9_997, keep=2)
    for steps in (9_999, 10_000, 10_001):
        for entry in tmp_path.rglob("*"):
            os.utime(entry, (1e9, 1e9))
        count(tmp_path, steps, save_every=1, keep=2)
        assert kept(tmp_path) == [steps - 1, steps]


@pytest.mark.parametrize("frozen", ["share", "reference"])
def test_frozen_weights_are_not_written_again_even_after_a_restart(tmp_path, monkeypatch, frozen):
    def train(steps):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(700, 700).requires_grad_(False), nn.Linear(700, 7))
        optimizer = torch.optim.AdamW(model[1].parameters())
        state = {"model": model, "optimizer": optimizer}
        with surefoot.Run(
            tmp_path, state=state, save_every=1, frozen=frozen, progress=False
        ) as run:
            for _ in run.steps(steps):
                model(torch.randn(700)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()

    train(1)
    written, write = [], disk.write
    monkeypatch.setattr(disk, "write", lambda *args: written.append(write(*args)) or written[-1])
    train(5)
    whole = 4 * 700 * 700
    assert sum(written) / 4 < 0.05 * whole
    assert space(tmp_path) < (1.2 if frozen == "share" else 0.2) * whole
    assert verify(tmp_path).damage == []


def test_ten_kills_during_saves_leave_the_size_bounded(tmp_path):
    def killed():
        with Failing(tmp_path, ("rename", "checkpoints/.surefoot-tmp-step-00000004-*", 0), "kill"):
            survivor.loop(tmp_path, width=512)

    sizes = []
    for _ in range(10):
        assert Child(killed).wait() == -signal.SIGKILL
        assert len(list(tmp_path.glob("checkpoints/.*"))) == 1
        sizes.append(space(tmp_path / "checkpoints"))
    assert max(sizes) < 1.05 * sizes[0]


def test_room_for_half_a_checkpoint_is_told_at_the_start(tmp_path, monkeypatch):
    survivor.loop(tmp_path / "a", width=512)
    half = (tmp_path / "a/checkpoints/step-00000006/state-00000.safetensors").stat().st_size // 2
    monkeypatch.setattr(disk, "free_bytes", lambda path: half)
    for name in ("a", "b"):
        with pytest.raises(StorageError, match="no room for a checkpoint"):
            survivor.loop(tmp_path / name, width=512, steps=8, each=lambda run: pytest.fail("ran"))
    assert survivor.loop(tmp_path / "a", width=512) == 6  # a finished run needs none


def test_a_write_that_the_kernel_refuses_stops_the_run_and_gives_its_space_back(tmp_path):
    def job():
        def limit(run):
            if run.step == 3:
                resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))

        with pytest.raises(StorageError, match=r"Could not save step 4 .*File too large"):
            survivor.loop(tmp_path / "a", width=512, each=limit, background_save=False)

    assert Child(job).wait() == 0
    assert (kept(tmp_path / "a"), litter(tmp_path / "a")) == ([0, 2], [])
    assert survivor.loop(tmp_path / "a", width=512) == 2
    survivor.loop(tmp_path / "b", width=512)
    assert survivor.outcome(tmp_path / "a") == survivor.outcome(tmp_path / "b")


def test_a_file_system_with_no_links_or_locks_works(tmp_path, expected, monkeypatch):
    def unsupported(*args, **options):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(disk, "link", unsupported)
    monkeypatch.setattr(disk, "lock", unsupported)
    each = lambda run: run.step == 5 and die()  # noqa: E731
    assert Child(survivor.loop, tmp_path, each=each, background_save=False).wait() == -9
    assert litter(tmp_path) == [".surefoot-lease"]
    assert survivor.loop(tmp_path) == 4
    assert survivor.outcome(tmp_path) == expected
    assert litter(tmp_path) == []


def test_a_second_job_is_refused_and_the_first_is_undisturbed(tmp_path, expected, monkeypatch):
    def pause(run):
        if run.step == 3:
            (tmp_path / "paused").touch()
            wait_until((tmp_path / "go on").exists)

    monkeypatch.setattr(lock, "GRACE_SECONDS", 0.05)
    path = tmp_path / "run"
    first = Child(survivor.loop, path, each=pause, background_save=False)
    try:
        wait_until((tmp_path / "paused").exists)
        before = contents(path)
        for job in (survivor.loop, survivor.fit):
            for fresh in (False, True):
                with pytest.raises(surefoot.SurefootError, match=f"in use .*process {first.pid}"):
                    job(path, fresh=fresh)
        assert contents(path) == before
        assert surefoot.status(path)["state"] == "live"
        shutil.copytree(path, tmp_path / "copy")
        assert survivor.loop(tmp_path / "copy") == 2
    finally:
        (tmp_path / "go on").touch()
    assert first.wait() == 0
    assert survivor.outcome(path) == survivor.outcome(tmp_path / "copy") == expected
    assert not RunFolder(path).is_live()
