"""One training step, from a batch to an update or a skip."""

import math
from collections.abc import Iterator
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from surefoot.checkpoint.tensors import is_finite, shard_of
from surefoot.data import Batch
from surefoot.run.session import Session
from surefoot.strategies import Learner
from surefoot.trainer.buffers import BufferBackup
from surefoot.trainer.engine import Engine
from surefoot.trainer.guard import Guard
from surefoot.trainer.loss import Info
from surefoot.trainer.metrics import Metrics
from surefoot.trainer.phases import Stage
from surefoot.trainer.totals import Totals, combine, read


class Outcome:
    __slots__ = ("attention", "reached", "skip_reason", "values")

    def __init__(
        self,
        reached: int,
        values: dict[str, Any],
        attention: bool | None = None,
        skip_reason: str | None = None,
    ) -> None:
        self.reached = reached
        self.values = values
        self.attention = attention  # whether any process wants some, if they have just talked
        self.skip_reason = skip_reason


class Stepper:
    def __init__(self, engine: Engine, session: Session, guard: Guard, metrics: Metrics) -> None:
        self._engine, self._session, self._guard, self._metrics = engine, session, guard, metrics
        self._buffers = BufferBackup(engine.model)
        self._on_host = engine.device.type == "cpu"

    def step(self, stage: Stage, batch: Batch, info: Info, draw: int) -> Outcome:
        engine, session, guard = self._engine, self._session, self._guard
        strategy, learner = engine.strategy, stage.learner
        values: dict[str, Any] = {"lr": stage.rate, "epoch": batch.epoch}
        if reason := guard.condemned.get(info.step + 1):
            return Outcome(strategy.skip(learner, session), values, None, reason)

        scale = guard.loss_scale
        self._buffers.take()
        strategy.begin(learner, batch)
        result = engine.passes.train(stage.objective, batch, info, scale=scale, draw=draw)
        began = perf_counter()
        notes = self._carry(learner, result.terms)
        scaled_norm = strategy.gradient_norm(learner, engine.settings.clip_norm_type)
        totals, norm, attention = self._agree(result.terms, scaled_norm, batch, notes)
        if totals.loss is None:  # every sample has weight 0
            self._buffers.put_back()
            return Outcome(strategy.skip(learner, session), values, attention)

        factor = (1.0 if result.unit is None else result.unit / totals.weight) / scale
        if engine.settings.precision == "fp16":
            values["loss_scale"] = scale
        if not math.isfinite(totals.loss + norm):
            if guard.overflowed(totals.loss):
                return Outcome(strategy.skip(learner, session), totals.means | values, attention)
            reason = f"{self._first_bad(totals.loss)} is not finite"
            self._buffers.put_back()
            return Outcome(strategy.skip(learner, session), values, attention, reason)

        guard.admit(info.step + 1, stage.name, totals.loss)
        values["grad_norm"] = norm * factor
        if not strategy.clips:
            factor *= self._clipping(scaled_norm, norm, factor)
        if waited := session.history.saver.settle():
            session.journal.seconds["save"] += waited
            began += waited
        reached = strategy.update(learner, factor, session, totals)
        self._metrics.update(result.outputs)
        session.journal.seconds["optimizer"] += perf_counter() - began
        return Outcome(reached, totals.means | values, attention)

    def _carry(self, learner: Learner, terms: Any) -> list[Any] | None:
        if self._on_host:
            return self._engine.strategy.carry(learner, lambda: self._note(read(terms)[0]))
        # Reading the loss here would wait for the device, and reading the norm would wait again.
        self._engine.strategy.carry(learner, lambda: None)
        return None

    def _note(self, terms: Any) -> list[Any]:
        return [terms, self._session.wants_attention()]

    def _agree(
        self, terms: Any, norm: Tensor | float, batch: Batch, notes: list[Any] | None
    ) -> tuple[Totals, float, bool | None]:
        # The one wait for the device in a step: the guard needs these.
        terms, value = read(terms, norm)
        group = self._engine.group
        if group.size == 1:
            return combine(terms, batch.samples), value, None
        everyone = notes or group.exchange(self._note(terms))
        totals = combine([term for each, _ in everyone for term in each], batch.samples)
        return totals, value, any(attention for _, attention in everyone)

    def _clipping(self, scaled_norm: Tensor | float, norm: float, factor: float) -> float:
        most = self._engine.settings.clip_norm
        if most is None or norm * factor < most / 2:
            return 1.0
        # In the norm's own precision, as clip_grad_norm_ does it, so that the bits are the same.
        true_norm = torch.as_tensor(scaled_norm).new_tensor(norm * factor, device="cpu")
        return min(1.0, float(most / (true_norm + 1e-6)))

    def _first_bad(self, loss: float) -> str:
        if not math.isfinite(loss):
            return "the loss"
        names = self._engine.group.gather(next(self._bad_gradients(), None))
        name = next(filter(None, names), None)
        return f"the gradient of {name}" if name else "the gradients' norm"

    def _bad_gradients(self) -> Iterator[str]:
        for name, parameter in self._engine.model.named_parameters():
            grad = parameter.grad
            if grad is not None and not all(is_finite(part) for _, part in shard_of(grad).parts):
                yield name
