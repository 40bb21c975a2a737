"""Peers that help with averaging and do not train, and what the training peers tell them.

In a round, each member that accepts connections sums one part of everyone's gradient. An assistant
takes such a part, and sends no gradient. It has no model, so it follows the rounds that the
training peers call.
"""

import contextlib
import time
from collections import Counter
from dataclasses import replace
from typing import Any

import torch

from surefoot.strategies.swarm.averagers import Gradients, abandon
from surefoot.strategies.swarm.compression import COMPRESSIONS
from surefoot.strategies.swarm.node import POLL_SECONDS, Node

_MOST_ABSENCES = 3


def is_assistant(told: Any) -> bool:
    """By what a member said as it came to a round."""
    return isinstance(told, dict) and told.get("assists") is True


class Calls:
    """A training peer's side."""

    def __init__(self, node: Node, run_id: str, length: int) -> None:
        self._node, self._run_id = node, run_id
        options = node.options
        self._layout = [run_id, length, options.matchmaking, options.timeout]
        self._count = 0
        self._called: list[bytes] = []
        self._absences: Counter[bytes] = Counter()
        self._post(None)

    def call(self, key: int, peers: int, least: int) -> int:
        """Ask the assistants to a round of so many training peers. Returns how many will come."""
        present = (self._node.read(f"{self._run_id}_assistants") or {}).values()
        self._called = [
            each
            for each in present
            if type(each) is bytes and self._absences[each] < _MOST_ABSENCES
        ]
        if self._called:
            self._count += 1  # a round may be called again under the same key
            self._post([key, peers + len(self._called), least, self._count])
        return len(self._called)

    def note_round(self, members: set[bytes]) -> None:
        """One that cannot be reached would hold up every step for the matchmaking time."""
        for each in self._called:
            self._absences[each] = 0 if each in members else self._absences[each] + 1

    def _post(self, called: list[int] | None) -> None:
        options = self._node.options
        record = {"layout": self._layout, "round": called}
        self._node.post(f"{options.prefix}_rounds", record, options.silence, renew_for=float("inf"))


class Assistant:
    def __init__(self, node: Node) -> None:
        self.rounds = 0
        """How many it has helped with."""
        self._node = node
        self._run_id: str | None = None
        self._averager: Any = None
        self._seen: dict[bytes, Any] = {}
        self._control: Any = None
        self._key = self._least = -1  # of the round that it is in, or has last finished

    def work(self, seconds: float) -> None:
        """Go to the rounds that are called for this long. One may still be under way after it."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            if self._control is not None and self._control.done():
                self._end_round()
            if calls := self._new_calls():
                self._join(*max(calls)[:3])
            self._node.sleep(POLL_SECONDS / 2)

    def _new_calls(self) -> list[list[int]]:
        calls = []
        for owner, record in (self._node.read(f"{self._node.options.prefix}_rounds") or {}).items():
            match record:
                case {"layout": [str(run_id), int(length), float(wait), float(timeout)]}:
                    if self._run_id is None:
                        self._start(run_id, length, wait, timeout)
                    if run_id != self._run_id or record == self._seen.get(owner):
                        continue
                    self._seen[owner] = record
                    match record.get("round"):
                        case [int(), int(), int(), int()] as called:
                            calls.append(list(called))
        return calls

    def _start(self, run_id: str, length: int, matchmaking: float, timeout: float) -> None:
        node = self._node
        options = node.options = replace(node.options, matchmaking=matchmaking, timeout=timeout)
        self._run_id = run_id
        self._averager = Gradients(
            node,
            parameters=[torch.nn.Parameter(torch.zeros(length))],
            dht=node.dht,
            prefix=f"{run_id}_grad_averager",
            auxiliary=True,
            reuse_grad_buffers=True,
            compression=COMPRESSIONS[None](),
            min_matchmaking_time=matchmaking,
            request_timeout=matchmaking / 2,
            allreduce_timeout=timeout,
            next_chunk_timeout=options.silence,
            start=True,
        )
        own = node.dht.peer_id.to_bytes()
        node.post(f"{run_id}_assistants", own, options.silence, renew_for=float("inf"))

    def _join(self, key: int, size: int, least: int) -> None:
        if key == self._key:
            return
        if (control := self._control) is not None:
            if control.began_allreduce:
                self._node.wait(control, self._node.options.timeout)
            if not control.done():
                abandon(control)
            self._end_round()
        self._key, self._least = key, least
        self._control = self._averager.begin_round(
            key, size=size, least=least + 1, weight=0.0, assists=True
        )

    def _end_round(self) -> None:
        control, self._control = self._control, None
        ended_well = control.done() and not control.cancelled() and not control.exception()
        members = control.result() if ended_well else {}
        if sum(not is_assistant(told) for told in members.values()) >= self._least:
            self.rounds += 1
        else:
            self._key = -1  # the peers may call it again

    def close(self) -> None:
        """Leaving in the middle of a round would spoil it for the others."""
        control = self._control
        if control is not None and not control.done():
            if control.began_allreduce:
                with contextlib.suppress(TimeoutError):
                    control.exception(self._node.options.matchmaking)
            else:
                abandon(control)
        if self._averager is not None:
            self._averager.shutdown()
