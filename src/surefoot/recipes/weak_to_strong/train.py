"""Weak model, its labels, a student for each loss, and the strong ceiling."""

import gc
import json
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor, nn

import surefoot
from surefoot.errors import need
from surefoot.recipes.job import Job, Outcome
from surefoot.recipes.warm import Source
from surefoot.recipes.weak_to_strong import results
from surefoot.recipes.weak_to_strong.data import Data, read
from surefoot.recipes.weak_to_strong.losses import Objective
from surefoot.recipes.weak_to_strong.model import (
    Backbone,
    CollateTokens,
    Probe,
    collate_features,
    for_fine_tuning,
)
from surefoot.recipes.weak_to_strong.settings import Role, Settings
from surefoot.recipes.weak_to_strong.stages import WEAK, Stage, plan, refuse_changes, stored_config
from surefoot.toolkit import JobFolder

log = logging.getLogger("surefoot")

Arrays = dict[str, np.ndarray]

_NEEDS = "a table of texts and their classes, or a folder with train, valid and test files"
_EXAMPLE = 'text,label\n"warm, funny and wise",positive\na dull two hours,negative'


def train(job: Job[Settings]) -> Outcome:
    job = job if job.stored else _with_loaded_pooling(job)
    settings = job.settings
    first = JobFolder(job.folder(WEAK)).extra() if job.stored else {}
    data = read(job.need_data(_NEEDS, example=_EXAMPLE), settings, first.get("classes", ()))
    if settings.results == "parquet":
        need("pyarrow", "weak-to-strong")
    stages = plan(settings)
    if not job.fresh:
        for stage in stages:
            refuse_changes(job.folder(stage.name), {"data": data.digest, **stage.config(settings)})
    # Both now, so that a mistyped strong model is not found after the weak one has trained.
    learners = {"weak": Learner(job, data, "weak"), "strong": Learner(job, data, "strong")}
    job.declare_stages([stage.name for stage in stages])

    logits: dict[str, Arrays] = {}
    for stage in stages:
        log.info("Stage %s: %s", stage.name, learners[stage.role].settings.model)
        if stage.student:
            labels = results.soft_labels(logits[WEAK]["labelled"])
        else:
            labels = data.one_hot(stage.part)
        logits[stage.name] = learners[stage.role].run(stage, labels)
        gc.collect()  # The next stage needs this one's memory.
    return results.outcome(stages, logits, data, settings.results)


def _with_loaded_pooling(job: Job[Settings]) -> Job[Settings]:
    """A head that another run of this recipe trained goes on reading the same tokens."""
    models = {}
    for role in ("weak", "strong"):
        own = getattr(job.settings, role)
        theirs = Source(own.init_from).extra(job.recipe).get("backbone") if own.init_from else None
        if theirs and own.pooling == "auto":
            models[role] = own.model_copy(update={"pooling": theirs["pooling"]})
    return replace(job, settings=job.settings.model_copy(update=models))


def forward(model: nn.Module, batch: tuple[dict[str, Tensor], Tensor]) -> tuple[Tensor, Tensor]:
    inputs, labels = batch
    return model(**inputs), labels


class Learner:
    """One of the two models, with the data in its own tokens, for each stage that trains it."""

    def __init__(self, job: Job[Settings], data: Data, role: Role) -> None:
        self.job, self.data, self.role = job, data, role
        self.settings = job.settings.resolved(role)
        self.probe = job.settings.linear_probe
        self.backbone = Backbone(self.settings, role, job.settings.max_length)
        parts = [part for part in data.rows if role == "weak" or part != "weak"]
        self.tokens = {part: self.backbone.encode(data.texts(part), part) for part in parts}
        self.collate_tokens = CollateTokens(self.backbone.padding)

    def run(self, stage: Stage, labels: np.ndarray) -> Arrays:
        """Train, resume or reuse a stage. Returns its logits on the rows that it did not learn."""
        folder, settings = self.job.folder(stage.name), self.job.settings
        inputs: Any = self.features if self.probe else self.tokens
        collate = collate_features if self.probe else self.collate_tokens
        loss = surefoot.BatchLoss(forward, Objective(stage.loss, settings.confidence))
        options = self.options(stage)
        anew = options["fresh"] or stored_config(folder) is None
        trainer = surefoot.Trainer(folder, lambda: self.build(stage, anew=anew), loss, **options)
        fitting = self.job.fit_options()
        if stage.student and settings.transfer_epochs:
            fitting |= {"steps": None, "epochs": settings.transfer_epochs}
        trainer.fit(
            list(zip(inputs[stage.part], labels, strict=True)),
            list(zip(inputs["valid"], self.data.one_hot("valid"), strict=True)),
            collate_fn=collate,
            lengths=None if self.probe else [len(tokens) for tokens in inputs[stage.part]],
            **fitting,
        )
        parts = ["labelled", "test"] if stage.role == "weak" else ["test"]
        return self.cached(
            f"{stage.name}.logits",
            [surefoot.status(folder)["fingerprint"], stage.config(settings)],
            lambda: {part: _outputs(trainer, inputs[part], collate) for part in parts},
        )

    def build(self, stage: Stage, *, anew: bool) -> nn.Module:
        if self.probe:
            return Probe(torch.tensor(self.features[stage.part]), len(self.data.classes))
        model = self.backbone.classifier(len(self.data.classes))
        if self.settings.init_from and anew:
            source = Source(
                self.settings.init_from,
                f"{self.role}.init_from",
                partial=self.job.settings.init_partial,
            )
            source.weights = for_fine_tuning(source.weights)
            source.load_into(model)
            ours = self.data.classes.names
            if (theirs := source.extra(self.job.recipe).get("classes", ours)) != ours:
                log.warning(
                    f"{source.setting} learned the classes {', '.join(theirs)}, and the data has "
                    f"{', '.join(ours)}. A head that fits is loaded in that order."
                )
        return model

    def options(self, stage: Stage) -> dict[str, Any]:
        job, own = self.job, self.settings
        config, stale = stage.config(job.settings), False
        if stage.student:
            config["teacher"] = surefoot.status(job.folder(WEAK))["fingerprint"]
            stored = stored_config(job.folder(stage.name))
            stale = stored is not None and stored.get("teacher") != config["teacher"]
            if stale:
                log.warning("The weak model has changed, so %s starts again.", stage.name)
        extra: dict[str, Any] = {
            "role": self.role,
            "classes": self.data.classes.names,
            "backbone": own.model_dump(mode="json") | {"model": self.backbone.source.name},
        }
        if self.probe:
            extra["landmark"] = self.features["landmark"][0, :32].tolist()
        return job.trainer_options(
            data=self.data.digest,
            config=config,
            extra=extra,
            fresh=stale,
            trackers=[stage.tracker(each, job.out) for each in job.settings.trackers],
            optimizer={**(own.optimizer or {}), "lr": own.lr},
            eval_batch_size=own.eval_batch_size,
            dropout=job.settings.dropout,
            # A probe's head has nothing to recompute or split.
            activation_checkpointing=own.activation_checkpointing and not self.probe,
            strategy=job.settings.strategy if self.probe else own.strategy,
        )

    @cached_property
    def features(self) -> Arrays:
        """The frozen backbone's pooled output for every row."""
        common, own = self.job.settings, self.settings

        def compute() -> Arrays:
            log.info("Computing the features of %s.", own.model)
            frozen = surefoot.Trainer(
                self.job.folder(),
                lambda: self.backbone.classifier(None),
                seed=common.seed,
                eval_batch_size=own.eval_batch_size,
                strategy=own.strategy or "auto",
                precision=common.precision,
                device=common.device,
            )
            return {
                part: _outputs(frozen, tokens, self.collate_tokens)
                for part, tokens in (self.tokens | {"landmark": [self.backbone.landmark]}).items()
            }

        rows = [
            common.seed,
            common.weak_share,
            common.text_column,
            common.label_column,
            common.split_column,
            common.split_by,
        ]
        model = [self.backbone.source.name, own.load, own.pooling, common.precision]
        return self.cached(
            f"{self.role}.features", [rows, model, common.max_length, "landmark"], compute
        )

    def cached(self, name: str, key: list[Any], compute: Callable[[], Arrays]) -> Arrays:
        text = json.dumps([self.data.digest, key], sort_keys=True)
        content = self.job.place.cached(name, text, lambda: safetensors.numpy.save(compute()))
        return safetensors.numpy.load(content)


def _outputs(trainer: surefoot.Trainer, inputs: Any, collate: Callable[..., Any]) -> np.ndarray:
    """The model's output for each input, computed in order of length to save padding."""
    order = np.argsort([len(each) for each in inputs], kind="stable")
    rows = trainer.predict(
        [(inputs[i], np.zeros(1, np.float32)) for i in order],
        lambda model, batch: forward(model, batch)[0],
        collate_fn=collate,
    )
    return torch.stack(rows).float().cpu().numpy()[np.argsort(order)]
