"""A secret reaches no file of the run, no report and no message."""

import logging

import fsspec
import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem
from support.command import surefoot as command
from support.training import Crash

import surefoot
from surefoot.redaction import REDACTED, redacted

TOKEN = "hf_" + "MadeUp" * 6


@pytest.mark.parametrize(
    "key",
    ["password", "db.Password", "hubToken", "WANDB_API_KEY", "aws_secret_access_key", "token"],
)
def test_a_key_that_names_a_secret(key):
    assert redacted({"a": [{key: "made-up-and-long-enough"}]}) == {"a": [{key: REDACTED}]}


def test_settings_that_only_sound_like_secrets_stay():
    settings = {"pad_token": "<|endoftext|>" * 2, "max_tokens": 64, "token": "[MASK]"}
    settings |= {"key": "loss", "sort_key": "length", "use_auth_token": True, "hub_token": None}
    settings |= {"data": "s3://bucket/a:b@c", "name": "task-with-a-long-name-that-has-many-words"}
    settings |= {"p_secret": 0.1, "label2id": {"secret": 0}}
    assert redacted(settings) == settings


def test_a_signature_in_the_name_of_the_data_is_not_stored_or_compared(tmp_path):
    for steps, signature in enumerate(["MadeUpOne", "MadeUpTwo"], 1):
        data = torch.utils.data.TensorDataset(torch.ones(4))
        data.surefoot_id = f"https://host/a?sig={signature}"
        with surefoot.Run(tmp_path, {"s": {}}) as run:
            assert len(list(run.batches(data, 2, steps=steps))) == 1
    assert "MadeUp" not in (tmp_path / "run.json").read_text()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"--token {TOKEN} --lr 1", "--token <redacted> --lr 1"),
        ("sftp://ann:p@ss@host/a@b", "sftp://ann:<redacted>@host/a@b"),
        ("https://host/a?sv=1&sig=abc%3D&sp=r", "https://host/a?sv=1&sig=<redacted>&sp=r"),
    ],
)
def test_a_secret_within_text(text, expected):
    assert redacted(text) == expected


def train(folder, steps, secret="", crash=False):
    options = {"config": {"lr": 0.1, "api_key": secret}, "extra": {"argv": f"{TOKEN}{secret}"}}
    with surefoot.Run(folder, {"model": torch.nn.Linear(1, 1)}, **options) as run:
        for _ in run.steps(steps):
            if crash:
                raise Crash(f"no access with {TOKEN}")


def leaks(folder, *secrets):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [path for path in files for each in secrets if each.encode() in path.read_bytes()]


def test_none_is_stored_or_compared(tmp_path):
    train(tmp_path / "run", 2, "FirstSecret")
    with pytest.raises(Crash):
        train(tmp_path / "run", 4, "SecondSecret", crash=True)
    command("report", tmp_path / "run", "--out", tmp_path / "report.html").ok()
    assert leaks(tmp_path, TOKEN, "FirstSecret", "SecondSecret") == []
    assert surefoot.status(tmp_path / "run")["config"] == {"lr": 0.1, "api_key": REDACTED}


class Vault(MemoryFileSystem):
    protocol = "vault"

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(fsspec.utils.infer_storage_options(path)["path"])


def test_a_folders_password_is_not_shown_or_stored(tmp_path, caplog):
    fsspec.register_implementation("vault", Vault, clobber=True)
    url = f"vault://ann:MadeUpPassword@host/{tmp_path.name}"
    with caplog.at_level(logging.INFO):
        train(url, 2)
        train(url, 4)
    surefoot.branch(url, tmp_path / "branch")
    with pytest.raises(surefoot.SurefootError) as refusal:
        surefoot.load_weights(url, 3)
    said = f"{caplog.text} {refusal.value} {surefoot.status(url)}"
    assert "Resuming vault://ann:<redacted>@" in said and "MadeUpPassword" not in said
    assert leaks(tmp_path, "MadeUpPassword") == []
