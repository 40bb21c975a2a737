"""Every random number comes from (seed, step, index, purpose). Part of the plan's format."""

import os
import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)

_32_BITS = 2**32 - 1
_64_BITS = 2**64 - 1
_pack = struct.Struct("<QqqB").pack
_FLASH_ATTENTION = "FLASH_ATTENTION_DETERMINISTIC"
"""transformers passes it on to the flash-attn package, which torch's own mode does not reach."""
_HAS_CUDA = torch.backends.cuda.is_built()
_HAS_MPS = torch.backends.mps.is_available()


class Purpose(IntEnum):
    """What the numbers are for. The values are part of the format: add, but never renumber."""

    BUILD = 0
    LOAD = 1
    COMPUTE = 2
    BETWEEN = 3
    EVALUATE = 4
    ORDER = 5
    SAMPLE = 6
    SET_EPOCH = 7
    WORKER = 8
    STREAM = 9


def derive(seed: int, step: int, index: int, purpose: Purpose) -> int:
    """A 64-bit key that depends on all four values."""
    return xxh3_128_intdigest(_pack(seed & _64_BITS, step, index, purpose)) & _64_BITS


def reseed(seed: int, step: int, index: int, purpose: Purpose) -> None:
    """Seed the global generators of torch, NumPy and `random`."""
    key = xxh3_128_intdigest(_pack(seed & _64_BITS, step, index, purpose))
    # All three are Mersenne twisters, so equal seeds would tie their draws together. They are
    # seeded directly because `torch.manual_seed` takes 25 times as long as all this.
    low = key & _64_BITS
    torch.default_generator.manual_seed(low)
    np.random.seed((key >> 64) & _32_BITS)
    random.seed(key >> 96)
    if _HAS_CUDA and torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.manual_seed(low)
    elif _HAS_CUDA and purpose is Purpose.BUILD and torch.cuda.is_available():
        torch.cuda.manual_seed_all(low)  # Takes effect if building is what starts CUDA.
    if _HAS_MPS:
        torch.mps.manual_seed(low)


@contextmanager
def undisturbed() -> Iterator[None]:
    """Put the global generators back afterwards, whatever is seeded or drawn meanwhile."""
    generators = [torch.default_generator]
    if torch.cuda.is_initialized():
        generators += torch.cuda.default_generators
    states = [generator.get_state() for generator in generators]
    of_numpy, of_python = np.random.get_state(), random.getstate()
    of_mps = torch.mps.get_rng_state() if _HAS_MPS else None
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        np.random.set_state(of_numpy)
        random.setstate(of_python)
        if of_mps is not None:
            torch.mps.set_rng_state(of_mps)


def global_states() -> list[object]:
    """The states of the global generators on the CPU, to compare with later ones."""
    _, words, *place = np.random.get_state()
    of_torch = torch.get_rng_state().numpy().tobytes()
    return [of_torch, np.asarray(words).tobytes(), place, random.getstate()]


def reseed_in_epoch(seed: int, epoch: int, number: int, index: int, purpose: Purpose) -> None:
    """Seed by the place in the data, which a worker knows before the step has a number."""
    reseed(seed, number, epoch << 32 | index, purpose)


def make_libraries_repeat() -> None:
    """cuBLAS and NCCL read these once, as they start, so call it as early as can be."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    os.environ.setdefault("NCCL_ALGO", "^NVLS")  # sums inside an NVSwitch have no fixed order


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    make_libraries_repeat()
    flash = os.environ.get(_FLASH_ATTENTION)
    os.environ[_FLASH_ATTENTION] = "1"
    enabled = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    benchmark = torch.backends.cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warn_only)
        torch.backends.cudnn.benchmark = benchmark
        os.environ.pop(_FLASH_ATTENTION, None)
        os.environ.update({} if flash is None else {_FLASH_ATTENTION: flash})


def generator_state(generator: Any) -> Any:
    """Of any of the `GENERATORS`."""
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        version, words, gauss = state
        generator.setstate((version, tuple(map(int, words)), gauss))
    else:
        generator.set_state(state)
