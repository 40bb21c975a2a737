"""The model on its device and under its strategy: what fitting and inference both need."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from surefoot.arguments import choice, count, positive
from surefoot.convert.weights import Match, matching
from surefoot.data.seeds import make_libraries_repeat
from surefoot.errors import SurefootError
from surefoot.group.join import refuse_shared_gpus
from surefoot.run.guard import Spike, parse_spike
from surefoot.state import modules
from surefoot.state.tensors import Stored, is_finite, raw, shard_of
from surefoot.storage.content import checksum
from surefoot.strategies.base import Strategy
from surefoot.strategies.values import Job, Trainable
from surefoot.trainer.metrics import Metrics, check_metrics
from surefoot.trainer.modes import ModeSetter, pick_device
from surefoot.trainer.passes import AUTOCAST, LossModule, Pass, Passes
from surefoot.trainer.phases import BuiltPhase
from surefoot.trainer.totals import Totals, combine, read

log = logging.getLogger("surefoot")

_SAMPLED = 1024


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
    ema: float | None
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
        if given["ema"] is not None and positive("ema", given["ema"]) >= 1:
            raise SurefootError(f"ema is a decay below 1, such as 0.999, not {given['ema']!r}.")
        given.update(
            eval_every=None if every == "epoch" else count('eval_every, if not "epoch",', every),
            metrics=check_metrics(given["metrics"]),
            clip_norm=None if clip_norm is None else positive("clip_norm", clip_norm),
            clip_norm_type=positive("clip_norm_type", _infinity(given["clip_norm_type"])),
            precision=choice("precision", given["precision"], AUTOCAST),
            compile=compile_options if compiled else None,
            spike=parse_spike(given["spike"]),
        )
        if given["deterministic"]:
            make_libraries_repeat()  # before the Trainer makes its process group
        return cls(**given)


def _infinity(value: object) -> object:
    return float("inf") if value == "inf" else value


class Prepared:
    def __init__(
        self,
        model: nn.Module,
        strategy: Strategy,
        phases: Sequence[BuiltPhase],
        settings: Settings,
        seed: int,
        init_from: Any,
    ) -> None:
        self.model, self.strategy, self.phases, self.settings = model, strategy, phases, settings
        self.topology = strategy.topology
        self.device = pick_device(settings.device, model)
        if settings.device in ("auto", "cuda"):
            refuse_shared_gpus(self.topology.world, self.device)
        job = Job(
            model=model,
            device=self.device,
            moves_model=settings.device is not None,
            precision=settings.precision,
            batch_size=settings.batch_size,
            micro_batch_size=settings.micro_batch_size,
            phases=len(phases),
            batch_loss=any(phase.objective.whole_batch for phase in phases),
            elastic_bits=settings.elastic_bits,
            spike=settings.spike is not None,
            deterministic=settings.deterministic,
            clip_norm=settings.clip_norm,
            clip_norm_type=settings.clip_norm_type,
            seed=seed,
        )
        module = LossModule(model, settings.compile)
        if init_from is None:
            wrapped, self.first_weights = strategy.materialise(module, job), ""
        else:
            wrapped, self.first_weights = materialise_from(init_from, strategy, module, job)
        self.passes = Passes(
            model,
            wrapped,
            strategy,
            self.device,
            precision=settings.precision,
            checkpointing=settings.activation_checkpointing,
        )
        self.modes = ModeSetter(model, dropout=settings.dropout)
        self._has_optimizers = False

    def trainables(self) -> list[Trainable]:
        """The optimizers are built at the first call, on the materialised model."""
        if not self._has_optimizers:
            for phase in self.phases:
                phase.build(self.model)
            self._has_optimizers = True
        return [phase.trainable for phase in self.phases]

    def new_metrics(self) -> Metrics:
        metrics, in_order = self.settings.metrics, self.settings.elastic_bits
        return Metrics(metrics, self.device, self.topology.batch, in_order=in_order)

    def totals(self, phase: BuiltPhase, result: Pass, samples: int) -> Totals:
        """Finish a step's sums over the processes, which all get the same numbers."""
        norm = self.strategy.norm(phase.trainable, self.settings.clip_norm_type)
        # The one wait for the device in a step: the guard needs these numbers.
        terms, value = read(result.terms, norm)
        everyone = self.topology.batch.exchange(terms)
        totals = combine([term for process in everyone for term in process], samples)
        return replace(totals, norm=value, norm_dtype=torch.as_tensor(norm).dtype)

    def first_bad_gradient(self) -> str:
        names = self.topology.world.gather(next(self._bad_gradients(), None))
        name = next(filter(None, names), None)
        return f"the gradient of {name}" if name else "the gradients' norm"

    def _bad_gradients(self) -> Iterator[str]:
        for name, parameter in self.model.named_parameters():
            grad = parameter.grad
            if grad is not None and not all(is_finite(part) for _, part in shard_of(grad).parts):
                yield name


def materialise_from(
    source: Any, strategy: Strategy, module: nn.Module, job: Job
) -> tuple[Callable[..., Any], str]:
    """`strategy.materialise` with the weights of `source`. Also gives their checksum."""
    with matching(job.model, source, group=strategy.topology.world) as found:
        samples = {key: _sample(value) for key, value in found.values.items()}
        _refuse_untied(job.model, samples)
        _refuse_mostly_unmatched(found.match)
        wrapped = strategy.materialise(module, replace(job, loaded=found.match.loaded))
        found.load()  # after sharding, so that each process reads only its own part
    match = found.match
    if strategy.topology.writes and (match.missing or match.mismatched or match.unused):
        log.warning("init_from does not fit the model exactly: %s", match)
    return wrapped, checksum(repr(sorted(samples.items())).encode())


def _refuse_mostly_unmatched(match: Match) -> None:
    """A new head, or adapters, leave a few over. Most are left by other names or another size."""
    if min(len(match.missing), len(match.unused)) + len(match.mismatched) > len(match.loaded):
        raise SurefootError(
            f"Most of init_from does not fit the model, which would train from scratch: {match}\n"
            "Build the model that those weights belong to. If these few are what you mean, call "
            "surefoot.load_matching(model, source) and leave init_from out."
        )


def _sample(value: Stored) -> str:
    """Of its first elements: enough to tell weights apart, wherever their files have moved."""
    first = replace(value, shape=(min(_SAMPLED, math.prod(value.shape)),))
    return checksum(raw(first.read()))


def _refuse_untied(model: nn.Module, samples: dict[str, str]) -> None:
    first_key: dict[int, str] = {}
    live = modules.capture(model)
    for key in samples:
        other = first_key.setdefault(id(live[key]), key)
        if samples[other] != samples[key]:
            raise SurefootError(
                f"{other} and {key} are one tensor in the model, and differ in init_from. Build "
                "the model without that tie (in transformers, tie_word_embeddings=False)."
            )
