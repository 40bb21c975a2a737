"""Models and optimizers that ZeRO would train wrongly, refused before the first step."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from surefoot.errors import SurefootError
from surefoot.state import modules
from surefoot.strategies.deepspeed.config import Config
from surefoot.strategies.values import Job, Trainable

_OTHERS = 'use strategy="ddp" or "fsdp"'
_HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# ZeRO hands the optimizer flat slices of many parameters. These treat each element alone.
_ELEMENTWISE = {
    "torch": {
        *("Adadelta", "Adagrad", "Adam", "Adamax", "AdamW", "ASGD", "NAdam", "RAdam"),
        *("RMSprop", "Rprop", "SGD"),
    },
    "deepspeed": {"DeepSpeedCPUAdam", "DeepSpeedCPULion", "FusedAdam", "FusedLion"},
}


def check_job(job: Job, config: Config) -> None:
    if job.phases > 1:
        raise SurefootError(
            "DeepSpeed fixes its optimizer and parameters when it starts, so it cannot train in "
            f"phases. For those, {_OTHERS}."
        )
    if job.device.type not in ("cpu", "cuda"):
        raise SurefootError(f'DeepSpeed cannot train on {job.device.type}. Pass device="cpu".')
    shared = dist.is_initialized() and dist.get_world_size() > 1
    stage = config["zero_optimization"]["stage"]
    if stage == 3 and job.device.type == "cuda" and shared and dist.get_backend() == "gloo":
        # It copies a reduce-scatter's buffers to the host, and the input back over the result.
        raise SurefootError(
            "On GPUs over gloo, DeepSpeed's stage 3 drops the other processes' gradients. Give "
            'init_process_group the backend "cpu:gloo,cuda:nccl", or use stage 1 or 2.'
        )
    for name, parameter in job.model.named_parameters():
        if hasattr(parameter, "ds_id"):
            raise SurefootError(
                f"{name} is partitioned already, by deepspeed.zero.Init or another engine. "
                "Give the Trainer a whole model."
            )
    for name, module in job.model.named_modules():
        if type(module).__module__.startswith(("deepspeed.moe", "deepspeed.runtime")):
            raise SurefootError(
                f"{name or 'The model'} is DeepSpeed's {type(module).__name__}, which differs "
                "between processes. Give the Trainer a plain model, the same on each."
            )


def check_trainable(trainable: Trainable, model: nn.Module, config: Config) -> None:
    _check_optimizer(trainable.optimizer, config)
    held = {p for group in trainable.optimizer.param_groups for p in group["params"]}
    trained = set(trainable.parameters)
    saved = {id(value) for value in modules.capture(model).values()}
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    sparse = {table.weight for table in tables if table.sparse}
    dtypes = {torch.float32, *(half for name, half in _HALVES.items() if config[name]["enabled"])}
    for name, parameter in model.named_parameters():
        if id(parameter) not in saved:
            raise SurefootError(
                f"The model's state_dict() leaves out or changes {name}, so its partitions cannot "
                f"be saved. Let it return the parameters as they are, or {_OTHERS}."
            )
        if parameter.requires_grad and (parameter in held) != (parameter in trained):
            raise SurefootError(
                f"Under DeepSpeed the optimizer must hold exactly the parameters that it is given, "
                f"and {name} breaks that. If it is not to train, call its requires_grad_(False)."
            )
        if parameter in trained and parameter in sparse:
            raise SurefootError(
                f"{name} has sparse gradients, which ZeRO cannot partition. "
                'Build it with sparse=False, or use strategy="ddp".'
            )
        if parameter in trained and parameter.dtype not in dtypes:
            raise SurefootError(
                f"{name} is {parameter.dtype}, and ZeRO updates float32 weights. Convert the model "
                "with float(). For 16-bit weights, enable bf16 or fp16 in the DeepSpeed config."
            )
    for index, group in enumerate(trainable.optimizer.param_groups):
        if not any(p in trained and p.numel() for p in group["params"]):
            raise SurefootError(
                f"The optimizer's parameter group {index} has nothing to train, which ZeRO cannot "
                "partition. Leave that group out."
            )


def _check_optimizer(optimizer: Any, config: Config) -> None:
    package, name = type(optimizer).__module__.partition(".")[0], type(optimizer).__name__
    if name in _ELEMENTWISE.get(package, ()):
        return
    reason = "ZeRO gives the optimizer flat slices of many parameters"
    if package in _ELEMENTWISE:
        raise SurefootError(
            f'{reason}, and {name} needs them whole. Use strategy="ddp", or AdamW or SGD.'
        )
    if not config.get("zero_allow_untested_optimizer"):
        raise SurefootError(
            f"{reason}, which is right only if {name} updates each element on its own. If it "
            'does, set "zero_allow_untested_optimizer": true in the DeepSpeed config.'
        )
