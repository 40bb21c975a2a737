"""Compare a molecule run's embeddings with token counts, under a linear probe.

    python scripts/molecule_probe.py runs/hiv BBBP.csv --label p_np

Ridge regression on standardised features predicts RDKit's logP, and with --label a column of 0
and 1. Scores are means over five folds. Each fold chooses its penalty on a part of its own
training rows.
"""

import argparse
from pathlib import Path

import numpy as np
from rdkit import Chem
from rdkit.Chem import Crippen
from scipy.stats import mannwhitneyu

from surefoot.recipes import files
from surefoot.recipes.molecule.predict import Options, predict
from surefoot.recipes.molecule.reading import canonical_form
from surefoot.recipes.molecule.tokens import Vocabulary, tokenize

FOLDS = 5
PENALTIES = np.logspace(-1, 4, 11)


def ridge(x, y, new, penalty):
    mean, scale = x.mean(0), np.where(x.std(0) > 0, x.std(0), 1)
    x, new = (x - mean) / scale, (new - mean) / scale
    weights = np.linalg.solve(x.T @ x + penalty * np.eye(x.shape[1]), x.T @ (y - y.mean()))
    return new @ weights + y.mean()


def r2(predicted, y):
    return 1 - np.mean((predicted - y) ** 2) / y.var()


def auc(predicted, y):
    yes, no = predicted[y == 1], predicted[y == 0]
    return mannwhitneyu(yes, no).statistic / (len(yes) * len(no))


def probe(x, y, score):
    folds = np.random.default_rng(0).permutation(len(y)) % FOLDS

    def scored(train, held_out, penalty):
        return score(ridge(x[train], y[train], x[held_out], penalty), y[held_out])

    scores = []
    for fold in range(FOLDS):
        test, valid = folds == fold, folds == (fold + 1) % FOLDS
        tried = [scored(~test & ~valid, valid, penalty) for penalty in PENALTIES]
        scores.append(scored(~test, test, PENALTIES[np.argmax(tried)]))
    return np.mean(scores)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run")
    parser.add_argument("data", type=Path)
    parser.add_argument("--label", help="a column of 0 and 1")
    args = parser.parse_args()

    rows = list(predict(args.run, args.data, Options(skip_bad_rows=True)))
    molecules = [canonical_form(row["smiles"]) for row in rows]
    tokens = Vocabulary.of(molecules).tokens
    features = {
        "token counts": [list(map(tokenize(each).count, tokens)) for each in molecules],
        "embedding": [row["embedding"].tolist() for row in rows],
    }
    targets = {"logP R2": ([Crippen.MolLogP(Chem.MolFromSmiles(m)) for m in molecules], r2)}
    if args.label:
        column = files.Column("label", kind="number", override=args.label)
        labels = {row.line: row["label"] for row in files.read_rows(args.data, [column])}
        targets[f"{args.label} AUC"] = ([labels[row["line"]] for row in rows], auc)
    for name, x in features.items():
        for target, (y, score) in targets.items():
            print(f"{name}, {target}: {probe(np.array(x, float), np.array(y), score):.3f}")


if __name__ == "__main__":
    main()
