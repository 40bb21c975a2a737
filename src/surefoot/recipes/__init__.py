"""Ready-made workloads, written on the public API as a user would write them.

A recipe is a folder of three modules, each loaded only when it is needed:

- `settings.py` has `Settings`, a subclass of `CommonSettings`. It does not import torch.
- `train.py` has `train(job: Job[Settings]) -> Outcome`.
- `predict.py` has `predict(folder: str, data: Path) -> Iterator[dict]`. If it also has a
  `Section` named `Options`, `predict` gets the command's `key=value` words as a third argument.

One that can fine-tune a transformers model also has `export.py`, with `publish(folder, weights)`.
That returns the model in the form that `pipeline()` opens, and its tokenizer or processor.
With LoRA it has `plain(folder, weights)` too, which returns the model with its updates merged.
`notes(folder)`, if it has that, is JSON for the metadata of an exported safetensors file.
"""

from importlib import import_module
from types import ModuleType

from surefoot.errors import SurefootError, nearest

RECIPES = {
    "lm": "a causal or masked language model, on text",
    "weak-to-strong": "a large classifier taught by a small one's labels",
    "protein": "classification or regression on protein sequences",
    "speech": "speech recognition with CTC",
    "molecule": "an encoder-decoder on SMILES strings",
}


def load(recipe: str, part: str) -> ModuleType:
    """A recipe's `settings`, `train`, `predict` or `export` module."""
    if recipe not in RECIPES:
        raise SurefootError(f"There is no recipe {recipe!r}. {nearest(recipe, RECIPES)}")
    return import_module(f"{__name__}.{recipe.replace('-', '_')}.{part}")
