"""The model on its device and under its strategy: what fitting and inference both need."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from surefoot.errors import SurefootError
from surefoot.run.options import choice, count, positive
from surefoot.strategies import Job, Strategy
from surefoot.trainer.guard import Spike, parse_spike
from surefoot.trainer.metrics import Metrics, check_metrics
from surefoot.trainer.modes import pick_device
from surefoot.trainer.passes import AUTOCAST, LossModule, Passes
from surefoot.trainer.phases import Stage


@dataclass(frozen=True)
class Settings:
    """The Trainer's own keywords, checked."""

    batch_size: int | None
    micro_batch_size: int | None
    eval_batch_size: int | None
    eval_every: int | None
    """None: at the end of each epoch."""
    metrics: dict[str, Any]
    patience: int | None
    clip_norm: float | None
    clip_norm_type: float
    precision: str
    activation_checkpointing: bool
    compile: dict[str, Any] | None
    dropout: bool
    spike: Spike | None
    elastic_bits: bool
    deterministic: bool
    device: Any

    @classmethod
    def of(cls, **given: Any) -> "Settings":
        for name in ("batch_size", "micro_batch_size", "eval_batch_size", "patience"):
            given[name] = count(name, given[name])
        every, clip_norm, compiled = given["eval_every"], given["clip_norm"], given["compile"]
        # Static shapes: otherwise which kernel runs depends on the shapes seen since the start.
        compile_options = {"dynamic": False, **(compiled if isinstance(compiled, Mapping) else {})}
        if given["elastic_bits"] and given["micro_batch_size"] is None:
            raise SurefootError(
                "elastic_bits=True needs a micro_batch_size, so that batches are split the same "
                "way on any number of processes."
            )
        given.update(
            eval_every=None if every == "epoch" else count('eval_every, if not "epoch",', every),
            metrics=check_metrics(given["metrics"]),
            clip_norm=None if clip_norm is None else positive("clip_norm", clip_norm),
            clip_norm_type=positive("clip_norm_type", _infinity(given["clip_norm_type"])),
            precision=choice("precision", given["precision"], AUTOCAST),
            compile=compile_options if compiled else None,
            spike=parse_spike(given["spike"]),
        )
        return cls(**given)


def _infinity(value: object) -> object:
    return float("inf") if value == "inf" else value


def _are_small(parameters: Sequence[nn.Parameter]) -> bool:
    """Whether copying their gradients into one tensor takes less time than a norm of each."""
    plain = (type(p) is nn.Parameter and p.is_cpu and p.dtype is torch.float32 for p in parameters)
    return all(plain) and sum(p.numel() for p in parameters) <= 2**15


class Engine:
    def __init__(
        self, model: nn.Module, strategy: Strategy, stages: Sequence[Stage], settings: Settings
    ) -> None:
        self.model, self.strategy, self.stages, self.settings = model, strategy, stages, settings
        self.group = strategy.group
        self.device = pick_device(settings.device, model)
        if settings.device is not None and not strategy.places_model:
            model.to(self.device)
        job = Job(
            model=model,
            device=self.device,
            precision=settings.precision,
            batch_size=settings.batch_size,
            micro_batch_size=settings.micro_batch_size,
            phases=len(stages),
            batch_loss=any(stage.objective.whole_batch for stage in stages),
            elastic_bits=settings.elastic_bits,
            spike=settings.spike is not None,
            deterministic=settings.deterministic,
            clip_norm=settings.clip_norm,
            clip_norm_type=settings.clip_norm_type,
        )
        self.passes = Passes(
            model,
            strategy.wrap(LossModule(model, settings.compile), job),
            strategy,
            self.device,
            precision=settings.precision,
            checkpointing=settings.activation_checkpointing,
        )
        self._has_optimizers = False

    def build_optimizers(self) -> None:
        if not self._has_optimizers:
            for stage in self.stages:
                stage.build(self.model, fuse=self.strategy.fused_optimizers)
                unclipped = self.settings.clip_norm is None and self.settings.clip_norm_type == 2
                stage.learner.joins_gradients = unclipped and _are_small(stage.learner.parameters)
            self.strategy.attach([stage.learner for stage in self.stages])
            self._has_optimizers = True

    def new_metrics(self) -> Metrics:
        return Metrics(self.settings.metrics, self.device, self.group)
