"""Train a CTC recogniser, and score its best checkpoint on the test split."""

import logging
import re
from typing import Any

from torch import nn

import surefoot
from surefoot.recipes.job import Job, Outcome, best_if_any
from surefoot.recipes.pretrained import strict_json
from surefoot.recipes.speech.conformer import FromScratch
from surefoot.recipes.speech.data import Family, Recordings, collate
from surefoot.recipes.speech.lists import Utterance, read_corpus
from surefoot.recipes.speech.model import Recogniser
from surefoot.recipes.speech.settings import Settings
from surefoot.recipes.speech.text import Alphabet, frames_needed
from surefoot.recipes.speech.wav2vec2 import FineTuned
from surefoot.recipes.warm import Source, extended, inherit

logger = logging.getLogger("surefoot")

_EXAMPLE = """
{"key": "a1", "source": "wav/a1.wav", "target": "turn on the light"}
{"key": "a2", "source": "wav/a2.flac", "target": "good morning"}
"""


def loss_fn(model: nn.Module, batch: dict[str, Any]) -> Any:
    return model(**batch)


def train(job: Job[Settings]) -> Outcome:
    source = Source.of(job)
    parent = source.extra("speech") if source else {}
    if parent and not job.settings.model:
        job = inherit(job, parent["settings"], ("width", "layers", "heads", "mel_bins"))
    settings = job.settings
    path = job.need_data(
        "a JSON Lines list of recordings, a folder with train, valid and test lists, "
        "or a Kaldi folder with wav.scp and text",
        example=_EXAMPLE,
    )
    corpus = read_corpus(path, settings)
    family = _family(settings, corpus.train, (parent or job.stored).get("family"))
    utterances = _trainable(corpus.train, family, settings)
    valid, test = Recordings(corpus.valid, family), Recordings(corpus.test, family)

    options = job.trainer_options(
        data=corpus.digest,
        extra={"family": family.describe()},
        best="min:cer",
        eval_batch_size=settings.eval_batch_size or family.eval_batch_size,
    )
    milliseconds = [max(1, round(1000 * each.clip.seconds)) for each in utterances]
    budget = _batch_milliseconds(settings, milliseconds)
    if budget:
        options["batch_size"] = None

    def build() -> Recogniser:
        model = Recogniser(family.encoder(), family.alphabet)
        if source:
            heads = [key for key in model.state_dict() if re.search(r"head(\.1)?\.\w+$", key)]
            source.load_into(model, grown=heads if parent else ())
        return model

    trainer = surefoot.Trainer(job.folder(), build, loss_fn, **options)
    trainer.fit(
        Recordings(utterances, family, training=True),
        valid,
        collate_fn=collate,
        lengths=milliseconds,
        max_tokens=budget,
        **job.fit_options(),
    )

    results = {
        split: {**trainer.evaluate(data, which=best_if_any(job.folder())), "utterances": len(data)}
        for split, data in (("valid", valid), ("test", test))
    }
    lines = [
        f"{split:<6} WER {scores['wer']:.2%}  CER {scores['cer']:.2%}  "
        f"({scores['utterances']:,} utterances, best checkpoint)"
        for split, scores in results.items()
    ]
    return Outcome("\n".join(lines), files={"results.json": strict_json(results)})


def _family(settings: Settings, utterances: list[Utterance], earlier: dict | None) -> Family:
    """`earlier` describes the model that this run starts from, whose outputs keep their letters."""
    alphabet = Alphabet.of(each.text for each in utterances)
    if not (settings.init_from or settings.model):
        earlier = None
    if earlier:
        blank = earlier.get("config", {}).get("pad_token_id", 0)
        alphabet = Alphabet(extended(earlier["symbols"], alphabet.symbols), blank)
    if settings.model:
        return FineTuned.fetch(
            settings.model, alphabet, lowercase=settings.lowercase, fixed=bool(earlier)
        )
    # The middle rate: a band that most recordings lack would only tell the others apart.
    rates = sorted(each.clip.rate for each in utterances)
    rate = (
        settings.sample_rate or (earlier or {}).get("rate") or min(rates[len(rates) // 2], 16_000)
    )
    return FromScratch(settings, rate, alphabet)


def _trainable(utterances: list[Utterance], family: Family, settings: Settings) -> list[Utterance]:
    """Leaves out what CTC cannot learn from. Cut short, a recording would lose its last words."""
    too_long = f"longer than max_seconds={settings.max_seconds:g}"
    too_short = "too short for their transcripts"
    kept: list[Utterance] = []
    left_out: dict[str, list[str]] = {}
    for each in utterances:
        if each.clip.seconds > settings.max_seconds:
            left_out.setdefault(too_long, []).append(each.where)
        elif family.frames(each.clip.samples(family.rate)) < frames_needed(each.text):
            left_out.setdefault(too_short, []).append(each.where)
        else:
            kept.append(each)
    for reason, places in left_out.items():
        logger.warning(
            f"Leaving out {len(places):,} of {len(utterances):,} training recordings, {reason}: "
            + "; ".join(places[:10])
            + "; ..." * (len(places) > 10)
        )
    if not kept:
        raise surefoot.SurefootError(
            f"All training recordings are {' or '.join(left_out)}. Check the list, cut long "
            "recordings into utterances, or raise max_seconds."
        )
    return kept


def _batch_milliseconds(settings: Settings, milliseconds: list[int]) -> int | None:
    """The padded audio in one step, or None for a fixed number of recordings."""
    if "batch_size" in settings.model_fields_set and settings.batch_seconds is None:
        return None
    if settings.batch_seconds is None:
        return max(*milliseconds, settings.batch_size * sum(milliseconds) // len(milliseconds))
    if "batch_size" in settings.model_fields_set:
        raise surefoot.SurefootError("Give batch_size or batch_seconds, not both.")
    budget = round(1000 * settings.batch_seconds)
    if budget < max(milliseconds):
        raise surefoot.SurefootError(
            f"batch_seconds={settings.batch_seconds:g} cannot hold the longest recording, of "
            f"{max(milliseconds) / 1000:g} s. Raise it, or lower max_seconds."
        )
    return budget
