"""One DeepSpeed engine, from taking a whole model to giving it back whole.

With `layout.py` and `hosting.py`, this is all that reads the engine's inner fields.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from surefoot import _torch
from surefoot.engines.deepspeed import layout
from surefoot.engines.deepspeed.hosting import Marks, hosted, overriding
from surefoot.errors import SurefootError, TrainingError
from surefoot.group import Group
from surefoot.state.tensors import Shard, held


class Zero:
    def __init__(
        self, root: nn.Module, optimizer: Optimizer, group: Group, device: torch.device
    ) -> None:
        self.optimizer = optimizer
        self.members = [list(each["params"]) for each in optimizer.param_groups]
        """The optimizer's parameters by group, before ZeRO puts partitions in their place."""
        self.partitions: list[layout.Partition] = []
        self.shared = False
        """Whether the model is whole, and the optimizer updates that very memory."""
        self.stale = False
        """Whether the partitions have changed behind the copies that the model computes with."""
        self._root, self._group, self._device = root, group, device
        self._kinds = {p: (p.shape, p.dtype) for p in root.parameters()}
        self._places: dict[Tensor, tuple[layout.Span, Tensor]] = {}
        self._originals: dict[Tensor, Tensor] = {}
        self._undo = ExitStack()

    def start(self, deepspeed: Any, config: dict[str, Any]) -> None:
        self.stage = config["zero_optimization"]["stage"]
        for parameter in self._kinds:
            parameter.data = parameter.data.contiguous()
            self._originals[parameter] = parameter.data.cpu()
        self._undo.enter_context(hosted(deepspeed, self._device))
        marks = Marks(self._root)
        self._undo.callback(marks.remove)
        self._undo.callback(self._give_optimizer_back)
        try:
            self.engine, zero, *_ = deepspeed.initialize(
                model=self._root, optimizer=self.optimizer, config=config
            )
        except (AssertionError, ValueError, NotImplementedError) as error:
            raise SurefootError(f"DeepSpeed refused its config or the model: {error}") from error
        finally:
            marks.note()
        self._undo.callback(self.engine.destroy)
        # It builds Adagrad anew, while the schedule and the checkpoints hold ours.
        self.optimizer.state, zero.optimizer = zero.optimizer.state, self.optimizer
        self._zero = zero
        self._offloaded = zero.offload_optimizer if self.stage == 3 else zero.cpu_offload
        self._map(deepspeed.__version__)

    def _map(self, version: str) -> None:
        zero, rank = self._zero, self._group.rank
        self.partitions = (layout.by_parameter if self.stage == 3 else layout.by_group)(zero, rank)
        for partition in self.partitions:
            self._places |= {p: (span, partition.weights) for p, span in partition.spans.items()}

        def adopt_originals() -> None:
            for parameter, (span, weights) in self._places.items():
                original, shard = self._originals[parameter], span.of(weights)
                for start, part in shard.parts:
                    wanted = original.view(-1)[start : start + len(part)]
                    found, wanted = (each.to("cpu", parameter.dtype) for each in (part, wanted))
                    if not torch.equal(found.view(torch.uint8), wanted.view(torch.uint8)):
                        raise SurefootError(
                            f"DeepSpeed {version} lays out its partitions in a way that surefoot "
                            'does not know. In a checkout, run: pip install ".[deepspeed]"'
                        )
                # It rounds the weights to 16 bits before it makes their float32 copies.
                held(original).read_into(shard)

        self._group.each(adopt_originals)
        if self.stage < 3 and not self._offloaded and zero.dtype == torch.float32:
            # One copy fewer, and what a callback does to the weights is kept, as in other engines.
            copies = zip(self.partitions, zero.parallel_partitioned_bit16_groups, strict=True)
            for partition, parts in copies:
                partition.weights.data = parts[rank].data
            zero._link_all_hp_params()
            self.shared = True
        self._versions = {} if self.shared else {p: _torch.version(p) for p in self._places}

    # State

    def check_untouched(self) -> None:
        if any(_torch.version(p) != version for p, version in self._versions.items()):
            raise SurefootError(
                "The model's weights were changed in place, by a callback or by the model itself. "
                "DeepSpeed updates a copy of its own, and would undo that. Use stage 1 or 2 with "
                'float32 weights and no offloading, or strategy="ddp".'
            )

    def shard(self, parameter: Any) -> Shard | None:
        """This process's part of a parameter. None for a frozen one that every process has."""
        if parameter in self._places:
            span, weights = self._places[parameter]
            return span.of(weights)
        if self.stage < 3:
            return None
        span = layout.own_span(parameter, self._group.rank)
        return replace(span.of(parameter.ds_tensor), frozen=True)

    def refresh(self) -> None:
        """After a restore, have the model compute with the partitions. All processes call this."""
        if not self.stale:
            return
        self.stale = False
        if self.stage < 3:
            self._zero.update_lp_params()
            return
        self._zero.empty_partition_cache()
        for index in range(len(self.partitions)):
            self._zero._reassign_or_swap_out_partitioned_parameters(index)
        self._zero.invalidate_secondary_tensor()

    def drop_moments(self) -> None:
        """Free the optimizer's state, into which stages 1 and 2 keep views of their own."""
        self.optimizer.state.clear()
        if self.stage < 3:
            self._zero._link_all_hp_params()
            self._zero._hp_optimizer_states_linked = False

    @contextmanager
    def holding(self, members: list[list[Any]]) -> Iterator[Optimizer]:
        """The optimizer, with these as its groups' parameters."""
        before = [each["params"] for each in self.optimizer.param_groups]
        self._hold(members)
        try:
            yield self.optimizer
        finally:
            self._hold(before)

    def _hold(self, members: list[list[Any]]) -> None:
        for each, parameters in zip(self.optimizer.param_groups, members, strict=False):
            each["params"] = parameters

    # Steps

    def backward(self, loss: Tensor) -> None:
        try:
            self.engine.backward(loss.reshape(()))
        except RuntimeError as error:
            if self.stage < 3 or not ("invalid gradient" in str(error) and "[0]" in str(error)):
                raise
            raise SurefootError(
                "The loss used a parameter while it was partitioned, and so empty. At stage 3, "
                "reach parameters by attribute, as in model.head.weight, and not through "
                "parameters() or a reference kept earlier. Or use stage 2."
            ) from error

    def gradients(self) -> list[Tensor]:
        """This process's part of the mean gradient over processes, after the last backward pass."""
        if not self._offloaded:
            return [g for each in self._zero.averaged_gradients.values() for g in each if g.numel()]
        if self._device.type == "cuda":
            torch.cuda.synchronize()  # they are still being copied to the host
        return [each.weights.grad for each in self.partitions if each.weights.grad is not None]

    def step(self, factor: float) -> None:
        """Apply the mean gradient times `factor`."""
        # It divides by its loss scale in float32, where our own product would round to 16 bits.
        with overriding(vars(self._zero), custom_loss_scaler=True, external_loss_scale=1 / factor):
            self.engine.step()
        self._originals.clear()
        if self._zero.overflow:
            raise TrainingError(
                "The gradients are finite, but too large for DeepSpeed to take their norm, so it "
                "dropped the step. Scale the loss down, or lower the learning rate."
            )

    def drop_gradients(self) -> None:
        """It has no call for this, but its step does exactly that when it finds an overflow."""

        def overflow(*_: Any, **__: Any) -> None:
            self._zero.overflow = True

        check = "_overflow_check_and_loss_scale_update" if self.stage == 3 else "check_overflow"
        with overriding(vars(self._zero), check_grad_overflow=True, **{check: overflow}):
            self.engine.step()

    # Leaving

    def stop(self, *, together: bool) -> None:
        """Make the model plain and whole. After an error, processes are not `together`."""
        with self._undo:
            talk = bool(self.partitions) and (together or self._group.size == 1)
            if talk and self.stage == 3:
                self._zero.empty_partition_cache()
            self.optimizer.state.clear()  # room for the weights
            for parameter, (_, dtype) in self._kinds.items():
                whole = self._gathered(parameter) if talk else self._salvaged(parameter)
                parameter.data, parameter.grad = whole.to(self._device, dtype), None

    def _gathered(self, parameter: Tensor) -> Tensor:
        shard = self.shard(parameter)
        if shard is None:
            return parameter.data
        whole = torch.zeros(shard.shape, dtype=shard.dtype, device=self._device)
        for start, part in shard.parts:
            whole.view(-1)[start : start + len(part)] = part
        if self._group.size > 1 and whole.numel():
            dist.all_reduce(whole.view(-1).view(torch.uint8))  # as bytes, which keeps a -0.0
        return whole

    def _salvaged(self, parameter: nn.Parameter) -> Tensor:
        if parameter in self._originals:
            return self._originals[parameter]
        if self.stage < 3:
            return parameter.data.clone()
        # The rest is on processes that may be gone. Nobody must mistake this for the model.
        shape, dtype = self._kinds[parameter]
        return torch.full(shape, torch.nan if dtype.is_floating_point else 0, dtype=dtype)

    def _give_optimizer_back(self) -> None:
        self.optimizer.state.clear()
        self._hold(self.members)
