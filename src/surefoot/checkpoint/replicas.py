"""Checking, at each save, that the processes which should hold the same tensors do."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection

from surefoot.checkpoint.own import Encoded
from surefoot.checkpoint.writer import Unsound
from surefoot.findings import Finding, Kind
from surefoot.group import Group, Topology
from surefoot.state.digest import Digest, Mark, digest_later
from surefoot.state.state import State
from surefoot.state.tensors import is_frozen
from surefoot.state.tree import Tensors
from surefoot.storage.content import checksum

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

    def __init__(self, state: State, topology: Topology, entries: Collection[str]) -> None:
        self.drifting: set[str] = set()
        self._state, self._world = state, topology.world
        self._entries = entries if topology.replicas.size > 1 else ()
        self._found_at: int | None = None  # set by the saving thread, and read after a restore
        self._redoing_until: int | None = None

    def go_on_from(self, conditions: dict[str, list[str]]) -> None:
        """After a restore."""
        self.drifting.update(conditions.get(DRIFTING, ()))
        self._redoing_until, self._found_at = self._found_at or self._redoing_until, None

    def conditions(self) -> dict[str, list[str]]:
        return {DRIFTING: sorted(self.drifting)} if self.drifting else {}

    def before_save(self, step: int, encoded: Encoded) -> tuple[Check | None, list[Finding]]:
        """What the saving thread must call before it commits, so that training need not wait.

        While steps are being redone, the answer is needed for the checkpoint's record, and so is
        found at once.
        """
        if not self._entries:
            return None, []
        held = digest_later(self._compared(encoded))

        def check(group: Group) -> None:
            if diverged := _compare(step, held(), group):
                self._found_at = step
                raise diverged

        if self._redoing_until is None:
            return check, []
        diverged = _compare(step, held(), self._world)
        if diverged or step >= self._redoing_until:
            self._redoing_until = None
        if diverged is None:
            return None, []
        self.drifting.update(diverged.tensors)
        message = (
            f"{diverged} It did so again when the steps were redone, so the forward pass or a "
            "callback changes it on each process apart, as nn.Embedding(max_norm=) does, or a "
            "device is faulty. Checkpoints hold the first process's values, so a resume keeps the "
            "samples (level 2) but not the bits. Make the change on every process alike."
        )
        return None, [Finding(Kind.DOUBT, message)]

    def _compared(self, encoded: Encoded) -> Tensors:
        # Buffers are left out, as each process may rightly keep statistics of its own.
        exempt = self.drifting | self._state.buffer_shapes().keys()
        return {
            name: tensor
            for name, tensor in encoded.tensors.items()
            if name.partition("/")[0] in self._entries and not (name in exempt or is_frozen(tensor))
        }


def _compare(step: int, held: Digest, group: Group) -> Diverged | None:
    """Processes that hold the same parts are replicas. Most saves exchange two short strings."""
    marks = ((name, mark) for name, mark in held.items() if isinstance(mark, Mark))
    mine = {(name, start): each for name, mark in marks for start, each in mark.hashes}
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
