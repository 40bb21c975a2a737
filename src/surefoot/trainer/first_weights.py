"""`init_from`: the weights that a run begins with."""

import logging
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from torch import nn

from surefoot.convert.weights import matching
from surefoot.errors import SurefootError
from surefoot.state import modules
from surefoot.state.tensors import Stored, raw
from surefoot.storage.content import checksum
from surefoot.strategies.base import Strategy
from surefoot.strategies.values import Job

log = logging.getLogger("surefoot")

_SAMPLED = 1024


def materialise_from(
    source: Any, strategy: Strategy, module: nn.Module, job: Job
) -> tuple[Callable[..., Any], str]:
    """`strategy.materialise` with the weights of `source`. Also gives their checksum."""
    with matching(job.model, source, group=strategy.topology.world) as found:
        samples = {key: _sample(value) for key, value in found.values.items()}
        _refuse_untied(job.model, samples)
        wrapped = strategy.materialise(module, replace(job, loaded=found.match.loaded))
        found.load()  # after sharding, so that each process reads only its own part
    match = found.match
    if strategy.topology.writes and (match.missing or match.mismatched or match.unused):
        log.warning("init_from does not fit the model exactly: %s", match)
    return wrapped, checksum(repr(sorted(samples.items())).encode())


def _sample(value: Stored) -> str:
    """Of its first elements: enough to tell weights apart, wherever their files have moved."""
    first = replace(value, shape=(min(_SAMPLED, math.prod(value.shape)),))
    return checksum(raw(first.read()))


def _refuse_untied(model: nn.Module, samples: dict[str, str]) -> None:
    first_key: dict[int, str] = {}
    live = modules.capture(model)
    for key in samples:
        other = first_key.setdefault(id(live[key]), key)
        if samples[other] != samples[key]:
            raise SurefootError(
                f"{other} and {key} are one tensor in the model, and differ in init_from. Build "
                "the model without that tie (in transformers, tie_word_embeddings=False)."
            )
