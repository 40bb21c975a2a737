import os

import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """No tracker reaches a network or the user's own settings, in this process or its children."""
    for name in list(os.environ):
        if name.startswith(("WANDB_", "MLFLOW_")):
            monkeypatch.delenv(name)
    for name, value in {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB__DISABLE_STATS": "true",
        "WANDB__DISABLE_MACHINE_INFO": "true",
        "WANDB_CACHE_DIR": f"{tmp_path}/wandb-home",
        "WANDB_CONFIG_DIR": f"{tmp_path}/wandb-home",
        "WANDB_DATA_DIR": f"{tmp_path}/wandb-home",
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
