"""What `Job` does for recipes: data identity, the cache, and folders of stages."""

import time

import pytest

from surefoot import SurefootError, toolkit
from surefoot.folder.folder import RunFolder
from surefoot.folder.stages import read_stages
from surefoot.recipes.job import Job
from surefoot.recipes.resolve import resolve
from surefoot.recipes.settings import CommonSettings
from surefoot.recipes.stored import explaining_refusals, stored_defaults


def job(out, data=None, fresh=False):
    return Job("test", CommonSettings(steps=1), data, str(out), fresh)


def test_data_is_known_by_its_bytes(tmp_path):
    for name, text in {"a": "one", "b": "one", "c": "two"}.items():
        (tmp_path / name).write_text(text)
    a, b, c = (job("out", tmp_path / name).trainer_options()["config"] for name in "abc")
    assert a == b != c


def test_no_data_shows_an_example():
    with pytest.raises(SurefootError, match=r"needs --data PATH: a table\. .*\n\n    x,y"):
        job("out").need_data("a table", example="x,y")


def test_the_cache_is_reused_unless_its_key_changed_or_it_is_damaged(tmp_path):
    cached = job(tmp_path).place.cached
    assert cached("logits", "a", lambda: b"first") == b"first"
    assert cached("logits", "a", lambda: b"second") == b"first"
    assert cached("logits", "b", lambda: b"third") == b"third"
    file = tmp_path / "cache/logits"
    file.write_bytes(file.read_bytes()[:-1])
    assert cached("logits", "b", lambda: b"fourth") == b"fourth"


def test_fresh_moves_every_stage_aside_at_once_unless_one_is_live(tmp_path):
    job(tmp_path).declare_stages(["one", "two"])
    job(tmp_path).place.cached("logits", "a", lambda: b"old")
    stage = RunFolder(tmp_path / "two")
    stage.claim()
    with pytest.raises(SurefootError, match="Another job"):
        job(tmp_path, fresh=True).declare_stages(["one", "two"])
    stage.release()
    job(tmp_path, fresh=True).declare_stages(["one", "two"])
    assert {path.name for path in tmp_path.glob("[!.]*")} == {"previous", "stages.json"}
    assert (tmp_path / "previous/run-1/two").is_dir()


def test_refused_settings_do_not_become_the_defaults_of_a_staged_run(tmp_path):
    job(tmp_path).declare_stages(["one"])
    before = read_stages(tmp_path)
    with pytest.raises(SurefootError, match="other settings"), explaining_refusals(str(tmp_path)):
        Job("test", CommonSettings(lr=1), None, str(tmp_path)).declare_stages(["one", "two"])
        raise SurefootError("other settings")
    assert read_stages(tmp_path) == before


def test_a_later_stage_gets_only_the_time_that_is_left():
    def left(spent):
        late = Job("test", CommonSettings(max_time="1h"), None, "x", began=time.monotonic() - spent)
        return late.trainer_options()["max_time"]

    assert 2000 < left(1000) <= 2600 and 0 < left(4000) < 1


def resumed(monkeypatch, settings, **changed):
    """What a start takes from a stored run with these settings, and the settings that follow."""
    extra = Job("test", settings, None, "out").trainer_options()["extra"]
    extra["settings"] |= changed
    monkeypatch.setattr(toolkit.JobFolder, "extra", lambda _: toolkit.redacted(extra))
    stored = stored_defaults("out", "test", CommonSettings)
    return stored, resolve(CommonSettings, [stored.settings])


def test_a_resume_drops_the_settings_that_held_a_secret(monkeypatch, caplog):
    trackers = [{"name": "csv"}, {"name": "mlflow", "uri": "https://me:hunter2@localhost"}]
    strategy = {"name": "swarm", "auth_token": "hunter2", "prefix": "a"}
    stored, settings = resumed(monkeypatch, CommonSettings(trackers=trackers, strategy=strategy))
    assert settings.trackers == ({"name": "csv"},)
    assert settings.strategy == {"name": "swarm", "prefix": "a"}
    stored.report_secrets([])
    assert "trackers held a secret" in caplog.text and "hunter2" not in caplog.text


def test_the_safeguards_are_on_unless_the_user_turned_them_off(monkeypatch):
    _, settings = resumed(monkeypatch, CommonSettings(), strict=False, deterministic=False)
    assert settings.strict and settings.deterministic
    _, settings = resumed(monkeypatch, CommonSettings(strict=False))
    assert not settings.strict and settings.deterministic
    in_swarm = Job("test", CommonSettings(strategy="swarm"), None, "out").trainer_options()
    assert not in_swarm["deterministic"]
