"""aten's operators for the devices: each checks its arguments as CUDA does, and runs on the CPU."""

import contextlib
import ctypes

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from pretend_cuda.devices import CPU, drawing_from, generators, host, index_of, relabel, start
from pretend_cuda.streams import Copy, current_stream

# These have no kernel for the CPU's own dispatch key.
_COMPOSITE = ("aten::convolution", "aten::convolution_backward", "aten::_fused_adamw_")
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}
_CPU_ARGUMENTS = {
    "index",
    "index_put",
    "index_put_",
    "_index_put_impl_",
    "_ctc_loss",
    "_ctc_loss_backward",
}
_MIXED = "Expected all tensors to be on the same device, but found at least two devices, {} and {}!"


def _kernel(op):
    name, schema = op._opname, op._schema
    written = [(i, a.name) for i, a in enumerate(schema.arguments) if a.is_write]
    # Python is handed a wrapped number as a plain one, which most operators do not take back.
    takes_numbers = torch._C._should_allow_numbers_as_tensors(name)
    wrapped = [i for i, a in enumerate(schema.arguments) if str(a.type) == "Tensor"]
    random = torch.Tag.nondeterministic_seeded in op.tags

    def run(*args, **kwargs):
        start()
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor)]
        device = next((t.device for t in tensors if t.is_cuda), None)
        if kwargs.get("device") is not None:
            device, kwargs["device"] = torch.device("cuda", index_of(kwargs["device"])), CPU
        for t in tensors:
            if t.device != device and not (t.is_cpu and (t.ndim == 0 or name in _CPU_ARGUMENTS)):
                raise RuntimeError(_MIXED.format(device, t.device) + f" (in {op})")
        if (own := kwargs.get("generator")) is not None and own not in generators:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        stream = current_stream(device)
        masked = name == "index" and any(t.dtype is torch.bool for t in tensors[1:])
        stream.synchronize() if name in _WAITING or masked else stream.order()
        aliases = {id(t): host(t) for t in tensors}
        a, k = tree_map_only(Tensor, lambda t: aliases[id(t)], (args, kwargs))
        a = [
            torch.tensor(x, dtype=torch.result_type(tensors[0], x), device=CPU)
            if i in wrapped and isinstance(x, int | float) and not takes_numbers
            else x
            for i, x in enumerate(a)
        ]
        with drawing_from(generators[device.index]) if random else contextlib.nullcontext():
            result = op(*a, **k)
        originals = {}
        for index, key in written:
            for t in tree_leaves(args[index] if index < len(args) else kwargs.get(key)):
                if isinstance(t, Tensor):
                    alias = aliases[id(t)]
                    originals[id(alias)] = t
                    if alias.shape != t.shape:  # an out= argument was resized
                        host(_resize(t, alias.shape)).copy_(alias.clone())

        def back(t):
            return originals[id(t)] if id(t) in originals else relabel(t, device)

        return tree_map_only(Tensor, back, result)

    return run


def _empty(make):
    def empty(*args, device=None, pin_memory=None, **kwargs):
        start()
        made = make(*args, device=CPU, **kwargs)
        ctypes.memset(made.data_ptr(), 0xFF, made.untyped_storage().nbytes())
        return relabel(made, torch.device("cuda", index_of(device)))

    return empty


def _copy(target, source, non_blocking=False):
    stream = current_stream((source if source.is_cuda else target).device)
    if non_blocking and target.is_cpu and target.is_pinned():
        stream.copies.append(Copy(target, source))
        return target
    if target.is_cpu or (source.is_cpu and not non_blocking):
        stream.synchronize()
    stream.order()
    host(target).copy_(host(source))
    return target


def _set(tensor, storage, offset=0, size=None, stride=()):
    size = [storage.nbytes() // tensor.element_size()] if size is None else size
    stride = stride or torch.empty(size, device="meta").stride()
    torch.ops.pretend.set_view(tensor, storage, offset, size, stride)
    return tensor


def _resize(tensor, size, memory_format=None):
    like, storage = torch.empty(size, dtype=tensor.dtype, device="meta"), tensor.untyped_storage()
    needed = like.nbytes + tensor.storage_offset() * tensor.element_size()
    if needed > storage.nbytes():
        storage.resize_(needed)
    return _set(tensor, storage, tensor.storage_offset(), size)


def _resize_storage(storage, size, usual=torch.UntypedStorage.resize_):
    if storage.device.type != "cuda":
        return usual(storage, size)
    torch.ops.pretend.resize_storage(storage._cdata, size)
    return storage


def _clone_storage(storage, usual=torch.UntypedStorage.clone):
    if storage.device.type != "cuda":
        return usual(storage)
    return (
        _set(torch.empty(0, dtype=torch.uint8, device=storage.device), storage)
        .clone()
        .untyped_storage()
    )


_SPECIAL = {
    "empty.memory_format": _empty(torch.ops.aten.empty.memory_format),
    "empty_strided": _empty(torch.ops.aten.empty_strided.default),
    "copy_": _copy,
    "resize_": _resize,
    "set_.source_Storage": _set,
    "set_.source_Storage_storage_offset": _set,
    "set_.source_Tensor": lambda t, s: _set(
        t, s.untyped_storage(), s.storage_offset(), s.shape, s.stride()
    ),
    "_use_cudnn_ctc_loss": lambda *_: False,
    "_use_cudnn_ctc_loss.Tensor": lambda *_: False,
    "_use_miopen_ctc_loss": lambda *_: False,
    "_use_miopen_ctc_loss.Tensor": lambda *_: False,
}
_library = torch.library.Library("aten", "IMPL")


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for name, function in _SPECIAL.items():
        _library.impl(name, function, "CUDA")
    for name in torch._C._dispatch_get_all_op_names():
        on_cpu = name.startswith("aten::") and (has_kernel(name, "CPU") or name in _COMPOSITE)
        if on_cpu and not has_kernel(name, "CUDA"):
            packet, _, overload = name.removeprefix("aten::").partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            _library.impl(name, _kernel(op), "CUDA")
    Tensor.record_stream = lambda tensor, stream: None  # memory is never reused early here
    torch.UntypedStorage.resize_, torch.UntypedStorage.clone = _resize_storage, _clone_storage
