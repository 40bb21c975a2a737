"""The one reader of users' files, shared by all recipes. It needs neither torch nor pandas.

A recipe says which columns it wants, and gets rows that know where they came from:

    columns = [
        Column("sequence", ("seq", "peptide"), override=settings.sequence_column),
        Column("label", ("target", "class"), kind="label", override=settings.label_column),
    ]
    splits = read_splits(path, columns, seed=0, check=lambda row: problem_with(row["sequence"]))
    classes = Classes.of(splits.rows)
    targets = [classes.index(row["label"]) for row in splits.train]
"""

from surefoot.recipes.files.columns import Column
from surefoot.recipes.files.corpus import Corpus, read_corpus
from surefoot.recipes.files.decode import read_lines, read_text
from surefoot.recipes.files.folders import digest, split_paths
from surefoot.recipes.files.labels import Classes, is_regression
from surefoot.recipes.files.read import read_rows, read_splits
from surefoot.recipes.files.rows import Check, Row, check_rows, report_truncation
from surefoot.recipes.files.splits import Splits, make_splits

__all__ = [
    "Check",
    "Classes",
    "Column",
    "Corpus",
    "Row",
    "Splits",
    "check_rows",
    "digest",
    "is_regression",
    "make_splits",
    "read_corpus",
    "read_lines",
    "read_rows",
    "read_splits",
    "read_text",
    "report_truncation",
    "split_paths",
]
