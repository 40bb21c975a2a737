"""A file's own split, marks for a missing label, and which file an error names."""

import json

import pytest

from surefoot.errors import SurefootError
from surefoot.recipes import files
from surefoot.recipes.files import Column
from surefoot.recipes.files.splits import classes_of

COLUMNS = [Column("text"), Column("label", kind="label")]
MARKS = ["train"] * 5 + ["Validation"] * 2 + ["TEST"] * 3
ROWS = [(f"some text {'abcdefghij'[i]}", i % 2, mark) for i, mark in enumerate(MARKS)]


def write(path, header, rows):
    path.write_text("".join(",".join(map(str, row)) + "\n" for row in [header, *rows] if row))
    return path


def letters(splits):
    parts = (splits.train, splits.valid, splits.test)
    return ["".join(row["text"][-1] for row in part) for part in parts]


def read(path, columns=COLUMNS, **options):
    return files.read_splits(path, columns, **{"seed": 0, "split_column": "auto", **options})


@pytest.mark.parametrize("name", ["split", "Set", "stage", "scaffold_split", "group", None])
def test_a_split_column_is_followed(tmp_path, name):
    splits = read(write(tmp_path / "a.csv", name and ("text", "label", name), ROWS))
    assert letters(splits) == ["abcde", "fg", "hij"]
    assert set(splits.train[0].values) == {"text", "label"}


@pytest.mark.parametrize("other", ["test", "bus"])
def test_a_json_field_of_any_name_is_the_split_if_it_holds_nothing_else(tmp_path, other):
    rows = [{"text": t, "label": y, "mode": m} for t, y, m in [*ROWS[:-1], ("j", 1, other)]]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    assert (letters(read(tmp_path / "a.json")) == ["abcde", "fg", "hij"]) == (other == "test")


def test_flip_marks_validation_rows_in_a_second_field(tmp_path):
    marks = ["train VALIDATION=False"] * 2 + ["train VALIDATION=True", "test VALIDATION=False"]
    records = [f">v{i} LABEL={i} SET={mark}\nMK{'ACDE'[i]}\n" for i, mark in enumerate(marks)]
    (tmp_path / "a.fasta").write_text("".join(records))
    assert letters(read(tmp_path / "a.fasta")) == ["AC", "D", "E"]


def test_a_split_that_is_not_marked_is_cut_from_the_training_rows(tmp_path):
    path = write(tmp_path / "a.csv", ("text", "label", "use"), ROWS[:5] + ROWS[7:])
    train, valid, test = letters(read(path, split_column="use"))
    assert (sorted(train + valid), len(valid), test) == (list("abcde"), 1, "hij")


def test_a_split_column_that_is_not_followed_is_reported_and_changes_nothing(tmp_path, caplog):
    plain = read(write(tmp_path / "plain.csv", ("text", "label"), [row[:2] for row in ROWS]))
    assert caplog.text == ""
    path = write(tmp_path / "a.csv", ("text", "label", "split"), ROWS)
    assert letters(read(path, split_column=None)) == letters(plain)
    assert "a.csv has a split column, which is not followed" in caplog.text

    path = write(tmp_path / "b.csv", ("text", "label", "fold"), [(*r[:2], 3) for r in ROWS])
    assert letters(read(path)) == letters(plain)
    assert "b.csv has a column named like a split" in caplog.text


def test_files_win_over_the_column(tmp_path, caplog):
    write(tmp_path / "train.csv", ("text", "label", "split"), ROWS[:5])
    write(tmp_path / "valid.csv", ("text", "label", "split"), ROWS[5:7])
    write(tmp_path / "test.csv", ("text", "label", "split"), ROWS[7:])
    assert (letters(read(tmp_path)), caplog.text) == (["abcde", "fg", "hij"], "")
    write(tmp_path / "train.csv", ("text", "label", "split"), ROWS)
    assert letters(read(tmp_path))[0] == "abcdefghij"
    assert "marks 5 rows for another split" in caplog.text


@pytest.mark.parametrize(
    ("rows", "choice", "message"),
    [
        ([*ROWS, ("x", 1, "trian")], "auto", "a.csv, line 12: the split 'trian' is not train"),
        ([*ROWS, ("x", 1, "")], "auto", "a.csv, line 12: the split is missing"),
        (ROWS[5:], "auto", "a.csv marks no row as train"),
        (ROWS, "group", "a.csv has no such column"),
    ],
)
def test_marks_that_cannot_be_followed(tmp_path, rows, choice, message):
    with pytest.raises(SurefootError, match=message):
        read(write(tmp_path / "a.csv", ("text", "label", "split"), rows), split_column=choice)


def test_a_corpus_follows_its_split_column(tmp_path):
    lines = [json.dumps({"text": text[-1], "split": mark}) for text, _, mark in ROWS[4:8]]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    corpus = files.read_corpus(tmp_path / "a.jsonl", split_column="auto")
    assert (corpus.train, corpus.valid, corpus.test) == ("e\n", "f\n\ng\n", "h\n")


@pytest.mark.parametrize("mark", ["NA", "#N/A", "NaN", "null", "<NA>", "#DIV/0!", "?", "."])
def test_a_mark_among_numbers_is_a_bad_row_and_among_words_a_class(tmp_path, mark):
    def table(labels):
        return write(tmp_path / "a.csv", ("text", "label"), enumerate([*labels * 5, mark]))

    for reader in (read, files.read_rows):
        with pytest.raises(SurefootError, match=r"line 12: the label .* marks a missing value"):
            reader(table(["0", "1"]), COLUMNS)
    assert classes_of(read(table(["0", "1"]), skip_bad_rows=True)).names == ["0", "1"]
    assert mark in classes_of(read(table(["EU", "SA"]))).names


def test_a_label_that_training_lacks_is_reported(tmp_path, caplog):
    path = write(tmp_path / "a.csv", ("text", "label", "split"), [*ROWS, ("x", 7, "test")])
    assert classes_of(read(path)).names == ["0", "1", "7"]
    assert f"'7' (1 held out, first at {path}, line 12)." in caplog.text


def test_an_error_names_the_file_that_holds_the_cause(tmp_path):
    write(tmp_path / "train.csv", ("text", "label"), [(text, 1) for text, _, _ in ROWS])
    with pytest.raises(SurefootError, match=r"label column of \S+train\.csv"):
        classes_of(read(tmp_path))
    (tmp_path / "test.xlsx").touch()
    with pytest.raises(SurefootError, match=r"test\.xlsx is in a format that is not read"):
        read(tmp_path)
    (tmp_path / "test.xlsx").unlink()
    (tmp_path / "train.csv").rename(tmp_path / "valid.csv")
    (tmp_path / "train.xlsx").touch()
    with pytest.raises(SurefootError, match=r"train\.xlsx is in a format that is not read"):
        read(tmp_path)
