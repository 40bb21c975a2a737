"""Transcribe new recordings."""

from collections.abc import Iterator
from pathlib import Path

import surefoot
from surefoot.recipes.job import best_if_any, trained
from surefoot.recipes.pretrained import load_trained
from surefoot.recipes.settings import Section
from surefoot.recipes.speech.conformer import FromScratch
from surefoot.recipes.speech.data import Family, Recordings, collate
from surefoot.recipes.speech.lists import read_input
from surefoot.recipes.speech.model import Recogniser
from surefoot.recipes.speech.settings import Settings
from surefoot.recipes.speech.text import Alphabet
from surefoot.recipes.speech.wav2vec2 import FineTuned


class Options(Section):
    source_column: str | int | None = None
    """The column of audio paths, by name or by position from 1."""
    skip_bad_rows: bool = False
    """Leave out recordings that cannot be read, instead of stopping."""
    device: str = "auto"
    """auto, cpu, cuda or mps."""


def predict(folder: str, data: Path, options: Options) -> Iterator[dict]:
    settings, extra = trained(folder, Settings)
    utterances = read_input(
        data, settings, source_column=options.source_column, skip_bad_rows=options.skip_bad_rows
    )
    family = _restore(settings, extra["family"])
    model = Recogniser(family.encoder(), family.alphabet)
    load_trained(model, surefoot.load_weights(folder, best_if_any(folder) or "last"))
    # One at a time: a list may mix seconds with hours, and padding to the longest wastes memory.
    trainer = surefoot.Trainer(folder, model, eval_batch_size=1, device=options.device)
    texts = trainer.predict(
        Recordings(utterances, family),
        lambda model, batch: model.transcribe(batch["speech"], batch["speech_lengths"]),
        collate_fn=collate,
    )
    for utterance, text in zip(utterances, texts, strict=True):
        yield {"key": utterance.key, "source": utterance.clip.path, "text": text}


def _restore(settings: Settings, described: dict) -> Family:
    if settings.model:
        return FineTuned.restore(described)
    return FromScratch(settings, described["rate"], Alphabet(described["symbols"]))
