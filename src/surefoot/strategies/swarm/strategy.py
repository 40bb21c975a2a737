"""The swarm's side of the strategy protocol."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from surefoot.data import Batch, Loading
from surefoot.errors import SurefootError
from surefoot.run.options import Target
from surefoot.run.session import Session
from surefoot.strategies.base import Job, Learner, Strategy
from surefoot.strategies.swarm import options as defaults
from surefoot.strategies.swarm import terms
from surefoot.strategies.swarm.helpers import HelperLost, Interrupted, load_hivemind
from surefoot.strategies.swarm.identity import Identity
from surefoot.strategies.swarm.invitation import invitation
from surefoot.strategies.swarm.metrics import Contribution, name_of
from surefoot.strategies.swarm.options import SwarmOptions
from surefoot.strategies.swarm.replica import Replica, pieces

if TYPE_CHECKING:
    from surefoot.strategies.swarm.peer import Peer, Round

log = logging.getLogger("surefoot")

_MOST_DRIFT = 1e-3


class Swarm(Strategy):
    """One peer. Steps are collaborative steps, and `batch_size` is the swarm's target for each."""

    name = "swarm"
    clips = True
    steady_optimizers = False

    def __init__(
        self,
        *,
        peers: str | Sequence[str] | None = None,
        prefix: str = defaults.DEFAULT_PREFIX,
        host: str = defaults.LOOPBACK,
        port: int | None = None,
        announce: str | None = None,
        identity: str | os.PathLike[str] | None = None,
        client_mode: bool = False,
        compression: str | None = None,
        min_peers: int = 1,
        matchmaking: float | str = defaults.DEFAULT_MATCHMAKING_SECONDS,
        timeout: float | str = defaults.DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._options = SwarmOptions.of(
            peers=peers,
            prefix=prefix,
            host=host,
            port=port,
            announce=announce,
            identity=identity,
            client_mode=client_mode,
            compression=compression,
            min_peers=min_peers,
            matchmaking=matchmaking,
            timeout=timeout,
        )
        load_hivemind()
        self._peer: Peer | None = None
        self._undo = contextlib.ExitStack()
        self._given = {"samples": 0}
        self._contribution = Contribution()
        self._values: dict[str, Any] | None = None
        self._gradient_norm = 0.0

    # Setting up

    def wrap(self, module: nn.Module, job: Job) -> Callable[..., Any]:
        for name in ("spike", "deterministic"):
            if getattr(job, name):
                raise SurefootError(
                    f"{name} needs a run that repeats, and a swarm's steps depend on who is there "
                    "at the time. Leave it out, or use another strategy."
                )
        if job.batch_loss:
            log.warning("In a swarm, a BatchLoss sees this peer's local batch, not the whole step.")
        self._job = job
        return module

    def attach(self, learners: Sequence[Learner]) -> None:
        self._learners = list(learners)
        self._learner = learners[0]
        learnt = {parameter for learner in learners for parameter in learner.parameters}
        self._trained = [p for p in self._job.model.parameters() if p in learnt]
        sparse = any(isinstance(each.optimizer, torch.optim.SparseAdam) for each in learners)
        if sparse or any(parameter.is_complex() for parameter in learnt):
            raise SurefootError(
                "A swarm averages dense, real gradients. It can use neither SparseAdam nor complex "
                "parameters: use Adam, and torch.view_as_real."
            )

    def conditions(self) -> dict[str, Any]:
        return {"repeatable": False}

    def loading(self, loading: Loading, seed: int, session: Session) -> tuple[Loading, int]:
        self._session = session
        self._identity = Identity.of(session.folder, self._options.identity)
        if loading.max_tokens is not None:
            loading = replace(loading, batch_size=None)
        elif loading.batch_size and loading.micro_batch_size:
            local = min(loading.batch_size, loading.micro_batch_size)
            loading = replace(loading, batch_size=local, micro_batch_size=None)
        self._local_batch_size = loading.batch_size
        return loading, self._identity.seed(seed)

    def plan(self, target: Target, data: dict[str, Any]) -> tuple[Target, dict[str, Any]]:
        size = self._job.batch_size or data.get("batch_size")
        self._target_samples = size or 1  # with a token budget alone, one batch from each peer
        if size and (length := data.get("length")):
            if data.get("batch_size") == self._local_batch_size:
                data = {**data, "batch_size": size}  # the local size may change at a restart
            if target.epochs is not None:
                # As many steps as one process would take. No peer can count the swarm's epochs.
                each = length // size if data.get("drop_last") else math.ceil(length / size)
                steps = target.epochs * max(each, 1)
                target = Target(steps if target.steps is None else min(steps, target.steps), None)
        return target, data

    def entries(self, entries: dict[str, Any]) -> dict[str, Any]:
        if entries.keys() == {"model"}:  # weights are being borrowed for an evaluation
            return entries
        # A callback's state and the user's are each peer's own.
        shared = {"model", "optimizer", "scheduler"}
        shared |= {f"{kind}.{learner.name}" for kind in shared for learner in self._learners}
        self._shared = {name: value for name, value in entries.items() if name in shared}
        return {**entries, "_swarm": self._given}

    def resume(self, session: Session) -> int:
        with self._until_stopped():
            joining = self._peer is None
            peer = self._peer or self._join(session)
            peer.start_from(session.step)
            if joining:
                self._greet(session)
        self._contribution = Contribution()
        return max(session.step, self._replica.step) if self._peer else session.step

    @contextlib.contextmanager
    def _until_stopped(self) -> Iterator[None]:
        """Leave a wait when the run is told to stop, so that the loop saves."""
        try:
            yield
        except (Interrupted, HelperLost):
            # A scheduler signals every process of a job, and the daemon does not survive that.
            if not self._session.is_stopping():
                raise

    def _join(self, session: Session) -> "Peer":
        from surefoot.strategies.swarm.node import Node
        from surefoot.strategies.swarm.peer import Peer

        options, identity, history = self._options, self._identity, session.history
        node = self._node = self._undo.enter_context(Node(options, identity, session.is_stopping))
        settings = history.info["settings"]
        mine = terms.terms_of(self._shared, self._trained, settings, self._target_samples)
        data, key = (settings.get("config") or {}).get("data"), f"{options.prefix}_terms"
        records = node.read(key) or {}
        terms.check(mine, data, (text for who, text in records.items() if who != identity.owner))
        node.post(key, terms.record(mine, data), options.silence, renew_for=math.inf)
        self._replica = Replica(self._shared, self._trained, history.saver.exempt)
        self._peer = Peer(
            node,
            self._replica,
            # Two that start at one moment miss each other's terms, and still must not mix.
            run_id=f"{options.prefix}_{terms.digest(mine)}",
            target=self._target_samples,
            apply=self._apply,
            event=session.journal.event,
        )
        self._undo.callback(self._peer.shutdown)
        return self._peer

    def _greet(self, session: Session) -> None:
        options, addresses = self._options, self._node.addresses()
        name, step = name_of(self._identity.owner), self._replica.step
        session.journal.event(step, "swarm", peer=name, addresses=addresses, prefix=options.prefix)
        where = f"at {', '.join(addresses)}" if addresses else "in client mode"
        session.say("This is peer %s, %s.", name, where)
        if not options.peers:
            extra = session.options.extra
            session.say("%s", invitation(addresses, options, session.folder.location, extra))

    # Stepping

    def begin(self, learner: Learner, batch: Batch) -> None:
        if learner is not self._learner:
            self._learner, self._contribution = learner, Contribution()

    def update(self, learner: Learner, factor: float, session: Session, totals: Any) -> int:
        gradients = [parameter.grad for parameter in self._trained]
        self._drop_gradients(learner)
        peer, self._values = self._peer, None
        if peer is None:  # the run was told to stop while it joined
            return session.step
        self._contribution.add(totals.means, totals.weight, totals.samples)
        with self._until_stopped():
            peer.enter_phase([each.name for each in self._learners].index(learner.name))
            taken = peer.contribute(gradients, factor, totals.weight, totals.samples)
            if taken is not None:
                self._publish(taken)
                last = self._replica.step == session.target.steps
                if taken.peers > 1 and (last or not taken.drift <= _MOST_DRIFT):
                    peer.average_weights(taken.peers)
        if not peer.local_progress.samples_accumulated and self._values is None:
            self._contribution = Contribution()  # its gradients were out of date
        return max(session.step, self._replica.step)

    def _apply(self, mean: Tensor) -> None:
        learner, job = self._learner, self._job
        self._gradient_norm = float(torch.linalg.vector_norm(mean, job.clip_norm_type))
        if job.clip_norm is not None:
            mean.mul_(min(1.0, job.clip_norm / (self._gradient_norm + 1e-6)))
        learnt = set(learner.parameters)
        for parameter, gradient in pieces(mean, self._trained):
            if parameter in learnt:
                alike = gradient.dtype == parameter.dtype and gradient.device == parameter.device
                parameter.grad = (
                    gradient
                    if alike and parameter.is_contiguous()
                    else torch.empty_like(parameter).copy_(gradient)
                )
        learner.optimizer.step()
        learner.advance()

    def _publish(self, taken: "Round") -> None:
        mine, self._contribution = self._contribution, Contribution()
        record = mine.record(self._replica.step)
        key = f"{self._options.prefix}_metrics"
        self._node.post(key, record, self._options.silence, renew_for=3 * mine.seconds)
        self._given["samples"] += mine.samples
        self._values = {
            **mine.means(),
            "grad_norm": self._gradient_norm,
            "swarm/peers": taken.peers,
            "swarm/samples": taken.samples,
            "swarm/drift": taken.drift,
            "peer/samples": mine.samples,
            "peer/samples_so_far": self._given["samples"],
            "peer/samples_per_second": record["samples_per_second"],
        }

    def report(self, values: dict[str, Any]) -> None:
        if self._values is not None:
            values.update(self._values)
        else:  # this peer caught up, and what it computed belongs to an older step
            values.clear()

    def skip(self, learner: Learner, session: Session) -> int:
        """The batch is left out, and the swarm's step and schedule stay where they are."""
        self._drop_gradients(learner)
        self._values = None
        return session.step

    def abandon(self, learner: Learner) -> None:
        self._drop_gradients(learner)
        if self._peer is not None:
            with self._replica.lock:
                self._replica.sound = False

    def _drop_gradients(self, learner: Learner) -> None:
        super().abandon(learner)

    def close(self) -> None:
        peer, self._peer = self._peer, None
        with self._undo:
            if peer is not None and self._session.finished:
                with contextlib.suppress(Interrupted, HelperLost):
                    peer.serve_stragglers()
