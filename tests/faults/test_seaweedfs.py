"""Runs in a real S3 server on loopback. Every client is a fork, with connections of its own."""

import json
import os
import shutil
import uuid
from pathlib import Path

import pytest
from support import survivor
from support.processes import Child, die, wait_until

from surefoot.errors import StorageError, SurefootError
from surefoot.storage import lease, transfer
from surefoot.storage.layout import LEASE
from surefoot.storage.locations import open_store
from surefoot.storage.s3 import S3Store

pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS's weed")

WIDTH = 150_000  # a state file of several parts


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2])
        from benchmarks import seaweed

        patch.setattr(transfer, "PART_BYTES", 5 << 20)
        with seaweed.serving(tmp_path_factory.mktemp("weed")):
            yield seaweed.BUCKET


@pytest.fixture
def url(bucket):
    return f"s3://{bucket}/{uuid.uuid4()}"


def test_a_run_killed_in_an_upload_and_between_saves_ends_on_the_same_bits(url, tmp_path):
    def in_an_upload():
        usual = S3Store._call

        def call(self, method, name, **arguments):
            answer = usual(self, method, name, **arguments)
            if method == "upload_part" and "step-00000004" in name:
                die()
            return answer

        S3Store._call = call
        survivor.loop(url, width=WIDTH)

    def between_saves():
        survivor.loop(url, width=WIDTH, background_save=False, each=lambda r: r.step == 5 and die())

    def to_the_end():
        assert survivor.loop(url, width=WIDTH) == 4
        survivor.loop(tmp_path, width=WIDTH)
        assert survivor.outcome(url) == survivor.outcome(tmp_path)

    assert [Child(job).wait() for job in (in_an_upload, between_saves, to_the_end)] == [-9, -9, 0]


def test_of_jobs_that_all_found_the_folder_free_one_gets_the_lease(url, tmp_path):
    def job(number):
        usual = S3Store.put_if

        def put_if(*arguments):
            """They write one by one, so that reading back would tell each that it had won."""
            (tmp_path / f"ready-{number}").touch()
            wait_until(lambda: len(list(tmp_path.glob("ready-*"))) == 3)
            wait_until(lambda: len(list(tmp_path.glob("done-*"))) >= number)
            return usual(*arguments)

        S3Store.put_if = put_if
        try:
            lease.Lease(open_store(url)).acquire()
        except SurefootError:
            raise SystemExit(3) from None
        finally:
            (tmp_path / f"done-{number}").touch()

    assert [child.wait() for child in [Child(job, number) for number in range(3)]] == [0, 3, 3]


def test_a_renewal_that_arrives_late_spares_the_next_holders_lease(url):
    def job():
        store, usual = open_store(url), S3Store.put_if

        def overtaken(self, name, data, version):
            S3Store.put_if = usual
            store.put(LEASE, json.dumps(json.loads(data) | {"token": "theirs"}).encode())
            return usual(self, name, data, version)

        lease.LEASE_SECONDS = 3.0
        mine = lease.Lease(store)
        mine.acquire()
        S3Store.put_if = overtaken
        mine._renewer.join(120)
        assert json.loads(store.read(LEASE))["token"] == "theirs"
        with pytest.raises(StorageError, match="took"):
            mine.check()

    assert Child(job).wait() == os.EX_OK


def test_deleted_checkpoints_are_no_steps_though_the_server_has_directories(url, tmp_path):
    def job():
        survivor.loop(url, keep=1)
        assert open_store(url).steps() == [survivor.STEPS]
        assert survivor.loop(url, keep=1, fresh=True) == 0
        survivor.loop(tmp_path, keep=1)
        assert survivor.outcome(url) == survivor.outcome(tmp_path)
        assert survivor.outcome(f"{url}/previous/run-1") == survivor.outcome(tmp_path)

    assert Child(job).wait() == 0
