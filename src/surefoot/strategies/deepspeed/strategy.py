"""An engine lives for one `fit`; before and after it, the model is plain and whole."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from surefoot.checkpoint.state import State
from surefoot.data import Batch, Loading, MicroBatch
from surefoot.errors import Stopped, SurefootError
from surefoot.group import Group, join
from surefoot.run.session import Session
from surefoot.strategies.base import Job, Learner, Strategy, total_norm
from surefoot.strategies.deepspeed import limits
from surefoot.strategies.deepspeed.config import for_engine, read_config, with_precision
from surefoot.strategies.deepspeed.entries import Moments, Weights
from surefoot.strategies.deepspeed.hosting import import_deepspeed
from surefoot.strategies.deepspeed.lockstep import Calls, Uses
from surefoot.strategies.deepspeed.zero import Zero
from surefoot.strategies.replicas import SavedBuffers, replicate


class DeepSpeed(Strategy):
    """`config` is DeepSpeed's own, as a dict or a JSON file. `stage` may be given in either."""

    name = "deepspeed"
    always_backward = True
    steady_optimizers = False

    def __init__(
        self,
        stage: int | None = None,
        config: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    ) -> None:
        self._config = read_config(config, stage)
        self._zero: Zero | None = None
        self._calls: Calls | None = None
        self._undo = ExitStack()

    # Starting and leaving

    def join(self) -> Group:
        self.group = join()
        return self.group

    def wrap(self, module: nn.Module, job: Job) -> Callable[..., Any]:
        limits.check_job(job)
        self._config = with_precision(self._config, job.precision)
        if self.group.size > 1:
            replicate(job.model, self.group, job.device)
        self._root, self._job, self._buffers = module, job, SavedBuffers(job.model)
        return self._call

    def attach(self, learners: Sequence[Learner]) -> None:
        (self._learner,) = learners
        limits.check_learner(self._learner, self._job.model, self._config)
        self._deepspeed = import_deepspeed(self._job.device)

    def conditions(self) -> dict[str, Any]:
        return {"deepspeed": {"version": self._deepspeed.__version__, **self._config}}

    def entries(self, entries: dict[str, Any]) -> dict[str, Any]:
        model = entries["model"]
        if "optimizer" not in entries:  # an evaluation borrows other weights
            plain = self._zero is None or self._zero.shared
            return entries if plain else {"model": Weights(model, self._running)}
        others = State({k: v for k, v in entries.items() if k != "model"}).parameter_names()
        for name in filter(None, map(others.get, model.parameters())):
            raise SurefootError(
                f"{name} in state= is a parameter of the model, which DeepSpeed partitions. "
                "It is saved with the model, so take it out of state=."
            )
        return {
            **entries,
            "model": Weights(model, self._running),
            "optimizer": Moments(entries["optimizer"], model, self._running),
        }

    def _running(self) -> Zero:
        assert self._zero is not None
        return self._zero

    def loading(self, loading: Loading, seed: int, session: Session) -> tuple[Loading, int]:
        model, learner = self._job.model, self._learner
        self._session, self._handled, self._pending = session, sys.exception(), False
        config = for_engine(self._config, sum(p.numel() for p in learner.parameters))
        # Made first, so that its hooks run before DeepSpeed's.
        self._uses = Uses(model, learner.parameters, self.group, self._undo)
        zero = self._zero = Zero(self._root, learner.optimizer, self.group, self._job.device)
        zero.start(self._deepspeed, config)
        if zero.stage == 3 and self.group.size > 1:
            self._calls = Calls(model, self.group, self._undo)
        return loading, seed

    def resume(self, session: Session) -> int:
        self._running().refresh()
        return session.step

    def close(self) -> None:
        zero, self._zero, self._calls = self._zero, None, None
        with self._undo:
            if zero is not None:
                error = sys.exception()
                finished = self._session.finished and error is self._handled
                zero.stop(together=finished or isinstance(error, Stopped))

    # Passes

    def _call(self, function: Callable[..., Any], info: Any, data: Any) -> Any:
        if self._zero is None:
            return self._root(function, info, data)
        self._zero.refresh()
        kind, box = self._job.device.type, []
        cast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def inside(*arguments: Any) -> list[Tensor]:
            with torch.autocast(kind, *cast):
                box.append(function(*arguments))
            return _differentiable(box[0])

        # The engine turns off an autocast that surrounds it. It hooks the backward pass on to the
        # tensors that it is returned, and stage 3 replaces them, but it cannot look into a Loss.
        in_step = self._calls.forward() if self._calls else nullcontext()
        with torch.autocast(kind, enabled=False), in_step:
            tensors = self._zero.engine(inside, info, data)
        return _with_tensors(box.pop(), tensors)

    def begin(self, learner: Learner, batch: Batch) -> None:
        self._running().check_untouched()
        self._uses.reset()

    @contextmanager
    def micro_batch(self, part: MicroBatch, last: bool) -> Iterator[None]:  # type: ignore[override]
        self._running().engine.set_gradient_accumulation_boundary(last)
        self._awaits_backward = self._pending = True
        yield
        if self._awaits_backward:  # its loss was a constant
            self._uses.require(None)

    def backward(self, loss: Tensor, scale: float) -> None:
        self._awaits_backward = False
        self._uses.require(loss)
        with self._uses.backward():
            self._running().backward(loss if scale == 1 else loss * scale)

    # The update

    def carry(self, learner: Learner, note: Callable[[], Any]) -> list[Any] | None:
        zero = self._running()
        everyone = self.group.exchange([self._uses.summary(), self._buffers.layout(), note()])
        # Otherwise stage 1 adds gradients up after the last pass, in an order of its own.
        ordered = zero.stage > 1 or zero.engine.zero_overlap_comm()
        self._uses.compare([summary for summary, _, _ in everyone], ordered=ordered)
        if self.group.size > 1:
            self._buffers.level([layout for _, layout, _ in everyone], self.group, self._job.device)
        return [each for _, _, each in everyone]

    def gradient_norm(self, learner: Learner, norm_type: float) -> Tensor:
        parts = [
            torch.linalg.vector_norm(gradient, norm_type, dtype=torch.float32)
            for gradient in self._running().gradients()
        ]
        norms = torch.tensor(self.group.exchange(float(total_norm(parts, norm_type))))
        return torch.linalg.vector_norm(norms, norm_type) * self.group.size  # it takes the mean

    def update(self, learner: Learner, factor: float, session: Session, totals: Any) -> int:
        self._pending = False
        self._running().step(factor * self.group.size)
        learner.advance()
        return session.step + 1

    def skip(self, learner: Learner, session: Session) -> int:
        self.abandon(learner)
        return super().skip(learner, session)

    def abandon(self, learner: Learner) -> None:
        if self._pending:
            self._pending = False
            self._running().drop_gradients()


def _differentiable(returned: Any) -> list[Tensor]:
    """The tensors of a loss function's result from which a backward pass may start."""
    if not torch.is_grad_enabled():
        return []
    items = returned if isinstance(returned, tuple | list) else [returned]
    if is_dataclass(returned):
        items = [getattr(returned, "value", None)]
    return [item for item in items if isinstance(item, Tensor)]


def _with_tensors(returned: Any, tensors: Sequence[Tensor]) -> Any:
    if not tensors:
        return returned
    if isinstance(returned, tuple | list):
        rest = iter(tensors)
        return tuple(next(rest) if isinstance(item, Tensor) else item for item in returned)
    return tensors[0] if isinstance(returned, Tensor) else replace(returned, value=tensors[0])
