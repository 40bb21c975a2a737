"""Finding a process that is not hung, but so slow that the others spend their time waiting."""

from collections import Counter
from collections.abc import Mapping, Sequence

_LEAST_LEAD = 10
_LEAST_SHARE = 0.25
_MOST_TICKS = 240


class Stragglers:
    """All processes note, at the same ticks of the clock, how many collectives they have entered.

    One that has entered fewer than all the others is being waited for at that moment.
    """

    def __init__(self) -> None:
        self._last = self._ticks = 0
        self._behind = Counter[int]()
        self._named: set[int] = set()

    def add(self, samples: Sequence[Mapping[int, int]]) -> tuple[int, float] | None:
        """Take in each rank's counts by tick. Returns a new straggler and its share of the time."""
        for tick in sorted(set(samples[0]).intersection(*samples)):
            if tick > self._last:
                self._last, self._ticks = tick, self._ticks + 1
                counts = [each[tick] for each in samples]
                if counts.count(min(counts)) == 1:
                    self._behind[counts.index(min(counts))] += 1
        # On a busy machine each is sometimes the last, so only a lead over the next one counts.
        (rank, most), (_, next_most) = [*self._behind.most_common(2), (0, 0), (0, 0)][:2]
        ticks = self._ticks
        if ticks >= _MOST_TICKS:
            self._ticks, self._behind = 0, Counter()
        if most - next_most < _LEAST_LEAD + _LEAST_SHARE * ticks or rank in self._named:
            return None
        self._named.add(rank)
        return rank, most / ticks
