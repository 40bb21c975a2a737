"""Small agreements between processes. Every process must make the same calls in the same order."""

import json
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from surefoot.errors import SurefootError

T = TypeVar("T")


class Group:
    """A group of one."""

    rank = 0
    size = 1

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank, on every process."""
        return [value]

    def exchange(self, value: Any) -> list[Any]:
        """`gather` for small JSON values, in one collective: quick enough for every step."""
        return [value]

    def broadcast(self, value: T) -> T:
        """The first process's value."""
        return value

    def sum(self, values: Sequence[float]) -> list[float]:
        """Sums over the processes, in double precision and in rank order."""
        return list(values)

    def max(self, values: Sequence[float]) -> list[float]:
        return list(values)

    def any(self, flag: bool) -> bool:
        return flag

    def side_channel(self) -> "Group":
        """The same processes on connections of their own, for use by another thread."""
        return self

    def each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` everywhere. If it is refused anywhere, every process raises that error."""
        if self.size == 1:
            return [work()]
        try:
            outcome: tuple[Any, SurefootError | None] = (work(), None)
        except SurefootError as error:
            outcome = (None, error)
        outcomes = self.gather(outcome)
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [value for value, _ in outcomes]

    def first(self, work: Callable[[], T]) -> T:
        """Run `work` on the first process, and share its result or its error."""
        return self.each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]


class ProcessGroup(Group):
    """The processes of `torch.distributed`, talking over gloo so that no GPU has to wait."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._handle = dist.new_group(backend="gloo")
        self._side: Group | None = None
        self._room = 256

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._handle)
        return values

    def exchange(self, value: Any) -> list[Any]:
        text = json.dumps(value).encode()
        while True:
            # Too long a value sends its length instead, and all go again with more room.
            message = text if len(text) <= self._room else b"#%d" % len(text)
            mine = torch.frombuffer(bytearray(message.ljust(self._room)), dtype=torch.uint8)
            rows = [torch.empty_like(mine) for _ in range(self.size)]
            dist.all_gather(rows, mine, group=self._handle)
            texts = [row.numpy().tobytes() for row in rows]
            lengths = [int(each[1:]) for each in texts if each.startswith(b"#")]
            if not lengths:
                return [json.loads(each) for each in texts]
            self._room = 2 * max(lengths)

    def broadcast(self, value: T) -> T:
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self._handle)
        return box[0]

    def _table(self, values: Sequence[float]) -> torch.Tensor:
        mine = torch.tensor(values, dtype=torch.float64, device="cpu")
        rows = [torch.empty_like(mine) for _ in range(self.size)]
        dist.all_gather(rows, mine, group=self._handle)
        return torch.stack(rows)

    def sum(self, values: Sequence[float]) -> list[float]:
        return self._table(values).sum(0).tolist()

    def max(self, values: Sequence[float]) -> list[float]:
        return self._table(values).amax(0).tolist()

    def any(self, flag: bool) -> bool:
        return self.max([flag])[0] > 0

    def side_channel(self) -> Group:
        if self._side is None:
            self._side = ProcessGroup()
        return self._side
