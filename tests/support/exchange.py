"""A small model trained by plain PyTorch, saved as other trainers save it, and trained on."""

import argparse
import json
import random
from types import SimpleNamespace

import numpy as np
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import TensorDataset

import surefoot

BATCH = 4
X = torch.arange(80.0).view(20, 4).sin()
DATA = TensorDataset(X, X.roll(1, 1).cos())
EPOCH_STEPS = len(DATA) // BATCH


class Half(nn.Module):
    """Its tensors have equal shapes, so that a wrong binding would pass every shape check."""

    def __init__(self):
        super().__init__()
        self.up, self.LayerNorm, self.down = nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)

    def forward(self, x):
        return self.down(self.LayerNorm(self.up(x)).tanh())


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.encoder, self.decoder = Half(), Half()

    def forward(self, x):
        return self.decoder(self.encoder(x))


def loss_fn(model, batch):
    return (model(batch[0]) - batch[1]).square().mean()


def one_group(model, **options):
    return torch.optim.AdamW(model.parameters(), **{"lr": 0.01, "weight_decay": 0.0, **options})


def two_groups(model):
    def exempt(name):
        return "bias" in name or "LayerNorm.weight" in name

    named = list(model.named_parameters())
    decayed = {"params": [p for name, p in named if not exempt(name)]}
    rest = {"params": [p for name, p in named if exempt(name)], "weight_decay": 0.0}
    return torch.optim.AdamW([decayed, rest], lr=0.01, weight_decay=0.1)


def decay(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.7)


def plain(grouping=one_group, schedule=decay, steps=0, seed=0, model=None):
    model = model or Net(seed)
    optimizer = grouping(model)
    scheduler = schedule and schedule(optimizer)
    job = SimpleNamespace(model=model, optimizer=optimizer, scheduler=scheduler, step=0)
    advance(job, steps)
    return job


def update(job, batch):
    loss_fn(job.model, batch).backward()
    job.optimizer.step()
    job.model.zero_grad()
    if job.scheduler:
        job.scheduler.step()


def advance(job, steps):
    for _ in range(steps):
        start = job.step % EPOCH_STEPS * BATCH
        update(job, DATA[start : start + BATCH])
        job.step += 1


def under_run(folder, job, steps, batch_size=BATCH, data=DATA, shuffle=False, **options):
    """Returns the batches that it trained on."""
    state = {"model": job.model, "optimizer": job.optimizer, "scheduler": job.scheduler}
    seen = []
    with surefoot.Run(folder, state, progress=False, **options) as run:
        for batch in run.batches(data, batch_size, steps=steps, shuffle=shuffle):
            run.log(lr=job.optimizer.param_groups[0]["lr"])
            update(job, batch)
            seen.append(batch[0])
    return seen


def trainer(folder, model=None, loss=loss_fn, **options):
    defaults = {"batch_size": BATCH, "progress": False, "seed": 0}
    return surefoot.Trainer(folder, model or Net(1), loss, **{**defaults, **options})


def logged(folder, key):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line[key] for line in lines if key in line}


def assert_same(first, second, tolerance=0.0):
    first, second = (
        each.state_dict() if isinstance(each, nn.Module) else each for each in (first, second)
    )
    torch.testing.assert_close(dict(first), dict(second), rtol=0, atol=tolerance)


# The layouts. Each writes a job into a folder, and returns the path to import.


def _saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, path)
    return path


def hivemind(job, folder):
    training = job.optimizer.state_dict()
    training["state"]["local_epoch"] = job.step
    content = {"training": training, "scheduler": job.scheduler.state_dict()}
    content |= {"model": job.model.state_dict(), "local_step": job.step}
    return _saved(folder / "state.zip", content)


def saprot(job, folder):
    content = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
    content |= {"global_step": job.step / 2, "epoch": job.step // EPOCH_STEPS}
    content |= {"lr_scheduler": job.scheduler.state_dict(), "best_value": np.float64(0.5)}
    return _saved(folder / "best.pt", content)


def funasr(job, folder):
    epoch = job.step // EPOCH_STEPS - 1
    weights = {f"module.{key}": value for key, value in job.model.state_dict().items()}
    content = {"epoch": epoch, "state_dict": weights, "optimizer": job.optimizer.state_dict()}
    content["scheduler"] = job.scheduler.state_dict()
    return _saved(folder / f"model.e{epoch}.pb", content)


def smi_ted(job, folder, optimizers=None):
    optimizers = optimizers or {"OPTIMIZER_STATE": job.optimizer}
    _saved(folder / "OPTIMIZER_STATES.pt", {k: o.state_dict() for k, o in optimizers.items()})
    epoch, batch = divmod(job.step - 1, EPOCH_STEPS)
    rng = {"torch_state": torch.get_rng_state(), "cuda_state": None}
    rng |= {"numpy_state": np.random.get_state(), "python_state": random.getstate()}
    content = {"MODEL_STATE": job.model.state_dict(), "EPOCHS_RUN": epoch, "rng": rng}
    content |= {
        "hparams": {"n_layer": 2},
        "last_batch_idx": -1 if batch == EPOCH_STEPS - 1 else batch,
    }
    return _saved(folder / "smi-ted_40.pt", content)


def lightning(job, folder):
    weights = {f"net.{key}": value for key, value in job.model.state_dict().items()}
    content = {"epoch": (job.step - 1) // EPOCH_STEPS, "global_step": job.step}
    content |= {"pytorch-lightning_version": "2.6.6", "state_dict": weights}
    content |= {"optimizer_states": [job.optimizer.state_dict()]}
    content |= {"lr_schedulers": [job.scheduler.state_dict()]}
    content |= {"hyper_parameters": argparse.Namespace(width=4)}
    progress = {"epoch_loop.batch_progress": {"is_last_batch": job.step % EPOCH_STEPS == 0}}
    progress["epoch_progress"] = {"current": {"started": content["epoch"] + 1}}
    content["loops"] = {"fit_loop": progress}
    return _saved(folder / "last.ckpt", content)


def hugging_face(job, folder):
    _saved(folder / "optimizer.pt", job.optimizer.state_dict())
    _saved(folder / "scheduler.pt", job.scheduler.state_dict())
    safetensors.torch.save_file(job.model.state_dict(), folder / "model.safetensors")
    state = {"global_step": job.step, "epoch": job.step / EPOCH_STEPS}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def own_script(job, folder):
    content = {"model_state_dict": job.model.state_dict(), "iter_num": job.step}
    content |= {"optimizer": job.optimizer.state_dict(), "scheduler": job.scheduler.state_dict()}
    return _saved(folder / "ckpt.pt", content)
