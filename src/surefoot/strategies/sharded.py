"""A model under FSDP2 whose processes need not run the same blocks.

FSDP matches collectives by their order alone. If one process skips a layer, or decodes one token
more, the others hang, or silently compute with another block's weights. So before each block the
processes say which one they want, and each helps to gather whatever any of them asked for.
"""

import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from surefoot import _torch
from surefoot.errors import SurefootError
from surefoot.group import Group
from surefoot.strategies.base import graph
from surefoot.strategies.blocks import repeated_blocks

_USED_WHILE_SHARDED = (
    "The loss reads a parameter of a repeated block without calling the block or one of its "
    "layers, and under fsdp it is then only a shard. Use "
    'strategy={"name": "fsdp", "blocks": False}, which gathers the whole model for each pass.'
)
# Autocast leaves these layers alone, and their kernels refuse bf16 weights beside fp32 values.
_NEED_FP32 = (_torch.RunningNorm, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU)


class _Root(nn.Module):
    """Runs a function of the model. FSDP sees the tensors it returns, and never the batch."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, work: Callable[[], list[Tensor]]) -> list[Tensor]:
        return work()


class Sharded:
    def __init__(
        self,
        model: nn.Module,
        group: Group,
        device: torch.device,
        shard: Callable[[nn.Module], None],
        *,
        blocks: bool,
    ) -> None:
        """`shard` calls `fully_shard` on one unit. `group` is those that share out a batch."""
        self.used: set[Tensor] = set()
        """The sharded parameters that this process has added a gradient to."""
        self.counts_use = True
        self._group, self._device = group, device
        self._blocks: list[Any] = _separable(model) if blocks else []
        self._root: Any = _Root(model)
        units: list[Any] = [*self._blocks, self._root]
        for unit in units:
            shard(unit)
        self._fills_unused = hasattr(self._root, "set_reduce_scatter_unused_params")
        if self._fills_unused:
            units[-1].set_reduce_scatter_unused_params(True)

        inside = {module for block in self._blocks for module in block.modules()}
        self._unseen = {block: _slots(block.modules()) for block in self._blocks}
        self._unseen[self._root] = _slots(m for m in self._root.modules() if m not in inside)
        self._shards = {shard for slots in self._unseen.values() for _, _, shard in slots}
        self._whole: list[Tensor] = []
        for index, block in enumerate(self._blocks):
            self._hook(index, block)
        for unit, earlier in zip(units, (self._root, *self._blocks), strict=True):
            # By default FSDP prefetches by the order of past calls, which differs by process.
            unit.set_modules_to_backward_prefetch([earlier])
        model.register_forward_pre_hook(self._before_model, prepend=True)
        self._in_forward = self._in_backward = False
        self._start_pass()

    def _hook(self, index: int, block: Any) -> None:
        def eager(hook: Any) -> Any:
            return torch.compiler.disable(lambda *arguments: hook(index, *arguments))

        block.register_forward_pre_hook(eager(self._before_block), prepend=True)
        block.register_forward_pre_hook(eager(self._in_block))
        block.register_forward_hook(eager(self._after_block))
        for layer in list(block.modules())[1:]:
            if next(layer.parameters(), None) is not None:
                layer.register_forward_pre_hook(partial(self._before_layer, index), prepend=True)

    def _start_pass(self) -> None:
        self._alike = True  # whether all processes have run the same blocks so far
        self._held: set[int] = set()
        self._outputs: dict[Any, int] = {}

    # The forward pass

    def run(self, work: Callable[[], Any]) -> Any:
        """Call `work`, which uses the model. `finish` or `backward` must follow."""
        results = []

        def inside() -> list[Tensor]:
            self._follow(self._root)
            results.append(work())
            return _tensors(getattr(results[0], "value", results[0]))

        self._in_forward = True
        try:
            self._root(inside)
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" in str(error):
                raise SurefootError(_USED_WHILE_SHARDED) from error
            raise
        finally:
            self._in_forward = False
        return results.pop()

    def _before_model(self, *_: Any) -> None:
        if not (self._in_forward or self._in_backward):
            raise SurefootError(
                "Under fsdp each process holds only a shard of the model, so it cannot be called "
                "directly. Use trainer.predict(data, function) on every process, or load "
                "surefoot.load_weights(folder) into a new model."
            )

    def _before_block(self, index: int, *_: Any) -> None:
        if self._in_forward:  # not when a checkpointed block runs again
            self._ask(index, "block")

    def _in_block(self, index: int, block: nn.Module, *_: Any) -> None:
        self._held.add(index)
        self._follow(block)

    def _after_block(self, index: int, block: nn.Module, inputs: Any, output: Any) -> None:
        self._held.discard(index)
        if self._in_forward:
            nodes = (tensor.grad_fn for tensor in _tensors(output))
            self._outputs.update({node: index for node in nodes if node is not None})

    @torch.compiler.disable
    def _before_layer(self, index: int, *_: Any) -> None:
        if self._in_forward and index not in self._held:  # called from outside its block
            self._ask(index, "layer")
            self._held.add(index)

    def _ask(self, index: int | None, kind: Any) -> bool:
        """One round: gather the blocks that any process wants. False if none wants one."""
        wishes = self._group.exchange([index, kind])
        self._alike &= kind != "layer" and all(wish == wishes[0] for wish in wishes)
        wanted = sorted({each for each, _ in wishes if each is not None})
        for each in () if self._alike else wanted:
            self._gather(each)
            if each != index and each not in self._held:
                self._blocks[each].reshard()
        return bool(wanted)

    def _gather(self, index: int) -> None:
        block = self._blocks[index]
        block.reshard()  # a process that still held it would not take part
        block.unshard()
        self._follow(block)

    def _follow(self, unit: nn.Module) -> None:
        """Watch a gathered unit's parameters. FSDP reuses these objects for every pass."""
        unseen = []
        for slot in self._unseen[unit]:
            owner, name, sharded = slot
            if sharded.requires_grad:
                self._whole.append(whole := _torch.parameter_table(owner)[name])
                whole.register_post_accumulate_grad_hook(partial(self._note_use, sharded))
            else:
                unseen.append(slot)
        self._unseen[unit] = unseen

    def _note_use(self, sharded: Tensor, whole: Tensor) -> None:
        if self.counts_use and whole.grad is not None:
            self.used.add(sharded)

    def finish(self) -> None:
        """End a pass without gradients, once every process has."""
        while self._blocks and self._ask(None, None):
            pass
        self._reshard()

    def _reshard(self) -> None:
        for index in self._held:
            self._blocks[index].reshard()
        self._root.reshard()
        self._start_pass()

    # The backward pass

    def backward(self, loss: Tensor | None) -> None:
        """Add the mean of the processes' gradients to the shards'. None has nothing to add."""
        nodes = set() if loss is None else graph(loss)
        leaves = {node.variable for node in nodes if hasattr(node, "variable")}
        if not self._shards.isdisjoint(leaves):
            raise SurefootError(_USED_WHILE_SHARDED)
        route = None if loss is None else self._route(nodes)
        while self._ask(None, route):
            pass
        self._in_backward = True
        if not self._alike:
            self._backward_alone(loss, leaves)
        elif loss is not None:
            self._fill_unused(leaves)
            loss.backward()
        self._in_backward = False
        self._reshard()

    def _route(self, nodes: set[Any]) -> int:
        """A digest of where the backward pass will gather and reduce blocks, in order."""
        stops = [n for n in nodes if n in self._outputs or "RegisterPostBackward" in n.name()]
        stops.sort(key=_torch.creation_order)
        return zlib.crc32(repr([self._outputs.get(node) for node in stops]).encode())

    def _backward_alone(self, loss: Tensor | None, leaves: set[Tensor]) -> None:
        """With the whole model gathered, the pass needs no collective. The sums follow it."""
        for index in range(len(self._blocks)):
            self._gather(index)
        self._fill_unused(leaves)
        if loss is not None:
            self._defer(True)
            loss.backward()
            self._defer(False)
        # An empty pass, at whose end FSDP reduces every unit in one order.
        nothing = torch.zeros((), device=self._device, requires_grad=True)
        self._root(lambda: [nothing * 1])[0].backward()

    def _defer(self, deferred: bool) -> None:
        self._root.set_requires_gradient_sync(not deferred)
        self._root.set_reshard_after_backward(not deferred)

    def _fill_unused(self, leaves: set[Tensor]) -> None:
        """Every process must send a gradient for each parameter. Older FSDPs do not see to it."""
        for whole in () if self._fills_unused else self._whole:
            if whole.requires_grad and whole not in leaves:
                whole.grad = torch.zeros_like(whole)


def _separable(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks that share no parameter with anything outside themselves."""

    def owners(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for each in module.modules() for p in each.parameters(recurse=False))

    blocks = repeated_blocks(model)
    everywhere = owners(model)
    within = Counter(parameter for block in blocks for parameter in block.parameters())
    return [
        block
        for block in blocks
        if all(everywhere[p] == n and within[p] == 1 for p, n in owners(block).items())
    ]


def _slots(modules: Any) -> list[tuple[Any, str, Tensor]]:
    owned = ((m, name, p) for m in modules for name, p in m.named_parameters(recurse=False))
    return list({p: (m, name, p) for m, name, p in owned if isinstance(p, DTensor)}.values())


def _tensors(value: Any) -> list[Tensor]:
    return [leaf for leaf in _torch.tree_leaves(value) if isinstance(leaf, Tensor)]


def gathering_policy(model: nn.Module, precision: str) -> MixedPrecisionPolicy:
    """Without this, autocast would keep a bf16 copy of every block until the backward pass."""
    if precision != "bf16" or any(p.dtype == torch.float64 for p in model.parameters()):
        return MixedPrecisionPolicy()
    for module in model.modules():
        if isinstance(module, _NEED_FP32):
            module.register_forward_pre_hook(_widen)
            module.register_forward_hook(_put_back, always_call=True)
    return MixedPrecisionPolicy(torch.bfloat16, torch.float32, cast_forward_inputs=False)


def _widen(module: nn.Module, *_: Any) -> None:
    # An ordinary attribute hides the parameter of the same name, and leaves FSDP's own in place.
    vars(module).update({name: p.float() for name, p in module.named_parameters(recurse=False)})


def _put_back(module: nn.Module, *_: Any) -> None:
    for name, _parameter in module.named_parameters(recurse=False):
        vars(module).pop(name, None)
