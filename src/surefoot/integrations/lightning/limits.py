"""Which Lightning is in use, and what cannot be made exact under it."""

from collections.abc import Callable
from importlib import import_module
from inspect import signature
from typing import Any

from surefoot.errors import SurefootError


def package_of(trainer_class: Any) -> Any:
    """`lightning.pytorch` or `pytorch_lightning`."""
    modules = (kind.__module__ for kind in getattr(trainer_class, "__mro__", ()))
    old_name = any(module.startswith("pytorch_lightning.") for module in modules)
    return import_module("pytorch_lightning" if old_name else "lightning.pytorch")


def refuse(trainer: Any, package: Any) -> None:
    strategy, kinds = trainer.strategy, package.strategies
    plain = isinstance(strategy, kinds.SingleDeviceStrategy | kinds.DDPStrategy)
    if not plain or strategy.handles_gradient_accumulation or strategy.root_device.type == "xla":
        raise SurefootError(
            f"surefoot cannot resume Lightning's {type(strategy).__name__} exactly. Use one device "
            'or strategy="ddp", or import Trainer from Lightning. '
            "surefoot.Trainer has fsdp and deepspeed."
        )
    if "dataloader_iter" in signature(trainer.lightning_module.training_step).parameters:
        raise SurefootError(
            "training_step takes dataloader_iter, so surefoot cannot tell where a step begins. "
            "Have it take one batch, or import Trainer from Lightning."
        )
    finders = package.callbacks.LearningRateFinder | package.callbacks.BatchSizeFinder
    for callback in trainer.callbacks:
        if isinstance(callback, finders):
            raise SurefootError(
                f"{type(callback).__name__} trains inside the run, which no resume can repeat. "
                "Search with Lightning's Tuner before fit(), and remove the callback."
            )
        prunes = isinstance(callback, package.callbacks.ModelPruning)
        if prunes and getattr(callback, "_use_lottery_ticket_hypothesis", True):
            raise SurefootError(
                "ModelPruning rewinds the weights to copies that no checkpoint holds, so a resume "
                "would end elsewhere. Give it use_lottery_ticket_hypothesis=False, or import "
                "Trainer from Lightning."
            )


def announce(trainer: Any, warn: Callable[..., None]) -> None:
    if trainer._val_check_time_interval is not None:
        warn(
            "val_check_interval is a time, so validation falls on other steps after a resume. "
            "If it steers a scheduler or early stopping, give a number of batches instead."
        )
    if getattr(trainer._accelerator_connector.cluster_environment, "auto_requeue", False):
        warn(
            "On SIGTERM or SIGUSR1 this job saves and exits. Lightning's automatic requeueing is "
            "off: requeue it from the batch script."
        )
