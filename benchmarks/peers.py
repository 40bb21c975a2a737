"""The other trainers, with logging, progress bars, summaries and NaN checks turned off.

Each is imported only when it is used. Those that take `save_every` then save and resume.
"""

import logging
import shutil
import sys
import warnings
from importlib.metadata import Distribution, PackageNotFoundError
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from benchmarks.loops import ENDLESS
from benchmarks.workloads import Workload

KEEP = 3  # surefoot's default
# The peers import these if they are installed, which would slow each start for nothing.
UNUSED = ("datasets", "deepspeed", "matplotlib", "mlflow", "peft", "scipy", "sklearn", "wandb")


def lightning(
    workload: Workload, folder: Path, save_every: int | None = None, **given: Any
) -> None:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    model, optimizer = workload.build()

    class Module(LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: Any) -> Tensor:
            return workload.loss(model, batch)

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return optimizer

    options: dict[str, Any] = {"barebones": True}
    if save_every is not None:
        saving = ModelCheckpoint(
            folder,
            "checkpoint-{step}",
            monitor="step",
            mode="max",
            save_top_k=KEEP,
            auto_insert_metric_name=False,
            every_n_train_steps=save_every,
        )
        off = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        options = {"callbacks": [saving], **off}
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=-1,
        gradient_clip_val=workload.clip_norm,
        default_root_dir=folder,
        **given,
        **options,
    )
    trainer.fit(Module(), workload.loader(), ckpt_path=newest_checkpoint(folder)[1])


def hugging_face(workload: Workload, folder: Path, save_every: int | None = None) -> None:
    from transformers import Trainer, TrainingArguments

    model, optimizer = workload.build()
    collate = workload.collate_fn or default_collate

    class Module(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, batch: Any) -> tuple[Tensor]:
            return (workload.loss(model, batch),)

    arguments = TrainingArguments(
        str(folder),
        use_cpu=True,
        max_steps=ENDLESS,
        per_device_train_batch_size=workload.batch_size,
        max_grad_norm=workload.clip_norm or 0.0,
        lr_scheduler_type="constant",
        save_strategy="no" if save_every is None else "steps",
        save_steps=save_every or ENDLESS,
        save_total_limit=KEEP,
        logging_strategy="no",
        logging_nan_inf_filter=False,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        remove_unused_columns=False,
    )
    trainer = Trainer(
        Module(),
        arguments,
        data_collator=lambda samples: {"batch": collate(samples)},
        train_dataset=workload.data,
        optimizers=(optimizer, None),
    )
    trainer.train(resume_from_checkpoint=newest_checkpoint(folder)[1])


def accelerate(workload: Workload, folder: Path) -> None:
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, optimizer, loader = accelerator.prepare(*workload.build(), workload.loader())
    while True:
        for batch in loader:
            accelerator.backward(workload.loss(model, batch))
            if workload.clip_norm is not None:
                accelerator.clip_grad_norm_(model.parameters(), workload.clip_norm)
            optimizer.step()
            optimizer.zero_grad()


def ignite(workload: Workload, folder: Path) -> None:
    from ignite.engine import Engine

    model, optimizer = workload.build()
    engine = Engine(lambda engine, batch: workload.step(model, optimizer, batch))
    engine.run(workload.loader(), max_epochs=ENDLESS)


def newest_checkpoint(folder: Path) -> tuple[int, str | None]:
    """The step and path of a peer's newest whole checkpoint.

    One that a kill has torn would crash the peer, so it is deleted, as its user would do.
    """
    found = {int(path.stem.split("-")[1]): path for path in folder.glob("checkpoint-*")}
    for step, path in sorted(found.items(), reverse=True):
        state = path / "trainer_state.json"  # Hugging Face writes it last; Lightning renames
        if path.is_file() or (state.exists() and state.read_text().rstrip().endswith("}")):
            return step, str(path)
        shutil.rmtree(path)
    return 0, None


# A name, the module that it needs, and its loop.
ALL = (
    ("Ignite", "ignite", ignite),
    ("Accelerate", "accelerate", accelerate),
    ("Lightning", "lightning", lightning),
    ("Hugging Face Trainer", "transformers", hugging_face),
)


def hide(packages: tuple[str, ...]) -> None:
    """Make these look as if they were not installed, both to import and by their metadata."""
    sys.modules.update(dict.fromkeys(packages))
    find = Distribution.from_name

    def from_name(name: str) -> Distribution:
        if name in packages:
            raise PackageNotFoundError(name)
        return find(name)

    Distribution.from_name = from_name


def preload(module: str) -> None:
    """Import a peer before forking, so that each heat need not."""
    hide(UNUSED)
    __import__({"transformers": "transformers.trainer"}.get(module, module))
