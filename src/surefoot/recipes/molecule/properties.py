"""Fine-tune the encoder on a labelled property, and score its best checkpoint."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import surefoot
from surefoot.recipes import files, tasks
from surefoot.recipes.job import Job, Outcome, best_if_any
from surefoot.recipes.molecule.model import PropertyModel
from surefoot.recipes.molecule.settings import Settings
from surefoot.recipes.molecule.tokens import PAD, Vocabulary
from surefoot.recipes.pretrained import strict_json
from surefoot.recipes.tasks import Classification, Task
from surefoot.recipes.warm import Source

logger = logging.getLogger("surefoot")

Sample = tuple[Tensor, Any]


def fine_tune(
    job: Job[Settings],
    source: Source | None,
    splits: files.Splits,
    vocabulary: Vocabulary,
    task: Task,
) -> Outcome:
    settings = job.settings

    def sample(row: files.Row) -> Sample:
        ids = vocabulary.encode(row["molecule"], settings.max_tokens)
        return torch.tensor(ids), task.target(row["label"])

    def build() -> PropertyModel:
        model = PropertyModel(settings, len(vocabulary), task.outputs)
        if source:
            source.load_into(model, grown=model.BY_TOKEN if source.extra("molecule") else ())
            theirs = source.extra("molecule").get("task")
            if theirs and (earlier := tasks.continued(task, theirs)) is not task:
                tasks.convert_units(model.head, earlier, task)
        return model

    def loss(model: PropertyModel, batch: tuple[Tensor, Tensor]) -> surefoot.Loss:
        ids, targets = batch
        return task.loss(model(ids), targets)

    train, valid, test = (
        [*map(sample, rows)] for rows in (splits.train, splits.valid, splits.test)
    )
    metrics = tasks.with_auc(task)
    best = task.best if isinstance(task, tasks.Several) else "min:loss"
    if isinstance(task, Classification):
        if len({target for _, target in valid}) > 1:
            best = "max:auc"
        else:
            logger.warning(
                f"Every valid molecule has the label {splits.valid[0]['label']}, so valid has no "
                "AUC, and the best checkpoint is the one with the lowest loss. "
                "Give valid some of each class."
            )
    options = job.trainer_options(
        data=splits.digest,
        extra={"vocabulary": vocabulary.tokens, "task": task.describe()},
        metrics=metrics,
        best=best,
    )
    trainer = surefoot.Trainer(job.folder(), build, loss, **options)
    lengths = [len(ids) for ids, _ in train]
    trainer.fit(train, valid, collate_fn=_collate, lengths=lengths, **job.fit_options())

    results, lines = {}, []
    for split, data in (("valid", valid), ("test", test)):
        scores = trainer.evaluate(data, which=best_if_any(job.folder()))
        results[split] = {**scores, "molecules": len(data)}
        shown = "  ".join(f"{name} {scores[name]:.3f}" for name in metrics if name in scores)
        lines.append(f"{split:<6} {shown}  ({len(data):,} molecules, best checkpoint)")
    return Outcome("\n".join(lines), files={"results.json": strict_json(results)})


def _collate(samples: Sequence[Sample]) -> tuple[Tensor, Tensor]:
    ids, targets = zip(*samples, strict=True)
    return pad_sequence(list(ids), True, PAD), torch.tensor(targets)
