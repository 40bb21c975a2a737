"""Every random number comes from (seed, step, index, purpose). Part of the plan's format."""

import random
import struct
from enum import IntEnum

import numpy as np
import torch
from xxhash import xxh3_128_intdigest

_32_BITS = 2**32 - 1
_64_BITS = 2**64 - 1
_pack = struct.Struct("<QqqB").pack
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
    if torch.cuda.is_initialized():
        for generator in torch.cuda.default_generators:
            generator.manual_seed(low)
    elif purpose is Purpose.BUILD and torch.cuda.is_available():
        torch.cuda.manual_seed_all(low)  # Takes effect if building is what starts CUDA.
    if _HAS_MPS:
        torch.mps.manual_seed(low)


def reseed_in_epoch(seed: int, epoch: int, number: int, index: int, purpose: Purpose) -> None:
    """Seed by the place in the data, which a worker knows before the step has a number."""
    reseed(seed, number, epoch << 32 | index, purpose)
