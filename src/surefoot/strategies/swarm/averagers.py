"""hivemind's averagers, with rounds that only peers at one step can share."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, AsyncIterator  # noqa: UP035  (hivemind knows a stream by typing's)

import torch
from hivemind.averaging import DecentralizedAverager
from hivemind.averaging.key_manager import GroupKeyManager
from hivemind.compression import deserialize_torch_tensor
from hivemind.optim.grad_averager import GradientAverager
from hivemind.optim.state_averager import TrainingStateAverager
from hivemind.p2p import P2PContext, PeerID
from hivemind.proto.averaging_pb2 import (
    DownloadData,
    DownloadRequest,
    JoinRequest,
    MessageFromLeader,
)
from hivemind.utils import MPFuture
from hivemind.utils.asyncio import aiter_with_timeout
from hivemind.utils.streaming import combine_from_streaming
from torch import Tensor

from surefoot.errors import TrainingError
from surefoot.strategies.swarm import helpers
from surefoot.strategies.swarm.node import Node, signed
from surefoot.strategies.swarm.outliers import outliers

_CHUNK_BYTES = 1 << 26


def abandon(control: Any) -> None:
    """Give up a round that has not found its group."""
    # hivemind wakes the helper first and marks the round as cancelled second. A helper that looks
    # in between searches on until the timeout, and keeps this peer out of every round meanwhile.
    MPFuture.cancel(control)
    control.cancel()


class _MeetingPlace(GroupKeyManager):
    """The key under which the peers of one round find each other."""

    pause = 0.0

    async def get_averagers(self, *args: Any, **kwargs: Any) -> Any:
        # hivemind asks again as soon as it has an answer, which takes a whole core.
        await asyncio.sleep(self.pause)
        self.pause = min(0.25, 0.02 + 1.5 * self.pause)
        return await super().get_averagers(*args, **kwargs)

    async def update_key_on_group_assembled(self, *args: Any) -> None:
        """The key stays."""


class _Rounds(DecentralizedAverager):
    node: Node
    sockets: str
    _members: tuple[bytes, ...] = ()

    def begin_round(self, key: int, *, size: int, least: int, weight: float, **notes: Any) -> Any:
        """Average with those who give the same key, as soon as `size` peers are there.

        After the matchmaking time, `least` will do. The result has each member's notes.
        """
        return DecentralizedAverager.step(
            self,
            gather={"key": key, "size": size, "least": least, **notes},
            weight=weight,
            timeout=self.node.options.timeout,
            allow_retries=False,  # a second try would start from half-averaged tensors
            wait=False,
        )

    def run_in_background(self, *args: Any, **kwargs: Any) -> None:
        # hivemind's own makes this process ignore Ctrl-C from then on.
        if error := self.node.launch(self):
            raise TrainingError(f"hivemind's averager did not start: {error}")

    def shutdown(self) -> None:
        """End the thread that serves the state. The node ends the process."""
        self._inner_pipe.send(("_SHUTDOWN", None))

    # In the helper process

    def run(self) -> None:
        helpers.become_helper(self.sockets)
        super().run()

    async def _step(self, *, step: Any, future_for_init: Any) -> None:
        asked = self.serializer.loads(self.serializer.loads(step.data_for_gather)[-1])
        matchmaking = self._matchmaking
        matchmaking.target_group_size, matchmaking.min_group_size = asked["size"], asked["least"]
        bits = f"{asked['key']:b}"
        matchmaking.group_key_manager = _MeetingPlace(self.dht, self.prefix, bits, None)
        await super()._step(step=step, future_for_init=future_for_init)

    async def rpc_join_group(
        self, request: JoinRequest, context: P2PContext
    ) -> AsyncIterator[MessageFromLeader]:
        if await self._admits(context.remote_id):
            async for message in super().rpc_join_group(request, context):
                yield message

    async def rpc_download_state(
        self, request: DownloadRequest, context: P2PContext
    ) -> AsyncIterator[DownloadData]:
        if await self._admits(context.remote_id):
            async for message in super().rpc_download_state(request, context):
                yield message

    async def _admits(self, peer_id: PeerID) -> bool:
        """libp2p has proved the caller's id. Only a member can have put that id in the DHT."""
        if self.node.options.invitation is None or peer_id.to_bytes() in self._members:
            return True
        found = await self.dht.get(self.node.members_key, latest=True, return_future=True)
        self._members = (*signed(found and found.value).values(),)
        return peer_id.to_bytes() in self._members

    async def _declare_for_download_periodically(self) -> None:
        """Progress records already say who has which state."""


class Gradients(_Rounds, GradientAverager):
    def __init__(self, node: Node, **options: Any) -> None:
        self.node = node
        super().__init__(allow_state_sharing=False, **options)

    async def _aggregate_with_group(self, group_info: Any, *, weight: float, **others: Any) -> Any:
        """An outlier takes part with no weight, so it still gets the others' mean."""
        notes = (self.serializer.loads(each)[-1] for each in group_info.gathered)
        said = dict(zip(group_info.peer_ids, map(self.serializer.loads, notes), strict=True))
        if self.peer_id in outliers(said):
            weight = 0.0
            # The mean comes back as a difference from this, which its size would swamp.
            with self.get_tensors() as (shared,):
                shared.zero_()
        return await super()._aggregate_with_group(group_info, weight=weight, **others)


class States(_Rounds, TrainingStateAverager):
    """Averages weights, and serves and fetches whole states."""

    def __init__(self, node: Node, pack: Callable[[], tuple[str, Tensor]], **options: Any) -> None:
        self.node, self._pack = node, pack
        super().__init__(initialize_optimizer=False, **options)

    def get_current_state(self) -> tuple[str, tuple[Tensor, ...]]:
        header, data = self._pack()
        return header, data.split(_CHUNK_BYTES)

    def fetch(self, peer_id: bytes) -> tuple[Any, Tensor] | None:
        """What one peer sends before it ends, stalls or dies. It may be cut short."""
        future = MPFuture()
        self._outer_pipe.send(("_fetch", [peer_id, future], {}))
        self.node.wait(future)
        return future.result()

    async def _fetch(self, peer_id: bytes, future: Any) -> None:
        # hivemind's own picks the peer itself, and can join one's header to another's tensors.
        received = None
        with contextlib.suppress(Exception, asyncio.CancelledError):
            stub = self.get_stub(self._p2p, PeerID(peer_id), namespace=self.prefix)
            silence = self.node.options.silence
            stream = await asyncio.wait_for(stub.rpc_download_state(DownloadRequest()), silence)
            header = None
            chunks: list[list[Any]] = []
            async for message in aiter_with_timeout(stream, silence):
                if message.metadata:
                    header = self.serializer.loads(message.metadata)
                if message.tensor_part.dtype:  # the first part of a tensor
                    chunks.append([])
                chunks[-1].append(message.tensor_part)
            tensors = []
            while chunks:
                tensors.append(deserialize_torch_tensor(combine_from_streaming(chunks.pop(0))))
            received = header, torch.cat(tensors).share_memory_()
        future.set_result(received)
