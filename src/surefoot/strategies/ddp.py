"""Data parallel: a whole model on each process, and one sum of gradients a step."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from surefoot.data import Batch, MicroBatch
from surefoot.group import Group, join
from surefoot.run.options import positive
from surefoot.strategies.base import Job, Learner, Strategy
from surefoot.strategies.flat import BUCKET_BYTES
from surefoot.strategies.reducer import Reducer
from surefoot.strategies.replicas import SavedBuffers, replicate


class DDP(Strategy):
    """On one process it does exactly what `single` does."""

    name = "ddp"

    def __init__(self, bucket_mb: float = BUCKET_BYTES / 2**20) -> None:
        self._bucket_mb = positive("bucket_mb", bucket_mb)
        self._reducers: dict[str, Reducer] = {}
        self._reducer: Reducer | None = None

    def join(self) -> Group:
        self.group = join()
        return self.group

    def wrap(self, module: nn.Module, job: Job) -> Callable[..., Any]:
        if self.group.size > 1:
            replicate(job.model, self.group, job.device)
        self._job, self._buffers = job, SavedBuffers(job.model)
        # Its backward pass has collectives, which must all be made, and ours must not cut in.
        synchronised = any(isinstance(m, nn.SyncBatchNorm) for m in job.model.modules())
        self.always_backward = synchronised and self.group.size > 1
        return module

    def conditions(self) -> dict[str, Any]:
        return {"bucket_mb": self._bucket_mb} if self.group.size > 2 else {}

    def begin(self, learner: Learner, batch: Batch) -> None:
        if self.group.size == 1:
            return
        if learner.name not in self._reducers:
            modules = self._job.model.modules()
            tables = (m for m in modules if isinstance(m, nn.Embedding | nn.EmbeddingBag))
            sparse = {table.weight for table in tables if table.sparse}
            self._reducers[learner.name] = Reducer(
                learner.parameters, sparse, self.group, self._bucket_mb * 2**20
            )
        self._learner, self._reducer = learner, self._reducers[learner.name]
        self._reducer.reset()

    def micro_batch(self, part: MicroBatch, last: bool) -> contextlib.AbstractContextManager[Any]:
        if last and self._reducer is not None and not self.always_backward:
            self._reducer.overlap()
        return super().micro_batch(part, last)

    def backward(self, loss: Tensor, scale: float) -> None:
        unused = [p for p in self._learner.parameters if p.grad is None] if scale == 0 else []
        super().backward(loss, scale)
        for parameter in unused:  # a pass of weight 0 does not count as using them
            parameter.grad = None

    def carry(self, learner: Learner, note: Callable[[], Any]) -> list[Any] | None:
        if self._reducer is None:
            return None

        def mine() -> list[Any]:
            return [self._buffers.layout(), note()]

        everyone = self._reducer.finish(mine) or self.group.exchange(mine())
        self._buffers.level([layout for layout, _ in everyone], self.group, self._job.device)
        return [each for _, each in everyone]

    def close(self) -> None:
        for reducer in self._reducers.values():
            reducer.close()
        self._reducers, self._reducer = {}, None
