"""Train on labelled sequences, then test the best checkpoint."""

import math
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch

import surefoot
from surefoot.errors import SurefootError
from surefoot.recipes import tasks
from surefoot.recipes.files.splits import report_repeats
from surefoot.recipes.job import Job, Outcome, best_if_any
from surefoot.recipes.pretrained import strict_json
from surefoot.recipes.protein import data, export, heads
from surefoot.recipes.protein.model import ProteinModel, describe, residue_limit, starting_encoder
from surefoot.recipes.protein.mutations import read_wild_type
from surefoot.recipes.protein.settings import SCRATCH, Settings, fields_in
from surefoot.recipes.warm import Source, inherit
from surefoot.toolkit import redacted

_NEEDS = (
    "a table of sequences and labels, a FASTA file with headers such as `>name label=1`, "
    "or a folder with train, valid and test files"
)
_EXAMPLE = "sequence,label\nGLFDIVKKVVGALGSL,1\nMSTNPKPQRKTKRNTN,0"


def train(job: Job[Settings]) -> Outcome:
    settings = job.settings
    path = job.need_data(_NEEDS, example=_EXAMPLE)
    config, vocabulary = describe(settings)
    if settings.wild_type:  # The run keeps the sequence, so that its file may move and not change.
        sequence = read_wild_type(settings.wild_type)
        job = replace(job, settings=settings.model_copy(update={"wild_type": sequence}))
    limit = residue_limit(settings, config)
    splits, task = data.read(path, job.settings, vocabulary, limit, job.stored.get("task"))
    source = Source.of(job)
    if head := _loaded_head(job, source, task, config):
        job = inherit(job, vars(head), ["pooling"])
        # An import keeps its units, as its optimizer's state is in them. Otherwise the head is
        # converted to standard scores, which the learning rate is chosen for.
        task = head.task if job.imported else tasks.in_order_of(task, head.task.describe())
    else:
        task = tasks.continued(task, job.stored.get("task"))
    settings, metrics = job.settings, task.metrics()
    _check_metric_names(settings, task, [*metrics, "loss"])
    report_repeats(splits, "residues", "sequences")

    samples = {
        split: data.samples(getattr(splits, split), task, vocabulary, limit, split)
        for split in ("train", "valid", "test")
    }
    for split in ("valid", "test"):
        samples[split].sort(key=lambda sample: len(sample[0]))  # Less padding, the same metrics.

    def build() -> ProteinModel:
        model = ProteinModel(
            starting_encoder(settings, config),
            task.outputs,
            pooling=None if isinstance(task, tasks.PerToken) else settings.pooling,
            frozen=settings.freeze_backbone,
        )
        if source:
            source.load_into(model)
        if source and head:
            tasks.convert_units(model.output_layer, head.task, task)
        return model.adapt(settings.lora, new=not job.stored)

    def loss(model: ProteinModel, batch: dict[str, torch.Tensor]) -> surefoot.Loss:
        return task.loss(model(batch["tokens"], batch["mask"]), batch["targets"])

    options = job.trainer_options(
        data=splits.digest,
        extra={"encoder": config, "tokens": vocabulary.tokens, "task": task.describe()},
        metrics=metrics,
        best=settings.best or task.best,
    )
    trainer = surefoot.Trainer(job.folder(), build, loss, **options)
    result = trainer.fit(
        samples["train"],
        samples["valid"],
        collate_fn=data.Collate(vocabulary.pad),
        lengths=[len(tokens) for tokens, _ in samples["train"]],
        **job.fit_options(),
    )

    which = best_if_any(job.folder())
    step = surefoot.status(job.folder())["best"]["scores"][0][0] if which else result.step
    results: dict[str, Any] = {
        "task": task.name,
        "best_step": step,
        "best_epoch": math.ceil(step / math.ceil(len(samples["train"]) / settings.batch_size)),
        "train": {name: result.metrics.get(f"train/{name}") for name in metrics},
        "valid": trainer.evaluate(samples["valid"], which=which),
        "test": trainer.evaluate(samples["test"], which=which),
    }
    written: dict[str, str | bytes] = {"results.json": strict_json(results)}
    if settings.best_file:
        written |= _best_file(job, settings.best_file, results)
    return Outcome(_summary(results, list(metrics)), written)


def _loaded_head(
    job: Job[Settings], source: Source | None, task: tasks.Task, config: dict[str, Any]
) -> heads.Head | None:
    def frozen() -> bool:
        if job.settings.model == SCRATCH or isinstance(task, tasks.PerToken):
            return False
        weights = (source or Source(job.folder())).weights
        return heads.left_as_pretrained(weights, starting_encoder(job.settings, config))

    if job.imported:
        return heads.Head.of(Source(job.imported), task, frozen)
    return heads.Head.of(source, task, frozen) if source and heads.fits(source, task) else None


def _check_metric_names(settings: Settings, task: tasks.Task, names: list[str]) -> None:
    used = fields_in(settings.best_file or "") | {(settings.best or task.best).partition(":")[2]}
    for name in sorted(used - {"epoch", "step", *names}):
        raise SurefootError(
            f"The task is {task.name}, which has no {name}. "
            f"In best and best_file, use {' or '.join(names)}; or set task."
        )


def _best_file(job: Job[Settings], template: str, results: dict[str, Any]) -> dict[str, bytes]:
    fields = {"epoch": results["best_epoch"], "step": results["best_step"], **results["valid"]}
    weights = surefoot.load_weights(job.folder(), best_if_any(job.folder()) or "last")
    if job.settings.lora.rank:
        weights = export.plain(job.folder(), weights).state_dict()
    notes = {**fields, **export.notes(job.folder())}
    metadata = {"format": "pt", "surefoot": strict_json(notes), **redacted(job.settings.info)}
    return {template.format(**fields): safetensors.torch.save(as_fp32(weights), metadata)}


def as_fp32(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Integers, such as counts and positions, stay integers."""
    return {key: w.float() if w.is_floating_point() else w for key, w in weights.items()}


def _summary(results: dict[str, Any], names: list[str]) -> str:
    best = f"best checkpoint: epoch {results['best_epoch']}, step {results['best_step']}"
    notes = {"train": "during the last epoch", "valid": best, "test": "best checkpoint"}
    lines = [" " * 5 + "".join(f"{name:>10}" for name in names)]
    for split, note in notes.items():
        values = [results[split].get(name) for name in names]
        cells = "".join(f"{'-' if value is None else f'{value:.3f}':>10}" for value in values)
        lines.append(f"{split:<5}{cells}  ({note})")
    return "\n".join(lines)
