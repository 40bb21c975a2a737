"""Who is in the swarm, and how far each has got."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

from hivemind.optim.progress_tracker import LocalTrainingProgress, ProgressTracker
from hivemind.utils import ValueWithExpiration

from surefoot.strategies.swarm.helpers import HelperLost
from surefoot.strategies.swarm.node import Node, signed

_MOST_ABSENCES = 3


class Tracker(ProgressTracker):
    """hivemind calls a collaborative step an epoch."""

    def __init__(self, node: Node, prefix: str, target: int) -> None:
        assert node.identity is not None
        self._node, self._owner = node, node.identity.owner
        self._seen: list[Any] = []
        self._absences: Counter[bytes] = Counter()
        self._absent: dict[bytes, tuple[float, Any]] = {}  # until when, and its record then
        self._unreachable: dict[bytes, float] = {}
        period = node.options.matchmaking / 4
        super().__init__(
            node.dht,
            prefix,
            target,
            client_mode=node.options.client_mode,
            min_refresh_period=min(0.25, period),
            max_refresh_period=period,
            default_refresh_period=period,
            private_key=node.identity.key,
            start=True,
        )

    @property
    def step(self) -> int:
        return self.local_progress.epoch

    def look(self) -> None:
        """Read the others' progress now. The thread that does so is paused during a step."""
        records = self._node.read(self.training_progress_key)
        if records is not None:
            self._see(records)

    def ahead(self, *, or_level: bool = False) -> list[Any]:
        """The peers that can serve a later state, the furthest first."""
        now = time.monotonic()
        found = [
            peer
            for peer in self._seen
            if peer.epoch > self.step - or_level
            and not peer.client_mode
            and self._unreachable.get(peer.peer_id, 0) < now
        ]
        return sorted(found, key=lambda peer: -peer.epoch)

    def expected(self) -> list[Any]:
        """The others to wait for in this step. One that is behind is fetching the state."""
        return [peer for peer in self._seen if peer.epoch <= self.step and self._attends(peer)]

    def servers(self) -> list[Any]:
        return [peer for peer in self._seen if not peer.client_mode]

    def _attends(self, peer: Any) -> bool:
        until, record = self._absent.get(peer.peer_id, (0, None))
        return until < time.monotonic() or (peer.epoch == self.step and peer != record)

    def note_round(self, members: Iterable[bytes]) -> None:
        """Stop waiting, for a while, for peers that are alive and yet do not come."""
        came = set(members)
        for peer in self.expected():
            self._absences[peer.peer_id] += 1
            if peer.peer_id in came:
                del self._absences[peer.peer_id]
                self._absent.pop(peer.peer_id, None)
            elif not came or self._absences[peer.peer_id] >= _MOST_ABSENCES:
                del self._absences[peer.peer_id]
                self._absent[peer.peer_id] = (self._in_a_while(), peer)

    def note_unreachable(self, peers: Iterable[Any]) -> None:
        self._unreachable |= {peer.peer_id: self._in_a_while() for peer in peers}

    def _in_a_while(self) -> float:
        return time.monotonic() + self._node.options.timeout

    async def _fetch_until_shutdown(self) -> None:
        try:
            await self._progress_fetcher()
        finally:
            self.shutdown_triggered.set()  # a thread of the loop waits for this

    def _see(self, records: dict[Any, Any]) -> None:
        seen = []
        for owner, record in records.items():
            with contextlib.suppress(TypeError, ValueError):
                peer = LocalTrainingProgress.parse_obj(record)
                # Its own record may be from before a restart or a rollback.
                if owner != self._owner and math.isfinite(peer.samples_per_second + peer.time):
                    seen.append(peer)
        self._seen = seen

    # hivemind's own methods

    @property
    def ready_to_update_epoch(self) -> bool:
        # By counted samples alone. hivemind also goes by an estimate, which makes short batches.
        level = [self.local_progress, *(peer for peer in self._seen if peer.epoch == self.step)]
        return sum(peer.samples_accumulated for peer in level) >= self.target_batch_size

    def report_local_progress(self, *args: Any, **kwargs: Any) -> None:
        super().report_local_progress(*args, **kwargs)
        # Not by hivemind's reporter, which hides a peer until it is in step. The others would
        # never wait for it, and a quick swarm is always further on by then.
        record, lifetime = self.local_progress.dict(), self._node.options.silence
        self._node.post(self.training_progress_key, record, lifetime, renew_for=math.inf)

    def _parse_swarm_progress_data(self, metadata: Any) -> Any:
        self._see(signed(metadata))
        peers = enumerate([self.local_progress, *self.expected(), *self.ahead()])
        sound = {index: ValueWithExpiration(peer.dict(), math.inf) for index, peer in peers}
        return super()._parse_swarm_progress_data(sound)

    def run(self) -> None:
        # hivemind's own leaves tasks pending, of which Python complains at exit.
        with contextlib.suppress(HelperLost):  # which the node reports
            asyncio.run(self._fetch_until_shutdown())
        self.shutdown_complete.set()

    def shutdown(self, timeout: float | None = None) -> None:
        self.shutdown_triggered.set()
        self.global_state_updated.set()
        self.shutdown_complete.wait(timeout)
