"""The jobs whose run folders are kept from each release. They use only the public API.

A job runs in a fork, in a directory that holds `inputs/`, and trains in `run/`. Kept folders resume
only under the settings that wrote them, so add jobs and leave these as they are.
"""

import contextlib
import importlib
import json
import os
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from support.command import Command
from support.distributed import Job as Ranks
from support.processes import Child, die
from support.zero import forking
from torch import nn

import surefoot
from surefoot.cli import main

# An epoch has four steps, so a killed job has a checkpoint in the middle of its third epoch, and
# two logged steps after that.
STEPS, SAVE_EVERY, KILLED_AFTER = 18, 5, 12
MORE_STEPS = 21
SAMPLES, BATCH_SIZE = 28, 8
SAVING = {"seed": 0, "save_every": SAVE_EVERY, "keep": 1, "progress": False}


class Witness:
    """Notes the samples that one process trains on, and kills it on the way if asked to."""

    def __init__(self, kill=False, steps=STEPS):
        self.kill, self.steps, self.samples = kill, steps, []
        # A schedule that has reached 0 needs a new length before its run can go further.
        self.length = {"total": steps} if steps > STEPS else {}

    def see(self, samples, finished_steps):
        if self.kill and finished_steps == KILLED_AFTER:
            time.sleep(1)  # The last save must have time to finish in the background.
            die()
        self.samples += samples


@dataclass(frozen=True)
class Job:
    train: Callable[[Witness], None]
    processes: int = 1
    needs: tuple[str, ...] = ()
    """Optional packages."""
    preload: tuple[str, ...] = ()
    """Slow imports, which are made once and not in every fork."""
    prepare: Callable[[], None] | None = None
    """Makes the folder that the job starts from."""
    predict: tuple[str, ...] = ()
    """The arguments of `surefoot predict`, for a recipe."""

    def start(self, place, *, kill=False, steps=STEPS):
        """Train in `place`, on real processes."""

        def work(rank):
            os.chdir(place)
            witness = Witness(kill, steps)
            self.train(witness)
            return witness.samples

        for module in self.preload:
            importlib.import_module(module)
        with forking() if "deepspeed" in self.needs else contextlib.nullcontext():
            return Ranks(self.processes, place / "logs", partial(_launched, self.processes, work))

    def run(self, place, steps=STEPS):
        """Train to the end. Returns the samples that each process trained on, in order."""
        return self.start(place, steps=steps).results()

    def prepare_in(self, place):
        with contextlib.chdir(place):
            assert Child(self.prepare).wait() == 0

    def answers(self, place, *words):
        """What `surefoot predict` says: with the job's own options, or else with these words."""
        for module in self.preload:
            importlib.import_module(module)
        with contextlib.chdir(place):
            rows = Command("predict", "run", *(words or self.predict)).end().rows()
        return json.loads(json.dumps(rows).replace(f"{place.resolve()}/", ""))


def _launched(processes, work, rank):
    if processes == 1:  # A job of one process starts without a launcher's variables.
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
    return work(rank)


# Jobs written on Run and Trainer


def sample(index):
    """Its name holds its index and a draw from each global generator, which also augments it."""
    draws = [int(torch.randint(100, ())), int(np.random.randint(100)), random.randrange(100)]
    x = torch.sin(torch.arange(1, 5) * (index + 1.0)) + sum(draws) / 1000
    return x, index % 2, "{}:{}.{}.{}".format(index, *draws)


class Augmented(torch.utils.data.Dataset):
    def __init__(self, size=SAMPLES):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return sample(index)


class Stream(torch.utils.data.IterableDataset):
    """A resume has to read its epoch again."""

    def __iter__(self):
        return map(sample, range(SAMPLES))


class StatefulStream(torch.utils.data.IterableDataset):
    """It counts on through the epochs, so only its saved state can give a resume its place."""

    count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield sample(self.count)

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))


def noisy_loss(model, batch):
    # This stands in for dropout, whose masks differ between builds of torch.
    return F.cross_entropy(model(batch[0] + torch.rand_like(batch[0]) / 10), batch[1])


def with_run(witness):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 4, 0.5)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with surefoot.Run("run", state, **SAVING) as run:
        for batch in run.batches(Augmented(), BATCH_SIZE, steps=witness.steps):
            witness.see(list(batch[2]), run.step)
            loss = noisy_loss(model, batch)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            run.log(loss=loss)


def with_trainer(witness, data=Augmented, folder="run", **options):
    def loss_fn(model, batch, info):
        if info.training:
            witness.see(list(batch[2]), info.step)
        return noisy_loss(model, batch)

    defaults = {
        "optimizer": {"name": "AdamW", "lr": 0.01, "eps": 1e-6},
        "scheduler": {"name": "cosine", "warmup": 2, **witness.length},
        "batch_size": BATCH_SIZE,
        "micro_batch_size": 2,
        "clip_norm": 0.5,
        "eval_every": SAVE_EVERY,
        "best": "min:loss",
        "device": "cpu",
    }
    trainer = surefoot.Trainer(folder, network, loss_fn, **SAVING | defaults | options)
    trainer.fit(data(), Augmented(8), steps=witness.steps)


def with_phases(witness):
    """The phases take turns, so both optimizers have state from before the kill and use it."""
    head = surefoot.Phase(
        "head", when=lambda info: info.step % 3 == 0, parameters=lambda model: model[2].parameters()
    )
    momentum = {"name": "SGD", "lr": 0.1, "momentum": 0.9}
    whole = surefoot.Phase(
        "whole", optimizer=momentum, scheduler={"name": "linear", **witness.length}
    )
    with_trainer(witness, phases=[head, whole])


def in_a_swarm(witness):
    """One peer, on loopback. Its key decides its order of samples."""
    Path("peer.key").write_bytes(_worthless_key())
    strategy = {"name": "swarm", "identity": "peer.key", "matchmaking": 1, "timeout": 20}
    with_trainer(witness, strategy=strategy, micro_batch_size=None, data=partial(Augmented, 32))


def _worthless_key():
    """The same RSA key each time, from two well-known primes, in the form that libp2p stores."""
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    p, q, e = 2**1024 - 105, 2**1023 + 1155, 65537
    d = pow(e, -1, (p - 1) * (q - 1))
    public = rsa.RSAPublicNumbers(e, p * q)
    key = rsa.RSAPrivateNumbers(p, q, d, d % (p - 1), d % (q - 1), pow(q, -1, p), public)
    der = key.private_key().private_bytes(
        serialization.Encoding.DER,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )
    # A protobuf message of the key's type, which is 0 for RSA, and its bytes after their length.
    return bytes([0x08, 0, 0x12, len(der) & 0x7F | 0x80, len(der) >> 7]) + der


def make_branch():
    with_trainer(Witness(), folder="parent", keep_every=SAVE_EVERY)
    surefoot.branch("parent", "run", step=SAVE_EVERY)


def make_import():
    model = network()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-6)
    for batch in torch.utils.data.DataLoader(Augmented(), 6):
        noisy_loss(model, batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "old.pt")
    surefoot.import_checkpoint("old.pt", "run")


# Integrations


def with_lightning(witness):
    import lightning

    from surefoot.integrations.lightning import Trainer

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = network(), []

        def training_step(self, batch, batch_idx):
            witness.see(list(batch[2]), self.global_step)
            self.losses.append((loss := noisy_loss(self.net, batch)).detach())
            self.log("train", loss, on_epoch=True, batch_size=BATCH_SIZE)
            return loss

        def on_train_epoch_end(self):
            self.log("worst", max(self.losses))
            self.losses.clear()

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.01, eps=1e-6)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    lightning.seed_everything(0, verbose=False)
    Trainer(
        folder="run",
        save_every=SAVE_EVERY,
        keep=1,
        max_steps=witness.steps,
        accelerator="cpu",
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=lightning.pytorch.loggers.CSVLogger("logs"),
    ).fit(Module(), torch.utils.data.DataLoader(Augmented(), BATCH_SIZE, shuffle=True))


def with_transformers(witness):
    from support.transformers_job import forget_deepspeed
    from transformers import TrainingArguments

    from surefoot.integrations.transformers import Trainer

    class Watching(Trainer):
        def compute_loss(self, model, inputs, **_):
            witness.see(list(inputs["batch"][2]), self.state.global_step)
            return noisy_loss(model, inputs["batch"])

    forget_deepspeed()
    arguments = TrainingArguments(
        "output",
        use_cpu=True,
        max_steps=witness.steps,
        per_device_train_batch_size=BATCH_SIZE,
        learning_rate=0.01,
        adam_epsilon=1e-6,
        lr_scheduler_type="constant",
        logging_steps=3,
        save_strategy="no",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        report_to="none",
        disable_tqdm=True,
    )
    Watching(
        network(),
        arguments,
        data_collator=lambda samples: {"batch": torch.utils.data.default_collate(samples)},
        train_dataset=Augmented(),
        folder="run",
        save_every=SAVE_EVERY,
        keep=1,
    ).train()


# Recipes


class Watched:
    """A recipe's training data, which tells of each index that is loaded."""

    def __init__(self, data, tell):
        self.data, self.tell = data, tell
        if hasattr(data, "set_epoch"):
            self.set_epoch = data.set_epoch

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.tell(int(index))
        return self.data[index]


def with_recipe(witness, name, words, killed_stage):
    fit, stages = surefoot.Trainer.fit, []

    def watched_fit(trainer, train, *arguments, **options):
        stages.append(trainer)

        def tell(index):
            witness.see([index], trainer.step if len(stages) == killed_stage else None)

        return fit(trainer, Watched(train, tell), *arguments, **options)

    # Adam's usual eps magnifies rounding wherever the true gradient is zero.
    common = f"steps={witness.steps} save_every={SAVE_EVERY} eval_every={SAVE_EVERY} keep=1 "
    common += "progress=false device=cpu lr=0.02 optimizer.eps=0.001"
    common += "".join(f" scheduler.{key}={value}" for key, value in witness.length.items())
    with mock.patch.object(surefoot.Trainer, "fit", watched_fit):
        assert main(["train", name, "--out", "run", *common.split(), *words.split()]) == 0


def recipe(name, words, *, predict, killed_stage=1, **options):
    train = partial(with_recipe, name=name, words=words, killed_stage=killed_stage)
    return Job(train, predict=tuple(predict.split()), **options)


def under(strategy, **options):
    return partial(with_trainer, strategy=strategy, **options)


_FSDP = ("torch.distributed.fsdp", "torch.distributed.tensor")
_ZERO_3 = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}

JOBS = {
    "run": Job(with_run),
    "single": Job(under("single")),
    "ddp": Job(under("ddp"), 2),
    "elastic-bits": Job(under("ddp", elastic_bits=True), 2),
    "fsdp": Job(under("fsdp"), 2, preload=_FSDP),
    "deepspeed": Job(under({"name": "deepspeed", "config": _ZERO_3}), 2, needs=("deepspeed",)),
    "swarm": Job(in_a_swarm, needs=("hivemind",)),
    "stream": Job(partial(with_trainer, data=Stream)),
    "stateful-stream": Job(partial(with_trainer, data=StatefulStream)),
    "phases": Job(with_phases),
    "branch": Job(
        partial(with_trainer, optimizer={"name": "AdamW", "lr": 0.02, "eps": 1e-6}),
        prepare=make_branch,
    ),
    "import": Job(with_trainer, prepare=make_import),
    "lightning": Job(with_lightning, needs=("lightning",), preload=("support.lightning_job",)),
    "transformers": Job(
        with_transformers,
        needs=("transformers", "accelerate"),
        preload=("support.transformers_job",),
    ),
    "lm": recipe(
        "lm",
        "--data inputs/text.txt batch_size=4 width=4 heads=1 layers=1 context=8 valid_tokens=32 "
        "sample_tokens=2",
        predict="--data inputs/prompts.txt temperature=0 tokens=4",
    ),
    "molecule": recipe(
        "molecule",
        "--data inputs/molecules.smi batch_size=4 width=4 heads=1 layers=1 max_tokens=12",
        predict="--data inputs/new.smi",
        needs=("rdkit",),
        preload=("rdkit.Chem",),
    ),
    "protein": recipe(
        "protein",
        "--data inputs/peptides.csv batch_size=4 model=scratch max_length=12 "
        "scratch.width=4 scratch.heads=1 scratch.layers=1",
        predict="--data inputs/new.fasta",
        needs=("transformers", "torchmetrics"),
        preload=("torchmetrics", "transformers.models.esm.modeling_esm"),
    ),
    # At a higher rate, the model first learns to transcribe everything as nothing.
    "speech": recipe(
        "speech",
        "--data inputs/speech batch_size=2 width=8 heads=1 layers=1 mel_bins=8 dropout=0 lr=0.001",
        predict="--data inputs/speech/valid.jsonl",
        needs=("transformers", "soundfile", "jiwer", "scipy"),
        preload=("soundfile", "jiwer", "scipy.signal"),
    ),
    # The kill comes in the student's stage: the weak model is done, and the ceiling is waiting.
    "weak-to-strong": recipe(
        "weak-to-strong",
        "--data inputs/reviews.csv batch_size=4 weak.model=inputs/gpt2 strong.model=inputs/gpt2",
        predict="--data inputs/prompts.csv",
        killed_stage=2,
        needs=("transformers",),
        preload=(
            "matplotlib.backends.backend_agg",
            "transformers.models.auto.modeling_auto",
            "transformers.models.auto.tokenization_auto",
            "transformers.models.gpt2.modeling_gpt2",
        ),
    ),
}
