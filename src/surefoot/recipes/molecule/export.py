"""What an export says beside its weights, so that `init_from` can go on from it."""

from typing import Any

from surefoot.recipes.job import trained
from surefoot.recipes.molecule.settings import DECODER, ENCODER, Settings


def notes(folder: str) -> dict[str, Any]:
    """The tokens, the model's sizes and any task, in the form of a run's `extra`."""
    settings, extra = trained(folder, Settings)
    sizes = {name: getattr(settings, name) for name in ENCODER + DECODER}
    kept = {key: extra[key] for key in ("recipe", "vocabulary", "task") if key in extra}
    return kept | {"settings": sizes}
