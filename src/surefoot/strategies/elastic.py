"""`elastic_bits=True`: data parallel, with the same bits on any number of processes.

Each micro-batch's gradient is a leaf of one tree. A process adds up the whole subtrees that lie
within its own micro-batches, and sends every other process one slice of each. Each finishes the
tree for its slice, and the slices are gathered.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from surefoot.data import Batch, MicroBatch
from surefoot.engines import Engine
from surefoot.errors import SurefootError
from surefoot.group import Topology, join
from surefoot.strategies.base import Strategy
from surefoot.strategies.reducer import Bucket, partition
from surefoot.strategies.replicas import SavedBuffers, replicate
from surefoot.strategies.values import Ending, Fit, Job, Started, Trainable

T = TypeVar("T")

Span = tuple[int, int]
"""A subtree: its first leaf, and its width, a power of two that divides the first leaf's index."""
# A sum of gradients: a buffer for each type of parameter, whose tail says which were used.
Sum = list[Bucket]


class TreeSum(Generic[T]):
    """Takes subtrees from left to right, and adds each pair of siblings as soon as it has both.

    It holds at most two values for each level of the tree.
    """

    def __init__(self, add: Callable[[T, T], T]) -> None:
        self.nodes: list[tuple[Span, T]] = []
        self._add = add

    def push(self, span: Span, value: T) -> None:
        start, width = span
        while start % (2 * width) and self.nodes and self.nodes[-1][0] == (start - width, width):
            value = self._add(self.nodes.pop()[1], value)
            start, width = start - width, 2 * width
        self.nodes.append(((start, width), value))

    def total(self) -> T:
        """The root, once every leaf from 0 on has been pushed."""
        value = self.nodes.pop()[1]
        while self.nodes:
            value = self._add(self.nodes.pop()[1], value)
        return value


class Elastic(Strategy):
    def __init__(self, name: str) -> None:
        self.name = name
        self._threads = torch.get_num_threads()
        self._trainable: Trainable | None = None
        self._spare: list[Sum] = []
        self._unchanged: dict[str, Tensor] = {}

    def join(self) -> Engine:
        engine = super().join() if self.name == "single" else Engine(Topology.replicated(join()))
        # Threads split sums, and torchrun changes their number. This covers building the model.
        torch.set_num_threads(1)
        return engine

    def materialise(self, module: nn.Module, job: Job) -> Callable[..., Any]:
        super().materialise(module, job)
        for name, each in job.model.named_modules():
            if isinstance(each, nn.Embedding | nn.EmbeddingBag) and (each.sparse or each.max_norm):
                raise SurefootError(
                    f"elastic_bits=True cannot train {name}, which has sparse gradients or a "
                    "max_norm. Build it without, or leave elastic_bits out."
                )
        if self.group.size > 1:
            replicate(job.model, self.group, job.device)
        self._buffers = SavedBuffers(job.model)
        return module

    def start(self, fit: Fit) -> Started:
        torch.set_num_threads(1)
        return super().start(fit)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:  # type: ignore[override]
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def micro_batches(self, trainable: Trainable, batch: Batch) -> Iterator[MicroBatch]:
        if batch.indices is None:
            raise SurefootError(
                "elastic_bits=True needs a data set with a length. A stream or a sampler that "
                "shards itself gives each process samples of its own. Pass the data set, "
                "or leave elastic_bits out."
            )
        if trainable is not self._trainable:
            self._trainable, self._spare = trainable, []
        self._tree: TreeSum[Sum] = TreeSum(self._add)
        self._unchanged = {name: b.clone() for name, b in self._buffers.named().items()}
        for part in batch.micro_batches:
            yield part
            if part.samples:
                leaf = self._room()
                for flat in leaf:
                    flat.tail.copy_(torch.tensor(flat.take()))
                self._tree.push((part.index, 1), leaf)

    def _room(self) -> Sum:
        assert self._trainable is not None
        if self._spare:
            return self._spare.pop()
        kinds = partition(self._trainable.parameters, math.inf)
        return [Bucket(members, tail=len(members), multiple=self.group.size) for members in kinds]

    def _add(self, left: Sum, right: Sum) -> Sum:
        for mine, other in zip(left, right, strict=True):
            mine.data += other.data
        self._spare.append(right)
        return left

    def norm(self, trainable: Trainable, norm_type: float) -> Tensor | float:
        spans = [span for span, _ in self._tree.nodes]
        everyone = self.group.exchange([spans, self._changed_buffer()])
        if name := next((name for _, name in everyone if name), None):
            raise SurefootError(
                f"The forward pass changed the buffer {name}, so the model's state would depend "
                "on which process saw which samples. With elastic_bits=True use GroupNorm or "
                "LayerNorm in place of BatchNorm, or hold the layer in evaluation mode."
            )
        alone = self.group.size == 1
        total = self._tree.total() if alone else self._total([each for each, _ in everyone])
        for flat in total:
            flat.give(flat.tail.tolist())
        self._spare.append(total)  # free again once this step's update has used it
        return super().norm(trainable, norm_type)

    def _total(self, spans: list[list[Span]]) -> Sum:
        mine, size = [node for _, node in self._tree.nodes], self.group.size
        total = mine[0] if mine else self._room()
        for kind, flat in enumerate(total):
            width = len(flat.data) // size
            slices = [node[kind].data.view(size, width) for node in mine]
            if len(slices) == 1:
                sent = slices[0]
            else:
                sent = torch.stack(slices, 1).view(-1, width) if slices else flat.data[:0, None]
            received = flat.data.new_empty(sum(map(len, spans)), width)
            counts = [len(each) for each in spans]
            dist.all_to_all_single(received, sent.view(-1, width), counts, [len(mine)] * size)
            tree: TreeSum[Tensor] = TreeSum(Tensor.add_)
            for span, row in zip((span for each in spans for span in each), received, strict=True):
                tree.push(span, row)
            dist.all_gather(list(flat.data.view(size, width)), tree.total())
        self._spare += mine[1:]
        return total

    def _changed_buffer(self) -> str | None:
        for name, buffer in self._buffers.named().items():
            before = self._unchanged.get(name)
            if before is None or before.shape != buffer.shape:
                return name
            if not bool(((before == buffer) | (before != before)).all()):
                return name
        return None

    def close(self, ending: Ending) -> None:
        self._trainable, self._spare = None, []
        torch.set_num_threads(self._threads)
