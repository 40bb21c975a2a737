"""Pre-train the encoder-decoder, and score its best checkpoint on the test split."""

import logging
import math
from functools import partial

import surefoot
from surefoot.recipes import files, tasks
from surefoot.recipes.files.splits import report_repeats
from surefoot.recipes.job import Job, Outcome, best_if_any
from surefoot.recipes.molecule import losses, properties, reading
from surefoot.recipes.molecule.data import Molecules, collate, report_what_is_cut
from surefoot.recipes.molecule.model import EncoderDecoder
from surefoot.recipes.molecule.settings import DECODER, ENCODER, Settings
from surefoot.recipes.molecule.tokens import Vocabulary
from surefoot.recipes.pretrained import strict_json
from surefoot.recipes.warm import Source, extended, inherit

logger = logging.getLogger("surefoot")

_EXAMPLE = """
CC(=O)Oc1ccccc1C(=O)O aspirin
Cn1cnc2c1c(=O)n(C)c(=O)n2C caffeine
"""


def train(job: Job[Settings]) -> Outcome:
    source = Source.of(job)
    parent = source.extra("molecule") if source else {}
    if parent:
        # An encoder that is fine-tuned, or was, has no decoder to agree with.
        theirs = parent["settings"]
        labelled = job.settings.label_column is not None or "task" in parent
        job = inherit(job, theirs, ENCODER if labelled else ENCODER + DECODER)
    elif source and "encoder.embedding.weight" in source.weights:
        source.refuse_loss("has no list of tokens, so its embeddings may stand for other atoms")
    settings = job.settings
    path = job.need_data(
        "a .smi or .sdf file, a table with a smiles column, "
        "or a folder with train, valid and test files",
        example=_EXAMPLE,
    )
    splits, task = reading.read(path, settings, job.stored.get("task"))
    vocabulary = Vocabulary.of(row["molecule"] for row in splits.train)
    if settings.init_from and (earlier := (parent or job.stored).get("vocabulary")):
        vocabulary = Vocabulary(extended(earlier, vocabulary.tokens))
    report_what_is_cut(splits.rows, vocabulary, settings.max_tokens, where=str(path))
    report_repeats(splits, "canonical", "molecules")
    if task is None:
        return _pre_train(job, source, splits, vocabulary)
    if job.stored:
        task = tasks.continued(task, job.stored.get("task"))
    elif parent:
        task = tasks.in_order_of(task, parent.get("task"))
    _report_other_classes(task, parent.get("task", {}).get("classes", []))
    return properties.fine_tune(job, source, splits, vocabulary, task)


def _report_other_classes(task: tasks.Task, theirs: list[str]) -> None:
    """A head loads wherever its shape fits, whatever its outputs stood for."""
    ours = task.describe().get("classes", [])
    if len(ours) == len(theirs) and ours != theirs:
        logger.warning(
            f"The loaded head tells {', '.join(theirs)} apart. Its outputs now stand for "
            f"{', '.join(ours)}, in that order."
        )


def _pre_train(
    job: Job[Settings], source: Source | None, splits: files.Splits, vocabulary: Vocabulary
) -> Outcome:
    settings = job.settings
    molecules = Molecules(splits.train, vocabulary, settings, training=True)
    valid = Molecules(splits.valid, vocabulary, settings, training=False)
    test = Molecules(splits.test, vocabulary, settings, training=False)

    options = job.trainer_options(
        data=splits.digest, extra={"vocabulary": vocabulary.tokens}, best="min:loss"
    )
    if all(tracker["name"] != "csv" for tracker in settings.trackers):
        options["trackers"] = (*settings.trackers, {"name": "csv"})

    def build() -> EncoderDecoder:
        model = EncoderDecoder(settings, len(vocabulary))
        if source:
            source.load_into(model, grown=model.BY_TOKEN if source.extra("molecule") else ())
        return model

    trainer = surefoot.Trainer(
        job.folder(),
        build,
        partial(losses.validation_loss, mask_share=settings.mask_share),
        phases=phases(settings, math.ceil(len(molecules) / settings.batch_size)),
        **options,
    )
    lengths = [len(molecules.encode(index)) for index in range(len(molecules))]
    trainer.fit(molecules, valid, collate_fn=collate, lengths=lengths, **job.fit_options())

    results = {
        split: {**trainer.evaluate(data, which=best_if_any(job.folder())), "molecules": len(data)}
        for split, data in (("valid", valid), ("test", test))
    }
    lines = [_summary(split, scores) for split, scores in results.items()]
    return Outcome("\n".join(lines), files={"results.json": strict_json(results)})


def phases(settings: Settings, epoch_steps: int) -> list[surefoot.Phase]:
    """Each phase has an optimizer of its own, so a frozen part is not even decayed."""
    if settings.mode == "direct":
        loss = partial(losses.direct_loss, mask_share=settings.mask_share)
        return [surefoot.Phase("direct", loss)]

    # At least one step each, however small the data or the share.
    encoder_steps = max(1, min(round((1 - settings.decoder_share) * epoch_steps), epoch_steps - 1))
    if settings.steps and settings.steps <= encoder_steps:
        logger.warning(
            f"steps={settings.steps} ends before the decoder's turn, which starts at step "
            f"{encoder_steps + 1}: reconstructions will be noise. Train longer, or set mode=direct."
        )

    def encoder_turn(info: surefoot.Info) -> bool:
        if epoch_steps == 1:
            return info.epoch % 2 == 0
        return round(info.epoch_progress * epoch_steps) < encoder_steps

    return [
        surefoot.Phase(
            "encoder",
            losses.encoder_loss,
            when=encoder_turn,
            parameters=lambda model: model.encoder.parameters(),
        ),
        surefoot.Phase(
            "decoder",
            losses.decoder_loss,
            parameters=lambda model: model.decoder.parameters(),
            optimizer={**settings.optimizer, "lr": settings.decoder_lr},
            eval_mode=lambda model: [model.encoder],
        ),
    ]


def _summary(split: str, scores: dict[str, float]) -> str:
    # A handful of held-out molecules may have no chosen token.
    masked = f"{scores['masked_accuracy']:.1%}" if "masked_accuracy" in scores else "not measured"
    return (
        f"{split:<6} masked-token accuracy {masked}  "
        f"exact reconstruction {scores['exact_reconstruction']:.1%}, "
        f"by token {scores['reconstruction_accuracy']:.1%}  "
        f"({scores['molecules']:,} molecules, best checkpoint)"
    )
