"""Whole scripts on one GPU, killed under `surefoot run`."""

import os
import re
from pathlib import Path

import pytest
from support import supervised
from support.gpus import SIMULATED, needs, packages
from support.supervised import events, outcome

from surefoot.folder.folder import RunFolder

pytestmark = needs(1)

TESTS = Path(__file__).parents[1]
README = (TESTS.parent / "README.md").read_text("utf-8")
# Every optimizer's fifth step of a start is its last, twice.
PRELUDE = """
import itertools, torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
os.chdir(os.environ["WORK"])
torch.use_deterministic_algorithms("NOISE" not in os.environ)
calls = itertools.count(1)

def before_update(optimizer, *_):
    if START < int(os.environ["KILLS"]) and next(calls) == 5:
        die()
    for parameter in optimizer.param_groups[0]["params"] if "NOISE" in os.environ else ():
        parameter.grad.mul_(1 + 2e-7 * (1 + START))  # as kernels do that add in any order

register_optimizer_step_pre_hook(before_update)
torch.manual_seed(0)
data = torch.utils.data.TensorDataset(torch.randn(96, 8), torch.randint(2, (96,)))
model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Dropout(), torch.nn.Linear(64, 2))
"""
LIGHTNING = """
import lightning
from surefoot.integrations.lightning import Trainer

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

options = {"accelerator": "cuda", "devices": 1, "deterministic": True, "logger": False}
trainer = Trainer(folder="runs/a", max_steps=14, enable_checkpointing=False, **options)
trainer.fit(Module(), torch.utils.data.DataLoader(data, 16, shuffle=True))
"""
TRANSFORMERS = """
for unused in ("bitsandbytes", "datasets", "deepspeed", "kernels", "peft", "torchao"):
    sys.modules[unused] = None
from transformers import TrainingArguments
from surefoot.integrations.transformers import Trainer

class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.net = model
    def forward(self, x, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.net(x), labels)}

options = {"optim": "adamw_torch", "save_strategy": "no", "report_to": "none"}
arguments = TrainingArguments("out", max_steps=14, **options)
rows = [{"x": x, "labels": y} for x, y in data]
Trainer(Classifier(), arguments, train_dataset=rows, folder="runs/a").train()
"""


def readme():
    """Its own loop, moved to the GPU, and its Trainer, which goes there by itself."""
    blocks = dict(re.findall(r"^```(diff|python)\n(.*?)^```", README, re.DOTALL | re.M))
    loop = "\n".join(line[1:] for line in blocks["diff"].splitlines() if line[:1] != "-")
    loop = loop.replace("\noptimizer =", "\nmodel.cuda()\noptimizer =").replace("2000", "96")
    return loop.replace("model(x), y", "model(x.cuda()), y.cuda()") + "\n" + blocks["python"]


def run(tmp_path, name, body, **env):
    (work := tmp_path / name).mkdir()
    env |= {"WORK": str(work), "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    env["PYTHONPATH"] = os.pathsep.join([str(TESTS), os.environ.get("PYTHONPATH", "")])
    simulator = "import pretend_cuda\npretend_cuda.devices.COUNT = 1\n" * SIMULATED
    supervised.run(work, simulator + PRELUDE + body, env=env).ok()
    return sorted((work / "runs").iterdir())


@pytest.mark.parametrize(
    "body",
    [
        pytest.param(readme(), id="readme"),
        pytest.param(
            LIGHTNING, id="lightning", marks=[packages("lightning>=2.6,<2.7"), pytest.mark.slow]
        ),
        pytest.param(
            TRANSFORMERS,
            id="transformers",
            marks=[packages("transformers>=5.27", "accelerate"), pytest.mark.slow],
        ),
    ],
)
def test_a_job_that_is_killed_twice_ends_on_the_same_bits(tmp_path, body):
    straight = run(tmp_path, "straight", body, KILLS="0")
    killed = run(tmp_path, "killed", body, KILLS="2")
    assert list(map(outcome, killed)) == list(map(outcome, straight))
    assert [each["level"] for each in events(killed[0], "resume")] == [1, 1]
    assert all("cuda (" in str(RunFolder(each).read_info()) for each in killed)


@pytest.mark.lapse
def test_where_bits_do_not_repeat_the_redone_step_is_checked_by_closeness(tmp_path):
    body = """
import surefoot, surefoot.run.save_policy
surefoot.run.save_policy.CopySchedule.is_due = lambda *_: False
loss_fn = lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1])
options = {"optimizer": "AdamW", "batch_size": 16, "save_every": 3, "background_save": False}
surefoot.Trainer("runs/a", model, loss_fn, **options).fit(data, steps=8)
"""
    (folder,) = run(tmp_path, "noisy", body, KILLS="1", NOISE="1")
    assert [(each["same"], each.get("close")) for each in events(folder, "check")] == [
        (False, True)
    ]
