"""Simple baselines on a recipe run's own split, to set beside its results.json.

    python scripts/label_baselines.py RUN

For molecules with several two-class labels: the mean AUC of logistic regression on Morgan
fingerprints, with its penalty chosen on valid. For labels on each residue: the commonest one.
"""

import sys
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import surefoot
from surefoot.recipes import load
from surefoot.recipes.molecule import reading
from surefoot.recipes.protein import data
from surefoot.recipes.protein.tokens import Vocabulary


def fingerprints(path: Path, settings: Any) -> None:
    from rdkit import Chem
    from rdkit.Chem.rdFingerprintGenerator import GetMorganGenerator

    splits, task = reading.read(path, settings)
    assert task is not None
    morgan = GetMorganGenerator(radius=2, fpSize=2048)

    def tensors(rows: list[Any]) -> tuple[torch.Tensor, torch.Tensor]:
        bits = [morgan.GetFingerprintAsNumPy(Chem.MolFromSmiles(row["smiles"])) for row in rows]
        targets = torch.tensor([task.target(row["label"]) for row in rows])
        return torch.stack([*map(torch.from_numpy, bits)]).float(), targets

    (x, y), *held_out = map(tensors, (splits.train, splits.valid, splits.test))

    def scores(penalty: float) -> list[float]:
        model, known = torch.nn.Linear(x.shape[1], task.outputs), ~y.isnan()
        optimizer = torch.optim.LBFGS(
            model.parameters(), max_iter=200, line_search_fn="strong_wolfe"
        )

        def loss() -> torch.Tensor:
            optimizer.zero_grad()
            total = F.binary_cross_entropy_with_logits(model(x)[known], y[known], reduction="sum")
            (total := total + penalty / 2 * model.weight.square().sum()).backward()
            return total

        optimizer.step(loss)
        return [float(task.metrics()["auc"](model(a).detach(), b)) for a, b in held_out]

    valid, test = max(map(scores, (1, 3, 10, 30, 100, 300)))
    print(f"Morgan fingerprints: mean AUC {valid:.3f} on valid, {test:.3f} on test")


def majority(path: Path, settings: Any, tokens: list[str]) -> None:
    splits, _ = data.read(path, settings, Vocabulary(tokens), settings.max_length, None)
    train, *held_out = (
        Counter(mark for row in rows for mark in row["label"] if mark is not None)
        for rows in (splits.train, splits.valid, splits.test)
    )
    [(usual, _)] = train.most_common(1)
    valid, test = (counts[usual] / counts.total() for counts in held_out)
    print(f"Always {usual}: accuracy {valid:.3f} on valid, {test:.3f} on test")


if __name__ == "__main__":
    torch.manual_seed(0)
    extra = surefoot.status(sys.argv[1])["extra"]
    stored = load(extra["recipe"], "settings").Settings.model_validate(extra["settings"])
    if extra["recipe"] == "molecule":
        fingerprints(Path(extra["data_path"]), stored)
    else:
        majority(Path(extra["data_path"]), stored, extra["tokens"])
