"""The Trainer's loop under `surefoot replay`: it explains one step, and makes no update from it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from surefoot.data import Batch, MicroBatch
from surefoot.data.nested import map_leaves
from surefoot.strategies.values import Update
from surefoot.trainer.guard import Skip
from surefoot.trainer.loop import Loop
from surefoot.trainer.loss import Info, as_loss
from surefoot.trainer.phases import Objective


class ReplayLoop(Loop):
    def take_step(self, batch: Batch, draw: int) -> tuple[dict[str, Any], Update, Skip | None]:
        engine, replay, guard = self._engine, self.session.replay, self._state.guard
        assert replay is not None
        if (probe := replay.probe) is None:
            guard.plan(replay.skips)
            return super().take_step(batch, draw)

        phase, info = self._enter_phase(batch)
        self._buffers.take()
        seed, scale = self._started.seed, guard.loss_scale
        result = engine.passes.train(
            phase, batch, info, seed=seed, scale=scale, draw=draw, entering=probe.enter
        )
        totals = engine.totals(phase, result, batch.samples)
        factor = result.factor(totals.weight) / scale if totals.weight else 0.0
        probe.measure_gradients(factor)
        probe.close()
        self._buffers.put_back()

        found: dict[str, Any] = {"values": totals.means | {"grad_norm": totals.norm * factor}}
        if phase.objective.whole_batch is None:
            losses = (float(value) for name, value, _ in result.terms if name == "loss")
            real = [part for part in batch.micro_batches if part.samples]
            found["losses"] = {part.index: loss for part, loss in zip(real, losses, strict=True)}
            if engine.topology.world.size == 1:  # sharded processes must make equally many passes
                # A loss function need not accept a batch that was cut by rows.
                with contextlib.suppress(Exception), torch.no_grad(), engine.modes.evaluating():
                    found["alone"] = [*self._alone(phase.objective, info, real)]
        replay.finish(found)

    def _alone(self, objective: Objective, info: Info, parts: list[MicroBatch]) -> Iterator[float]:
        """Each sample's loss, in evaluation mode, where BatchNorm does not spread a fault."""
        for part in parts:
            for row in range(part.samples):
                returned = self._engine.passes.call(objective.forward, info, _row(part, row))
                yield float(as_loss(returned).value)


def _row(part: MicroBatch, row: int) -> Any:
    def cut(leaf: Any) -> Any:
        has_rows = isinstance(leaf, Tensor) and leaf.shape[:1] == (part.samples,)
        return leaf[row : row + 1] if has_rows else leaf

    return map_leaves(cut, part.data)
