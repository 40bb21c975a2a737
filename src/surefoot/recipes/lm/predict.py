"""Continue and score each line of a file, or fill in its gaps."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt

import surefoot
from surefoot.recipes import files
from surefoot.recipes.job import trained
from surefoot.recipes.lm import writing
from surefoot.recipes.lm.data import text_column
from surefoot.recipes.lm.models import trained_model
from surefoot.recipes.lm.settings import Settings
from surefoot.recipes.settings import Section

_TABLES = {".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet"}


class Options(Section):
    """What `surefoot predict` takes as key=value."""

    which: Literal["last", "best"] | NonNegativeInt = "last"
    tokens: NonNegativeInt = 100
    temperature: NonNegativeFloat = writing.TEMPERATURE
    seed: NonNegativeInt = 0


@torch.no_grad()
def predict(folder: str, data: Path, options: Options) -> Iterator[dict[str, Any]]:
    settings, _ = trained(folder, Settings)
    texts = _texts(data, settings)
    if settings.objective == "masked" and not any(writing.GAP in text for text in texts):
        raise surefoot.SurefootError(
            f"This model fills in gaps, and {data} has none. Write {writing.GAP} for each token."
        )
    model, tokenizer = trained_model(folder, surefoot.load_weights(folder, options.which))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model.to(device).eval()

    for text in texts:
        if settings.objective == "masked":
            tokens = torch.tensor(writing.with_gaps(text, tokenizer), device=device)
            guess = writing.filled(model, tokens, tokenizer, context=settings.context)
            yield {"text": text, "filled": tokenizer.decode(guess)}
            continue
        tokens = torch.tensor(tokenizer.encode(text).tolist() or [tokenizer.start], device=device)
        drawn = writing.continuation(
            model,
            tokens,
            options.tokens,
            context=settings.context,
            temperature=options.temperature,
            seed=options.seed,
        )
        yield {
            "text": text,
            "loss": writing.mean_loss(model, tokens, context=settings.context),
            "continuation": tokenizer.decode(drawn),
        }


def _texts(path: Path, settings: Settings) -> list[str]:
    if _TABLES & {suffix.lower() for suffix in path.suffixes}:
        return [row["text"] for row in files.read_rows(path, [text_column(settings)])]
    texts = [line for _, line in files.read_lines(path)]
    if not texts:
        raise surefoot.SurefootError(f"{path} holds no text. Put one prompt on each line.")
    return texts
