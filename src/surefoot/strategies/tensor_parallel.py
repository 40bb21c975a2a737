"""Splitting linear layers over processes, by a plan in the words that transformers uses."""

from collections.abc import Callable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from surefoot.arguments import choice
from surefoot.engines.fsdp import is_split
from surefoot.errors import SurefootError

_SPLITS: dict[str, Callable[[], Any]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": partial(ColwiseParallel, output_layouts=Replicate()),
    "rowwise_split_input": partial(RowwiseParallel, input_layouts=Replicate()),
}
# A whole layer between a colwise and a rowwise one, such as a norm of each head.
_SUMMED = "replicated_with_grad_allreduce"
# Left whole, which computes the same. FSDP shards them all the same.
_WHOLE = ("embedding_rowwise", "embedding_colwise", "replicate")


def styles(model: nn.Module, plan: Mapping[str, str] | None, size: int) -> dict[nn.Module, str]:
    """How each module is to be split, or an error if the model cannot be."""
    named, found = dict(model.named_modules()), {}
    given, unchecked = plan or {}, []
    for pattern, style in (*_own_plan(model, size).items(), *given.items()):
        choice(f"The tensor-parallel style of {pattern}", style, (*_SPLITS, _SUMMED, *_WHOLE))
        names = [name for name in named if fnmatchcase(name, pattern)]
        if pattern in given and not names:
            raise SurefootError(
                f"The plan names {pattern!r}, which matches no module. Use the names of "
                "model.named_modules(), with * for a block's number."
            )
        for name in names:
            if style in _SPLITS:
                _check_layer(model, name, style, size)
            found[named[name]] = style
            if pattern in given and style == "colwise":
                unchecked.append(name)
    for name in unchecked:
        _refuse_fused(model, name, found)
    if not _SPLITS.keys() & found.values():
        raise SurefootError(
            f"tensor={size} needs a plan, and {type(model).__name__} has none. Add one to the "
            'strategy, as in "plan": {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.'
        )
    return found


def _own_plan(model: nn.Module, size: int) -> dict[str, str]:
    """The plans of the transformers models within `model`."""
    plan: dict[str, str] = {}
    for name, module in model.named_modules():
        config = getattr(module, "config", None)
        own = getattr(config, "base_model_tp_plan", None)
        if not own or getattr(module, "base_model", None) is not module:
            continue
        for field in ("num_attention_heads", "num_key_value_heads"):
            if (heads := getattr(config, field, None)) and heads % size:
                raise SurefootError(
                    f"tensor={size} does not divide the model's {heads} heads ({field}). "
                    "Choose a number that does."
                )
        plan |= {f"{name}.{pattern}".lstrip("."): style for pattern, style in own.items()}
    return plan


def _check_layer(model: nn.Module, name: str, style: str, size: int) -> None:
    layer = model.get_submodule(name)
    if not isinstance(layer, nn.Linear):
        raise SurefootError(
            f"{name} is a {type(layer).__module__}.{type(layer).__name__}, and only an nn.Linear "
            f"can be split {style}. Leave it out of the plan, or leave tensor out."
        )
    features = layer.out_features if style.startswith("colwise") else layer.in_features
    if features % size:
        raise SurefootError(
            f"tensor={size} does not divide the {features} features of {name}. "
            "Choose a number that does."
        )
    if sum(p is layer.weight for _, p in model.named_parameters(remove_duplicate=False)) > 1:
        raise SurefootError(f"{name} shares its weight, so it cannot be split. Leave it out.")


def _refuse_fused(model: nn.Module, name: str, found: Mapping[nn.Module, str]) -> None:
    """Cut in two, a layer that gives a gate and then its values would give one process each."""
    layer: Any = model.get_submodule(name)
    siblings: Any = model.get_submodule(name.rpartition(".")[0]).children()
    taken = [each.in_features for each in siblings if found.get(each) == "rowwise"]
    if taken and layer.out_features > max(taken):
        raise SurefootError(
            f"{name} gives {layer.out_features} features, and the rowwise layer after it takes "
            f"{max(taken)}. If it is several layers in one, colwise would part them wrongly. Use "
            "colwise_gather_output for it, and rowwise_split_input for the other."
        )


class TensorParallel:
    def __init__(self, found: Mapping[nn.Module, str], mesh: DeviceMesh) -> None:
        self._styles, self._mesh = dict(found), mesh
        self._summed = [module for module, style in found.items() if style == _SUMMED]
        self._shared_states: list[tuple[torch.Generator, torch.Tensor]] = []

    def split(self, unit: nn.Module) -> None:
        """Split the layers within `unit` that are still whole."""
        for parent in list(unit.modules()):
            for layer in parent.children():
                style = self._styles.pop(layer, "")
                if style in _SPLITS:
                    # Every process holds the same values already, so none has to send them.
                    parallelize_module(layer, self._mesh, _SPLITS[style](), src_data_rank=None)
                if style == "colwise":
                    layer.register_forward_hook(self._draw_apart)
                elif style == "rowwise":
                    layer.register_forward_pre_hook(self._draw_together)
                    # Recomputation leaves by an exception, as soon as it has what it needs.
                    parent.register_forward_hook(self._draw_together, always_call=True)

    # The processes draw the same random numbers, as they must for the activations that each holds
    # whole. From a colwise layer to a rowwise one each holds other heads, which need other masks.

    @torch.compiler.disable
    def _draw_apart(self, layer: nn.Module, inputs: Any, output: torch.Tensor) -> None:
        if self._shared_states:
            return
        generators = [torch.default_generator]
        if output.is_cuda:
            generators.append(torch.cuda.default_generators[output.device.index])
        seed = int(torch.randint(2**62, (), device="cpu")) + self._mesh.get_local_rank()
        for generator in generators:
            self._shared_states.append((generator, generator.get_state()))
            generator.manual_seed(seed)

    @torch.compiler.disable
    def _draw_together(self, *_: Any) -> None:
        while self._shared_states:
            generator, state = self._shared_states.pop()
            generator.set_state(state)

    def finish_sum(self, parameters: Sequence[nn.Parameter]) -> list[bool]:
        """Add up the gradients of whole layers that saw only each process's own heads.

        Says which other whole parameters have gradients that differ, and so needed that too.
        """
        summed = {p for module in self._summed for p in module.parameters()}
        norms = torch.zeros(len(parameters), device=self._mesh.device_type)
        for index, parameter in enumerate(parameters):
            if (grad := parameter.grad) is not None and not is_split(grad):
                local = grad.to_local() if isinstance(grad, DTensor) else grad
                if parameter in summed:
                    dist.all_reduce(local, group=self._mesh.get_group())
                norms[index] = torch.linalg.vector_norm(local)
        largest = norms.clone()
        dist.all_reduce(largest, dist.ReduceOp.MAX, self._mesh.get_group())
        # Not exactly, as GPU kernels need not repeat. What is not finite is for the guard.
        return (largest.isfinite() & (norms < 0.99 * largest)).tolist()
