"""Checking, at each save, that the processes which should hold the same tensors do."""

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

from surefoot.checkpoint.snapshot import take
from surefoot.checkpoint.writer import Unsound
from surefoot.errors import TrainingError
from surefoot.group import Group, Topology
from surefoot.state.checksums import checksums_later
from surefoot.state.state import State
from surefoot.storage.content import checksum

log = logging.getLogger("surefoot")

DRIFTING = "differ between replicas"
"""In a checkpoint's conditions: the tensors that training itself makes differ."""

Check = Callable[[Group], None]


class Diverged(Unsound):
    """Replicas differed, and the state was not saved."""

    def __init__(self, step: int, tensors: list[str], ranks: list[int]) -> None:
        super().__init__(step, tensors, ranks)
        self.step, self.tensors, self.ranks = step, tensors, ranks

    def __str__(self) -> str:
        more = f" (and {len(self.tensors) - 1} more)" if self.tensors[1:] else ""
        ranks = ", ".join(map(str, self.ranks))
        where = f"on rank {ranks} from the majority" if self.ranks else "between the replicas"
        return f"{self.tensors[0]}{more} differs {where} at step {self.step}."


class ReplicaCheck:
    """A first difference is taken for a fault, and rolled back. One that comes back is none."""

    def __init__(
        self, state: State, topology: Topology, entries: Collection[str], *, strict: bool
    ) -> None:
        self.drifting: set[str] = set()
        self._state, self._world, self._strict = state, topology.world, strict
        self._entries = entries if topology.replicas.size > 1 else ()
        self._found_at: int | None = None  # set by the saving thread, and read after a restore
        self._redoing_until: int | None = None

    def go_on_from(self, conditions: dict[str, list[str]]) -> None:
        """After a restore."""
        self.drifting.update(conditions.get(DRIFTING, ()))
        self._redoing_until, self._found_at = self._found_at or self._redoing_until, None

    def conditions(self) -> dict[str, list[str]]:
        return {DRIFTING: sorted(self.drifting)} if self.drifting else {}

    def before_save(self, step: int) -> Check | None:
        """What the saving thread must call before it commits, so that training need not wait."""
        if not self._entries:
            return None
        held = self._checksums()

        def check(group: Group) -> None:
            if diverged := _compare(step, held(), group):
                self._found_at = step
                raise diverged

        if self._redoing_until is None:
            return check
        # The answer is needed now, as it goes into this checkpoint's record.
        if diverged := _compare(step, held(), self._world):
            self._accept(diverged)
        if diverged or step >= self._redoing_until:
            self._redoing_until = None
        return None

    def _checksums(self) -> Callable[[], dict[tuple[str, int], str]]:
        # Buffers are left out, as each process may rightly keep statistics of its own.
        exempt = self.drifting | self._state.buffer_shapes().keys()
        parts = [
            part
            for part in take(self._state, self._world.rank, everything=True).parts
            if part.names[0].partition("/")[0] in self._entries
            and not (part.frozen or part.names[0] in exempt)
        ]
        keys = [(part.names[0], part.start) for part in parts]
        later = checksums_later([part.data for part in parts])
        return lambda: dict(zip(keys, later(), strict=True))

    def _accept(self, diverged: Diverged) -> None:
        message = (
            f"{diverged} It did so again when the steps were redone, so the forward pass or a "
            "callback changes it on each process apart, as nn.Embedding(max_norm=) does, or a "
            "device is faulty. Checkpoints hold the first process's values, so a resume keeps the "
            "samples (level 2) but not the bits. Make the change on every process alike."
        )
        if self._strict:
            raise TrainingError(f"{message} strict=True allows no less than level 1.")
        self.drifting.update(diverged.tensors)
        if self._world.rank == 0:
            log.warning("%s", message)


def _compare(step: int, mine: dict[tuple[str, int], str], group: Group) -> Diverged | None:
    """Processes that hold the same parts are replicas. Most saves exchange two short strings."""
    keys, values = (checksum(json.dumps(list(each)).encode()) for each in (mine, mine.values()))
    summaries = {tuple(each) for each in group.exchange([keys, values])}
    if len(summaries) == len({keys for keys, _ in summaries}):
        return None
    by_part: dict[tuple[str, int], dict[int, str]] = defaultdict(dict)
    for rank, theirs in enumerate(group.gather(mine)):
        for key, value in theirs.items():
            by_part[key][rank] = value
    tensors: dict[str, None] = {}
    ranks: set[int] = set()
    for (name, _), by_rank in by_part.items():
        ((commonest, votes),) = Counter(by_rank.values()).most_common(1)
        if votes < len(by_rank):
            tensors[name] = None
            if 2 * votes > len(by_rank):
                ranks.update(rank for rank, value in by_rank.items() if value != commonest)
    return Diverged(step, list(tensors), sorted(ranks))
