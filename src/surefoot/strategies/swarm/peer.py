"""A `hivemind.Optimizer` whose every wait is bounded, and which checks what it sends and takes.

hivemind sees one flat parameter. So it sends few large messages, in float32 whatever the model's
types, and any optimizer, schedule and phase of the Trainer's can take the step.
"""

import contextlib
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import hivemind
import torch
from torch import Tensor, nn

from surefoot.errors import TrainingError
from surefoot.state.tensors import is_finite
from surefoot.strategies.swarm.assistants import Calls, is_assistant
from surefoot.strategies.swarm.averagers import Gradients, States, abandon
from surefoot.strategies.swarm.compression import COMPRESSIONS
from surefoot.strategies.swarm.helpers import Interrupted
from surefoot.strategies.swarm.metrics import name_of
from surefoot.strategies.swarm.node import POLL_SECONDS, Node
from surefoot.strategies.swarm.outliers import Size, agreed, outliers
from surefoot.strategies.swarm.replica import Replica, Unusable, drift, pieces
from surefoot.strategies.swarm.tracker import Tracker

log = logging.getLogger("surefoot")

_MOST_FAILED_ROUNDS = 3
_MOST_DRIFT = 1e-3
# Each peer gets the mean with rounding errors of its own. Held as close, peers would exchange their
# whole weights at every other step, which is more than the compression saves.
_MOST_DRIFT_IN_8_BITS = 3e-2
_NEVER = 2**62
_LOOK_SECONDS = 0.5


class _NoStep(Exception):
    """Leaves hivemind's step before it has changed anything."""


@dataclass(frozen=True)
class Round:
    """Who took a step together."""

    peers: int
    samples: int
    drift: float = 0.0
    compressed: bool = False
    """Whether any of them sent 8 bits."""
    assistants: int = 0

    @property
    def has_drifted(self) -> bool:
        return not self.drift <= (_MOST_DRIFT_IN_8_BITS if self.compressed else _MOST_DRIFT)


class _Update(torch.optim.Optimizer):
    """What hivemind steps. It does so on a thread that only logs errors, so they are kept."""

    def __init__(self, flat: Tensor, apply: Callable[[], None]) -> None:
        super().__init__([flat], {})
        self.failure: Exception | None = None
        self._apply = apply

    def step(self, closure: Any = None) -> Any:
        try:
            self._apply()
        except Exception as failure:
            self.failure = failure


class Peer(hivemind.Optimizer):
    def __init__(
        self,
        node: Node,
        replica: Replica,
        *,
        run_id: str,
        target: int,
        apply: Callable[[Tensor], None],
        event: Callable[..., None],
    ) -> None:
        """`apply` takes a step with a flat gradient, and `event` records what happened."""
        self._node, self._replica, self._apply, self._event = node, replica, apply, event
        self._phase = self._failed_rounds = 0
        self._weight = 0.0
        assert node.identity is not None
        self._size = Size(name_of(node.identity.owner), 0.0, 0.0, 0)
        self._outliers: set[str] = set()
        self._round: Round | None = None
        self._mean: Tensor | None = None
        self._undo = contextlib.ExitStack()
        options = node.options
        flat = nn.Parameter(_placeholder(replica.parameters))
        self._sum = flat.grad = torch.zeros(flat.shape, dtype=flat.dtype, device=flat.device)
        self._calls = Calls(node, run_id, flat.numel())
        buffers = replica.buffers()
        shared = {"request_timeout": options.matchmaking / 2}
        with self._undo as stack:
            super().__init__(
                dht=node.dht,
                run_id=run_id,
                target_batch_size=target,
                optimizer=_Update(flat, self._take_step),
                extra_tensors=[_placeholder(buffers)] if buffers else [],
                client_mode=options.client_mode,
                matchmaking_time=options.matchmaking,
                averaging_timeout=options.timeout,
                next_chunk_timeout=options.silence,
                grad_compression=COMPRESSIONS[options.compression](),
                grad_averager_factory=partial(Gradients, node, **shared),
                averager_opts=shared,
                reuse_grad_buffers=True,
                # Its own averaging of weights follows the step with no check in between.
                average_state_every=_NEVER,
                delay_state_averaging=False,
            )
            stack.callback(self.grad_averager.shutdown)
            self._undo = stack.pop_all()

    def start_from(self, step: int) -> None:
        """Go on from a backup, or from the swarm's state unless that is older."""
        replica = self._replica
        replica.step, replica.sound = step, True
        self._restart()
        self._node.flush()
        self.tracker.look()
        if self.client_mode and not self.tracker.ahead(or_level=True) and self.tracker.servers():
            log.warning("This peer is ahead of the swarm, and in client mode cannot hand it on.")
        # On a tie the swarm wins: at step 0, other seeds have given other weights.
        self.load_state_from_peers(or_level=True)

    def contribute(
        self, gradients: Sequence[Tensor | None], factor: float, weight: float, samples: int
    ) -> Round | None:
        """Add a local batch, whose mean gradient is `gradients` times `factor`.

        Returns the round if that completed a step. The replica may also have caught up.
        """
        self._node.check()
        places = pieces(self._sum, self._replica.parameters)
        for (_, place), gradient in zip(places, gradients, strict=True):
            if gradient is not None:
                place.add_(gradient.to(place.device), alpha=factor * weight)
        self._weight += weight
        self._round = None
        try:
            self.step(batch_size=samples)
        except _NoStep:
            self.load_state_from_peers()
            return None
        failure, self.opt.failure = self.opt.failure, None
        if failure is not None:
            raise failure
        if self._round is not None:
            self._weight = 0.0
        return self._round

    def enter_phase(self, index: int) -> None:
        if index != self._phase:
            self._phase = index
            self._restart()

    def average_weights(self, peers: int) -> None:
        """Meet the peers of the last round again, for their weights and buffers."""
        replica, averager = self._replica, self.state_averager
        buffers = replica.buffers()
        groups: list[Sequence[Tensor]] = [replica.parameters, buffers]
        with averager.get_tensors() as flats, torch.no_grad():
            for flat, group in zip(flats, groups, strict=False):
                for tensor, place in pieces(flat, group):
                    place.copy_(tensor)
            if not all(map(is_finite, flats)):
                return
        # An outlier takes the others' mean, and has no part in it.
        sizes = None if replica.is_outlier else [float(each.double().norm()) for each in buffers]
        control = averager.begin_round(
            replica.step, size=peers, least=2, weight=float(not replica.is_outlier), note=sizes
        )
        members = self._outcome(control, 2, self._node.options.silence)
        if members is None or not any(map(_has_weight, members.values())):
            return
        taken = [[True] * len(replica.parameters), agreed(members, len(buffers))]
        with averager.get_tensors() as flats, torch.no_grad(), replica.lock:
            if not all(map(is_finite, flats)):
                self._refuse("The averaged weights are not finite")
                return
            for flat, group, takes in zip(flats, groups, taken, strict=False):
                for tensor, place in compress(pieces(flat, group), takes):
                    tensor.copy_(place)
        if not all(taken[1]):
            self._refuse("The peers' buffers differ more than tenfold, so their data may be unlike")

    def serve_stragglers(self) -> None:
        """At the end of the run, stay until those who missed the last step have its state."""
        deadline = time.monotonic() + self._node.options.timeout
        while not self.client_mode and time.monotonic() < deadline:
            self.tracker.look()
            if all(peer.epoch == self.local_epoch for peer in self.tracker.expected()):
                return
            self._node.sleep(2 * POLL_SECONDS)

    # A step

    def _average_gradients_and_load_into_optimizer(self, _: Any) -> None:
        mean = self._sum / self._weight
        if not is_finite(mean):  # finite gradients can overflow in their sum
            self._restart()
            raise _NoStep
        samples = self.grad_averager.local_samples_accumulated
        self._wait_for_enough_peers()
        size = self._size.then(float(torch.linalg.vector_norm(mean, dtype=torch.float64)), samples)
        taken = self._average(mean, size) if self.tracker.expected() else None
        if taken is None:
            # hivemind would step with a gradient that it has already set to zero.
            if self.tracker.ahead() or self._least > 1 or samples < self.target_batch_size:
                raise _NoStep
            taken = Round(1, samples)
        self._round, self._mean, self._size = taken, mean, size

    @property
    def _least(self) -> int:
        # A client that stepped alone would be ahead for good, as it cannot serve its state.
        # An outlier that did would hand its state to the others as they caught up.
        needs_company = self.client_mode or self._replica.is_outlier
        return max(self._node.options.min_peers, 2 if needs_company else 1)

    def _wait_for_enough_peers(self) -> None:
        tracker, told, served = self.tracker, False, time.monotonic()
        while not tracker.ahead():
            present = len(tracker.expected()) + 1
            has_server = tracker.servers() or not self.client_mode
            if has_server and present >= self._least:
                return
            if not told:
                log.info("Waiting for peers: a step needs %d, and has %d.", self._least, present)
                told = True
            if has_server:
                served = time.monotonic()
            elif time.monotonic() > served + self._node.options.timeout:
                raise TrainingError(
                    "Every peer that accepts connections has left, and a peer in client mode "
                    "cannot train alone. Run again when one is back, or without client_mode."
                )
            self._node.sleep(2 * POLL_SECONDS)
            tracker.look()
        raise _NoStep

    def _average(self, mean: Tensor, size: Size) -> Round | None:
        """Replace `mean` by the weighted mean of all who come, if anyone does, but outliers."""
        replica, averager, tracker = self._replica, self.grad_averager, self.tracker
        replica.check(replica.step)
        with averager.get_tensors() as (shared,):
            shared.copy_(mean)
        least, began = max(2, self._least), time.monotonic()
        key, peers = replica.step << 16 | self._phase, len(tracker.expected()) + 1
        control = averager.begin_round(
            key,
            size=peers + self._calls.call(key, peers, least),
            least=least,
            weight=self._weight,
            note=[size.samples, replica.sketch()],
            gradient=list(size),
            compression=self._node.options.compression,
        )
        came = self._outcome(control, least, self._node.options.timeout) or {}
        members = {peer_id: told for peer_id, told in came.items() if not is_assistant(told)}
        if len(members) < least:
            tracker.look()
            self._failed_rounds += 1
            late = time.monotonic() - began >= self._node.options.timeout
            if self._least == 1 and (late or self._failed_rounds >= _MOST_FAILED_ROUNDS):
                tracker.note_round([])
            elif tracker.expected():
                raise _NoStep  # someone died in the round, and the rest can meet again
            return None
        self._failed_rounds = 0
        self._calls.note_round({peer_id.to_bytes() for peer_id in came})
        tracker.note_round(peer_id.to_bytes() for peer_id in members)
        with averager.get_tensors() as (shared,):
            if not is_finite(shared):
                self._refuse("The averaged gradient is not finite")
                return None
            mean.copy_(shared)
        self._name_outliers(dict(outliers(members).values()))
        try:
            counts, sketches = zip(*(each["note"] for each in members.values()), strict=True)
            compressed = any(each.get("compression") == "8bit" for each in members.values())
            samples, assistants = sum(map(int, counts)), len(came) - len(members)
            return Round(len(members), samples, drift(sketches), compressed, assistants)
        except (LookupError, TypeError, ValueError, OverflowError):
            return Round(len(members), size.samples)

    def _name_outliers(self, factors: dict[str, float]) -> None:
        for name in factors.keys() - self._outliers:
            whose = f"This peer, {name}," if name == self._size.name else f"Peer {name}"
            log.warning(
                f"{whose} is an outlier: its gradient is {factors[name]:.3g} times the others', "
                "and is left out while that lasts. Check its data, such as its labels' unit."
            )
            self._event(self._replica.step + 1, "outlier", peer=name)
        self._outliers = set(factors)
        self._replica.is_outlier = self._size.name in factors

    def _outcome(self, control: Any, least: int, search_seconds: float) -> dict[Any, Any] | None:
        """What the members of a round said. None if it failed, or there is no use in waiting."""
        tracker, deadline = self.tracker, time.monotonic() + search_seconds
        try:
            while not self._node.wait(control, _LOOK_SECONDS):
                if not control.began_allreduce:
                    tracker.look()
                    hopeless = tracker.ahead() or len(tracker.expected()) + 1 < least
                    if (hopeless or time.monotonic() > deadline) and not control.began_allreduce:
                        return None
        except Interrupted:
            if control.began_allreduce:  # leaving now would spoil the round for the others
                with contextlib.suppress(TimeoutError):
                    control.exception(self._node.options.matchmaking)
            raise
        finally:
            if not control.done():
                abandon(control)
        return None if control.exception() else control.result()

    def _take_step(self) -> None:
        replica, mean, self._mean = self._replica, self._mean, None
        assert mean is not None
        with replica.lock:
            self._apply(mean)
            replica.check(replica.step + 1)
            replica.step += 1

    def _refuse(self, reason: str) -> None:
        log.warning("%s. This peer keeps its own.", reason)
        self._event(self._replica.step, "refuse", reason=reason)

    # Catching up

    def _should_load_state_from_peers(self) -> bool:
        # hivemind lets a peer stay one step behind, with other weights, for good.
        return bool(self.tracker.ahead())

    def load_state_from_peers(self, *, or_level: bool = False) -> None:
        """Take the furthest state that can be had, or give up on it for a while."""
        tracker, replica = self.tracker, self._replica
        deadline = time.monotonic() + self._node.options.timeout
        failed: set[bytes] = set()
        while ahead := tracker.ahead(or_level=or_level):
            if time.monotonic() >= deadline:
                log.warning("No peer sent the state of step %d. Going on without.", ahead[0].epoch)
                tracker.note_unreachable(ahead)
                break
            source = min(ahead, key=lambda peer: peer.peer_id in failed)
            before = replica.step
            if self._adopt(source.peer_id, before + (not or_level)):
                if replica.step > before:
                    log.info("Caught up from step %d to the swarm's step %d.", before, replica.step)
                    self._event(replica.step, "catch_up", behind=replica.step - before)
                self._restart()
                return
            failed.add(source.peer_id)
            self._node.sleep(_LOOK_SECONDS)
            tracker.look()
        if failed:
            self._restart()

    def _adopt(self, peer_id: bytes, at_least: int) -> bool:
        received = self.state_averager.fetch(peer_id)
        if received is None:
            return False
        try:
            self._replica.adopt(*received, at_least=at_least)
        except Unusable as reason:
            self._refuse(f"A peer sent a state that cannot be used, as {reason}")
            return False
        return True

    def _restart(self) -> None:
        """Forget the gradients so far, and tell the others where this peer stands."""
        self.grad_averager.reset_accumulated_grads_()
        self._weight = 0.0
        self._failed_rounds = 0
        self.state_averager.local_epoch = self._replica.step
        self.tracker.report_local_progress(self._replica.step, samples_accumulated=0)

    # The rest of hivemind's own methods

    def _make_progress_tracker(self, target_batch_size: int, **_: Any) -> Tracker:
        tracker = Tracker(self._node, self.run_id, target_batch_size)
        self._undo.callback(tracker.shutdown, self._node.options.matchmaking)
        return tracker

    def _make_state_averager(self, **options: Any) -> States:
        averager = States(
            self._node,
            self._replica.pack,
            dht=self.dht,
            prefix=f"{self.run_id}_state_averager",
            min_matchmaking_time=self.matchmaking_time,
            allreduce_timeout=self.allreduce_timeout,
            next_chunk_timeout=self.next_chunk_timeout,
            client_mode=self.client_mode,
            start=True,
            **options,
        )
        self._undo.callback(averager.step_executor.shutdown)
        self._undo.callback(averager.shutdown)
        return averager

    def _begin_averaging_gradients(self, _: Any) -> bool:
        return True

    def _maybe_schedule_gradient_averaging(self) -> None:
        """A round starts once all are there, so there is no fixed wait to begin ahead of time."""

    def shutdown(self) -> None:
        self._undo.close()

    def __del__(self) -> None:
        """hivemind's would fail on a peer that never got started."""


def _has_weight(told: Any) -> bool:
    return isinstance(told, dict) and told.get("note") is not None


def _placeholder(tensors: Sequence[Tensor]) -> Tensor:
    """As long as the tensors together, but with no memory of its own."""
    size = sum(tensor.numel() for tensor in tensors)
    return torch.zeros(1, dtype=torch.float32, device=tensors[0].device).expand(size)
