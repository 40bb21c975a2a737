"""`init_from`: a new run starts from other weights, and keeps what gives them their meaning."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

import surefoot
from surefoot import recipes
from surefoot.recipes import adapters
from surefoot.recipes.job import Job, S
from surefoot.toolkit import holds_run, read_weights, redacted, without_redacted

log = logging.getLogger("surefoot")

# What fine-tuning adds to a pretrained model. A pretraining head is meant to be left behind.
_TRAINED_ON_TOP = re.compile(r"(^|\.)(lora_\w+|classifier|score)\.|^head\.")


class Source:
    """A run folder, an export, or any checkpoint that can be imported. `setting` named it."""

    def __init__(
        self,
        path: str,
        setting: str = "init_from",
        *,
        partial: bool = False,
        alpha: float | None = None,
    ) -> None:
        """`alpha` is the user's own lora.alpha, for adapters that do not state theirs."""
        self.alpha = alpha
        self.path, self.setting, self.partial = os.path.expanduser(path), setting, partial

    def __str__(self) -> str:
        return f"{self.setting}={redacted(self.path)}"

    @classmethod
    def of(cls, job: Job[Any]) -> "Source | None":
        """None also on a resume, which has its own weights and needs the source no more."""
        if not job.settings.init_from or job.stored:
            return None
        lora = getattr(job.settings, "lora", None)
        alpha = lora.alpha if lora and "alpha" in lora.model_fields_set else None
        return cls(job.settings.init_from, partial=job.settings.init_partial, alpha=alpha)

    def refuse_loss(self, why: str) -> None:
        """Stop a start that would lose what the source has learned, unless the user allows it."""
        if not self.partial:
            raise surefoot.SurefootError(
                f"{self} {why}. Use the settings and labels that it was trained with, or add "
                "init_partial=true to start from the rest of it."
            )

    @cached_property
    def _status(self) -> dict[str, Any]:
        return surefoot.status(self.path) if holds_run(self.path) else {}

    @cached_property
    def notes(self) -> dict[str, Any]:
        """What surefoot wrote into an exported file beside the weights."""
        path = os.path.join(self.path, "model.safetensors")
        unreadable = contextlib.suppress(OSError, ValueError, KeyError, TypeError, SafetensorError)
        with unreadable, safe_open(path if os.path.isdir(self.path) else self.path, "pt") as file:
            return dict(json.loads(file.metadata()["surefoot"]))
        return {}

    def extra(self, recipe: str) -> dict[str, Any]:
        """What the recipe stored with the source, if that is one of its runs or exports."""
        extra = self._status.get("extra") or self.notes
        if extra.get("recipe") != recipe:
            return {}
        return extra | {"settings": without_redacted(extra["settings"])}

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """Under a plain model's keys. A run's LoRA is added in here, and a PEFT file's later."""
        weights = read_weights(self.path)
        for recipe in recipes.RECIPES:
            if self.extra(recipe).get("settings", {}).get("lora", {}).get("rank"):
                return recipes.load(recipe, "export").plain(self.path, weights).state_dict()
        return adapters.without_wrapping(weights)

    def load_into(self, model: nn.Module, *, grown: Collection[str] = ()) -> None:
        """Load the weights that fit, and say which did not.

        The tensors with the keys `grown` may have gained rows at their end, for new tokens.
        """
        weights, own = dict(self.weights), model.state_dict()
        try:
            weights = adapters.added_in(weights, model, self.path, self.alpha)
        except ValueError as error:
            self.refuse_loss(f"has LoRA adapters that cannot be added in: {error}")
        for key in grown:
            if key in weights and weights[key].shape[1:] == own[key].shape[1:]:
                weights[key] = torch.cat([weights[key], own[key][len(weights[key]) :]])
        try:
            report = surefoot.load_matching(model, weights)
        except surefoot.SurefootError as error:
            raise surefoot.SurefootError(f"{self}: {error}") from None
        if lost := [*report.mismatched, *filter(_TRAINED_ON_TOP.search, report.unused)]:
            listed = ", ".join(lost[:4]) + ", ..." * (len(lost) > 4)
            self.refuse_loss(f"has {len(lost)} trained weights that do not fit the model: {listed}")
        log.info("%s: loaded %d weights.", self, len(report.loaded))
        for kind in ("missing", "unused", "mismatched"):
            if keys := getattr(report, kind):
                log.warning("%s: %d %s: %s", self.setting, len(keys), kind, ", ".join(keys[:10]))
        best = (self._status.get("best") or {}).get("scores")
        if best and best[0][0] != self._status["step"]:
            log.info("Those are its last weights. For its best, use `surefoot branch --step best`.")


def inherit(job: Job[S], theirs: Mapping[str, Any], names: Sequence[str]) -> Job[S]:
    """`job` with these settings as the loaded weights had them, unless the user gave others."""
    settings = job.settings
    values = {name: theirs[name] for name in names if name in theirs}
    for name in [name for name in values if name in settings.model_fields_set]:
        if (value := values.pop(name)) != getattr(settings, name):
            log.warning(
                f"The loaded weights were trained with {name}={value}, so with "
                f"{name}={getattr(settings, name)} they do not predict what they did."
            )
    for name, value in values.items():
        if value != getattr(settings, name):
            log.info("Taking %s=%s from the loaded weights.", name, value)
    # As if the user had given them, so that the run stores them and a resume has them too.
    given = {name: getattr(settings, name) for name in settings.model_fields_set}
    return replace(job, settings=type(settings).model_validate(given | values))


def extended(old: Sequence[str], needed: Sequence[str]) -> list[str]:
    """A vocabulary in which every old token keeps its number."""
    known = set(old)
    return [*old, *(token for token in needed if token not in known)]
