"""Where each parameter's elements lie in the flat partitions that ZeRO's optimizer updates."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from surefoot.state.tensors import Shard


@dataclass(frozen=True)
class Span:
    """`count` elements of a parameter from `start` on, which lie at `offset` in a partition."""

    shape: tuple[int, ...]
    start: int
    offset: int
    count: int

    def of(self, flat: Tensor) -> Shard:
        """A view of the parameter's elements in its partition, or in one of that one's moments."""
        part = flat.detach()[self.offset : self.offset + self.count]
        return Shard(self.shape, flat.dtype, [(self.start, part)] if self.count else [])


@dataclass(frozen=True)
class Partition:
    """This process's float32 weights for some parameters of one group of the optimizer."""

    weights: Tensor
    group: int
    spans: dict[Tensor, Span]


def by_group(zero: Any, rank: int) -> list[Partition]:
    """Stages 1 and 2 lay a group's parameters end to end, and cut the whole into equal parts."""
    partitions = []
    for index, weights in enumerate(zero.single_partition_of_fp32_groups):
        low, high, spans = rank * len(weights), (rank + 1) * len(weights), {}
        places = zero.round_robin_bit16_groups[index], zero.round_robin_bit16_offsets[index]
        for parameter, place in zip(*places, strict=True):
            first = max(place, low)
            count = max(0, min(place + parameter.numel(), high) - first)
            spans[parameter] = Span(tuple(parameter.shape), first - place, first - low, count)
        partitions.append(Partition(weights, index, spans))
    return partitions


def by_parameter(zero: Any, rank: int) -> list[Partition]:
    """Stage 3 cuts each parameter into equal parts, and lays a process's parts end to end."""
    partitions = []
    for index, weights in enumerate(zero.fp32_partitioned_groups_flat):
        offset, spans = 0, {}
        for parameter in zero.fp16_groups[index]:
            spans[parameter] = own_span(parameter, rank, offset)
            offset += parameter.partition_numel()
        partitions.append(Partition(weights, zero.sub_group_to_group_id[index], spans))
    return partitions


def own_span(parameter: Any, rank: int, offset: int = 0) -> Span:
    """A process's part of a stage 3 parameter, without the padding."""
    size = parameter.partition_numel()
    count = max(0, min(size, parameter.ds_numel - rank * size))
    return Span(tuple(parameter.ds_shape), rank * size, offset, count)
