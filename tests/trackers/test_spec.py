import subprocess
import sys
from pathlib import Path

import pytest

from surefoot.errors import SurefootError, need
from surefoot.trackers import Spec, parse_trackers


def test_names_and_dicts_are_accepted():
    assert parse_trackers(None) == parse_trackers(()) == ()
    assert parse_trackers("csv") == parse_trackers([{"name": "csv"}]) == (Spec("csv", {}, 60),)
    given = {"name": "tensorboard", "path": Path("logs"), "wait": 5}
    assert parse_trackers(given) == (Spec("tensorboard", {"path": "logs"}, 5),)
    assert given["name"] == "tensorboard"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("tensorbord", "Did you mean 'tensorboard'"),
        ([3], "a name or a dict"),
        ({"path": "x"}, "a name or a dict"),
        (["csv", {"name": "csv"}], "twice"),
        ({"name": "wandb", "projct": "x"}, "Did you mean 'project'"),
        ({"name": "wandb", "mode": "ofline"}, "Did you mean 'offline'"),
        ({"name": "csv", "path": 3}, "must be text"),
        ({"name": "csv", "path": "memory://x"}, "must be local"),
        ({"name": "csv", "wait": "long"}, "seconds"),
        ({"name": "csv", "wait": float("nan")}, "seconds"),
    ],
)
def test_mistakes_are_named(given, message):
    with pytest.raises(SurefootError, match=message):
        parse_trackers(given)


def test_a_missing_package_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(SurefootError, match=r'pip install "\.\[mlflow\]"'):
        parse_trackers("mlflow")


def test_checking_imports_no_tool_and_a_follower_no_torch():
    program = (
        "import sys, surefoot.trackers.follower\n"
        "surefoot.trackers.parse_trackers(['csv', 'tensorboard', 'mlflow', 'wandb'])\n"
        "print(*{'torch', 'numpy', 'tensorboard', 'mlflow', 'wandb'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program]).strip() == b""


@pytest.mark.parametrize("name", ["wandb", "tensorboard"])
def test_a_folder_of_logs_does_not_pass_for_the_package(tmp_path, monkeypatch, name):
    (tmp_path / name).mkdir()
    monkeypatch.setitem(sys.modules, name, None)  # so that whatever the test imports is undone
    del sys.modules[name]
    monkeypatch.syspath_prepend(tmp_path)
    assert parse_trackers(name)[0].name == name
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    for check in (lambda: parse_trackers(name), lambda: need(name, name)):
        with pytest.raises(SurefootError, match=rf'pip install "\.\[{name}\]"'):
            check()
