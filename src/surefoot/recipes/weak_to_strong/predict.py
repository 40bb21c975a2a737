"""One stage's predictions for new texts."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import surefoot
from surefoot.errors import SurefootError, nearest
from surefoot.recipes import files
from surefoot.recipes.job import trained
from surefoot.recipes.pretrained import infer, known_by, load_trained
from surefoot.recipes.settings import Section
from surefoot.recipes.weak_to_strong.data import text_column
from surefoot.recipes.weak_to_strong.model import Backbone, Classifier, Probe
from surefoot.recipes.weak_to_strong.results import example
from surefoot.recipes.weak_to_strong.settings import Model, Settings
from surefoot.toolkit import without_code, without_redacted


class Options(Section):
    """Options of `surefoot predict`."""

    stage: str | None = None
    """Which model predicts. By default the first student."""
    text_column: str | int | None = None
    """The column of texts. By default it is found as in training."""
    skip_bad_rows: bool = False
    """Leave out input that cannot be read, instead of stopping."""
    trust_remote_code: bool = False
    """Run the code of a model that brings its own."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:1 or mps."""


def predict(folder: str, data: Path, options: Options) -> Iterator[dict[str, Any]]:
    folder = _stage_folder(folder, options.stage)
    settings, extra = trained(folder, Settings)
    column = known_by(text_column(options.text_column), settings.text_column, data)
    rows = files.read_rows(data, [column], skip_bad_rows=options.skip_bad_rows)
    texts, classes = [row["text"] for row in rows], extra["classes"]

    weights = surefoot.load_weights(folder)
    backbone, model = restore(folder, weights, trust_remote_code=options.trust_remote_code)
    outputs = infer(model, backbone.encode(texts, data.name), backbone.padding, options.device)
    for text, logits in zip(texts, outputs, strict=True):
        yield example(text, logits.numpy(), classes)


def restore(
    folder: str, weights: dict[str, torch.Tensor], *, trust_remote_code: bool = False
) -> tuple[Backbone, Classifier]:
    """A stage's model, with these weights."""
    settings, extra = trained(folder, Settings)
    stored, classes = without_redacted(extra["backbone"]), len(extra["classes"])
    # A run folder may come from anyone, so it cannot grant the right to run code from the hub.
    load = stored["load"] if trust_remote_code else without_code(stored["load"])
    load = {**load, "trust_remote_code": trust_remote_code}
    backbone = Backbone(Model(**stored | {"load": load}), extra["role"], settings.max_length)
    if settings.linear_probe:
        model = backbone.classifier(None)
        if "landmark" in extra:
            _check_unchanged(backbone, model, extra["landmark"], settings.precision)
        model.score = Probe(torch.zeros(1, len(weights["mean"])), classes)
        model.score.load_state_dict(weights)
    else:
        model = backbone.classifier(classes)
        load_trained(model, weights)
    return backbone, model


@torch.no_grad()
def _check_unchanged(
    backbone: Backbone, model: Classifier, before: list[float], precision: str
) -> None:
    """A probe's run holds only its head, which fits no other backbone."""
    tokens, expected = torch.from_numpy(backbone.landmark).long()[None], torch.tensor(before)
    found = model.eval()(tokens, torch.ones_like(tokens))[0, : len(before)]
    exact = precision == "fp32" and next(model.parameters()).dtype == torch.float32
    # A GPU may compute fp32 products with fewer bits.
    tolerance = (0.01 if exact else 0.1) * expected.norm()
    if found.shape != expected.shape or (found - expected).norm() > tolerance:
        raise SurefootError(
            f"{backbone.source.name} has changed since the probe was trained on its features. "
            "Put that version back, or train again with --fresh."
        )


def _stage_folder(folder: str, name: str | None) -> str:
    stages = {stage["name"]: stage for stage in surefoot.status(folder).get("stages", ())}
    if not stages:
        if name is not None:
            raise SurefootError(f"{folder} is one stage already. Drop stage={name}.")
        return folder
    name = name or list(stages)[1]
    if name not in stages:
        raise SurefootError(f"{folder} has no stage {name!r}. {nearest(name, stages)}")
    if not stages[name]["step"]:
        raise SurefootError(f"The stage {name} is not trained yet. Run surefoot train again.")
    return f"{folder.rstrip('/')}/{name}"
