"""However the same data is saved, the same rows come out."""

import bz2
import codecs
import csv
import gzip
import io
import json

import pytest

from surefoot.errors import SurefootError
from surefoot.recipes.files import Column, read_rows, read_text

TEXT = Column("text", ("sequence", "smiles", "review"))
LABELLED = [TEXT, Column("label", ("class", "target"), "label")]
MEASURED = [TEXT, Column("label", ("fitness",), "number")]
REVIEWS = [
    ('café, "so" good', "pos"),
    ("NA", "neg"),
    ("it\u2019s; fine", "pos"),
    ("null", "neg"),
    ("None", "pos"),
]
OBJECTS = [{"text": text, "label": label} for text, label in REVIEWS]
PEPTIDES = [("NA", 0.5), ("MKV", -1.25), ("NAN", 1234.5), ("GG", 2.0)]


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return [tuple(row[column.role] for column in columns) for row in read_rows(path, columns)]

    return read


def table(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, lineterminator="\n", **dialect).writerows(rows)
    return out.getvalue()


CSV = table([("text", "label"), *REVIEWS])
JSONL = "".join(json.dumps(item, ensure_ascii=False) + "\n" for item in OBJECTS)
SAVED = {
    "plain": str.encode,
    "gzip": lambda text: gzip.compress(text.encode()),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16-unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank-lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "no-last-newline": lambda text: text.rstrip().encode(),
    "fenced": lambda text: f"```data\n{text.rstrip()}\n```\n".encode(),
}


@pytest.mark.parametrize("how", SAVED)
def test_every_text_format_survives_the_way_it_is_saved(read, how):
    save, gz = SAVED[how], ".gz" * (how == "gzip")
    tsv = table([("text", "label"), *REVIEWS], delimiter="\t")
    array = json.dumps(OBJECTS, indent=1, ensure_ascii=False)
    for name, text in {"a.csv": CSV, "a.TSV": tsv, "a.jsonl": JSONL, "a.json": array}.items():
        assert read(name + gz, save(text), LABELLED) == REVIEWS
    fasta = "".join(
        f">é{n} label={value}\n{s[0]}\n{s[1:]}\n" for n, (s, value) in enumerate(PEPTIDES)
    )
    assert read("a.fa" + gz, save(fasta), MEASURED) == PEPTIDES
    assert read("a.smi" + gz, save("CCO é\nC#N\n"), [TEXT]) == [("CCO",), ("C#N",)]
    lines = "".join(text + "\n" for text, _ in REVIEWS)
    assert read("a.txt" + gz, save(lines), [TEXT]) == [(text,) for text, _ in REVIEWS]


@pytest.mark.parametrize("how", SAVED)
def test_a_warning_names_a_file_whose_encoding_is_a_guess(read, tmp_path, caplog, how):
    read("a.csv", SAVED[how](CSV), LABELLED)
    guess = {"windows-1252": "Windows-1252", "utf-16-unmarked": "UTF-16"}.get(how)
    assert len(caplog.messages) == bool(guess)
    assert not guess or f"{tmp_path / 'a.csv'} is read as {guess}" in caplog.text


def test_utf_8_with_a_stray_byte_is_not_garbled_in_silence(read, caplog):
    read("a.csv", "text,label\né,1\n".encode() + b"\xe9,2\n", MEASURED)
    assert "a.csv is read as Windows-1252" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_one_accent_late_in_a_file(read, caplog, encoding):
    content = "text\n" + "a plain row\n" * 2000 + "café\n"
    assert read("a.csv", content.encode(encoding), [TEXT])[-1] == ("café",)
    assert ("Windows-1252" in caplog.text) == (encoding == "cp1252")


@pytest.mark.parametrize("text", ["\u03b1-helix β", "good 👍👍", "é <meta charset=windows-1252>"])
def test_short_utf_8_is_not_taken_for_windows_1252(read, text):
    assert read("a.csv", f"text,label\n{text},1\n", LABELLED) == [(text, "1")]


BODY = table(REVIEWS)
NUMBERED = [(i, *row) for i, row in enumerate(REVIEWS, 1)]
SHAPES = {
    "header-case.csv": " TEXT , Label \n" + BODY,
    "usual-names.csv": "review,class\n" + BODY,
    "longer-names.csv": "Review Text,True label (v2)\n" + BODY,
    "one-unknown-name.csv": table([("id", "text", "mood"), *NUMBERED]),
    "titles.csv": "Reviews, 2024\nExported:,today\n,\n" + CSV,
    "excel-hint.csv": "sep=,\n" + BODY,
    "semicolons.csv": table([("text", "label"), *REVIEWS], delimiter=";"),
    "pipes.txt": table([("text", "label"), *REVIEWS], delimiter="|"),
    "all-quoted.csv": table([("text", "label"), *REVIEWS], quoting=csv.QUOTE_ALL),
    "backslashes.csv": CSV.replace('""so""', '\\"so\\"'),
    "empty-cells.csv": CSV.replace("\n", ",,\n") + ",,,\n",
    "joined.csv": table([("text", "label"), *REVIEWS[:2]])
    + "\ufeff"
    + table([("text", "label"), *REVIEWS[2:]]),
    "r-row-names.csv": table([("text", "label"), *NUMBERED]),
    "no-header.csv": BODY,
    "no-header-label-first.tsv": table([row[::-1] for row in REVIEWS], delimiter="\t"),
    "no-header-numbered.csv": table(NUMBERED),
    "lines.json": JSONL,
    "commented.jsonl": "// note\n" + JSONL.replace("\n", ",\n"),
    "key-case.jsonl": JSONL.replace('"text"', '" Text"', 2),
    "indented.jsonl": "\n".join(json.dumps(item, indent=1) for item in OBJECTS),
    "wrapped.json": json.dumps({"version": 1, "data": OBJECTS}),
    "by-id.json": json.dumps(dict(enumerate(OBJECTS))),
    "arrays.json": json.dumps(REVIEWS),
    "columns.json": json.dumps({key: [item[key] for item in OBJECTS] for key in OBJECTS[0]}),
    "pandas.json": json.dumps({k: {i: o[k] for i, o in enumerate(OBJECTS)} for k in OBJECTS[0]}),
    "pandas-split.json": json.dumps({"columns": ["text", "label"], "data": REVIEWS}),
    "no-extension": JSONL,
}


@pytest.mark.parametrize("name", SHAPES)
def test_shapes(read, name):
    assert read(name, SHAPES[name], LABELLED) == REVIEWS


def test_parquet(read):
    import pyarrow
    import pyarrow.parquet

    out = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), out)
    assert read("a.parquet", out.getvalue(), LABELLED) == REVIEWS
    assert read("a.parquet.gz", gzip.compress(out.getvalue()), LABELLED) == REVIEWS
    with pytest.raises(SurefootError, match="not a sound Parquet file"):
        read("cut.parquet", out.getvalue()[:-9], LABELLED)


@pytest.mark.parametrize(
    "content",
    [
        "sequence;fitness\nNA;0,5\nMKV;-1,250\nNAN;1.234,5\nGG;2\n",
        "NA;0,5\nMKV;-1,25\nNAN;1234,5\nGG;2\n",
        'text,label\nNA,.5\nMKV,\u22121.25\nNAN,"1,234.5"\nGG,\uff12\n',
        "text\tlabel\nNA\t5e-1\nMKV\t-1,25\nNAN\t1\u00a0234,5\nGG\t+2\n",
        "sequence fitness\nNA   0.5\nMKV  -1.25\nNAN  1234.5\nGG   2\n",
        "s1,NA,0.5\ns2,MKV,-1.25\ns3,NAN,1234.5\ns4,GG,2\n",
        ">a|label=0,5|x\nNA*\n>b x= label=-1,25,y=2\nMKV\n>c [label=1234,5]\nNAN\n>d LABEL =2\nGG",
    ],
)
def test_numbers(read, content):
    assert read("a.csv", content, MEASURED) == PEPTIDES


@pytest.mark.parametrize(
    ("name", "content", "texts"),
    [
        ("a.csv", 'text\na,b\n"c, d"\n,,\n', ["a,b", "c, d"]),
        ("a.csv", "Protein sequence\nMKV\n", ["MKV"]),
        ("a.csv", "My peptides\n\nsequence\nMKV\n", ["MKV"]),
        ("a.csv", "MKV\nNA\n", ["MKV", "NA"]),
        ("a.csv", "MKV,1\nNA,0\n", ["MKV", "NA"]),
        ("a.tsv", "\tsmiles\n0\tCCO\n1\tCN\n", ["CCO", "CN"]),
        ("a.tsv", 'text\tn\n"open\t1\nshut"\t2\n"A" b\t3\n', ['"open', 'shut"', '"A" b']),
        ("a.csv", 'text,n\n"two\n\nlines",1\n', ["two\n\nlines"]),
        ("a.csv", 'text,n\n"open,1\nshut,2\n"a, b",3\n', ['"open', "shut", "a, b"]),
        ("a.csv", '"text" , "n"\n"a,\nb" , "1" \n"c\\" , "2"\n', ["a,\nb", "c\\"]),
        ("a.csv", 'text,n\n"a \\"b\\", C\\C",1\n', ['a "b", C\\C']),
        ("a.txt", 'yes, no\ntext\n"so, so"\n', ["yes, no", "text", '"so, so"']),
        ("a.smi", "# note\nName SMILES\nethanol CCO\n", ["CCO"]),
        ("a.json", '["a", "b\u2028c"]', ["a", "b\u2028c"]),
        ("a.jsonl", '{"text": "one", "tags": ["x", "y"]}', ["one"]),
        ("a.fasta", ";note\n>a\nMd#a\n#pKv\n", ["Md#a#pKv"]),
    ],
)
def test_texts_alone(read, name, content, texts):
    assert read(name, content, [TEXT]) == [(text,) for text in texts]


def test_a_cell_may_be_long(read):
    assert read("a.csv", f'text,label\n"{"a" * 200_000}",1\n', LABELLED) == [("a" * 200_000, "1")]


def test_the_user_chooses_by_name_or_position(read):
    columns = [Column("text", override="Title"), Column("label", kind="label", override=3)]
    assert read("a.csv", "title,text,a,label\nT,x,1.0,0\n", columns) == [("T", "1")]
    columns[0] = Column("text", override="2")
    assert read("a.csv", "a,b,1,5\nc,d,0,6\n", columns) == [("b", "1"), ("d", "0")]


def test_optional_columns(read):
    columns = [TEXT, Column("name", ("id",), required=False)]
    assert read("a.smi", "CCO ethyl alcohol\nCN\n", columns) == [
        ("CCO", "ethyl alcohol"),
        ("CN", None),
    ]
    assert read("a.fa", ">p1 some protein\nMK\n", columns) == [("MK", "p1")]
    assert read("a.csv", "text,other\nMK,1\n", columns) == [("MK", None)]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label,Label\na,1,2\n", "could each be the label.*label_column="),
        ("a.csv", "review,smiles,label\na,b,2\n", "'smiles', 'review' could each be the text"),
        ("a.csv", "text,a,b\nx,1,2\n", "no label column.*'a', 'b'.*label_column="),
        ("a.csv", "text,id\nx,1\n", "no label column"),
        ("a.csv", "x,1,5\ny,0,3\n", "no clear label column.*Add a header"),
        ("a.txt", "x\ny\n", "no clear label column"),
        ("a.fa", ">a OS=Homo\nMK\n", "no label in its FASTA headers"),
        (
            "a.csv",
            'text,label\na,"1,234"\nb,2\n',
            "line 2: the label '1,234' could be 1.234 or 1234",
        ),
        ("a.csv", "text,label\na,1\nb,2\nTotal,3\n", "line 4: a total of the rows above"),
        ("a.csv", "a,NaN\nb,2\nc,3\n", "line 1: the label 'NaN' is not a finite number"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "no rows"),
        ("a.csv", "Очень хороший фильм".encode("cp1251"), "save it as UTF-8"),
        ("a.csv", "text,label\na fine\0 film,1\n", "zero bytes"),
        ("a.csv", "text,label\n很好的电影,1\n".encode("gbk"), "save it as UTF-8"),
        ("a.csv", b"PK\x03\x04...", "workbook"),
        ("a.csv", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "not a text file"),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)[:-12], "damaged gzip"),
        ("a.json", '[\n{"text": "a", "label": 1},\n{"text": ', "line 3: not valid JSON"),
        pytest.param("a.json", "[" * 100_000, "nested too deeply", id="deep"),
        ("a.json", json.dumps({"train": OBJECTS, "test": OBJECTS}), "several lists"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "line 1: .*lone surrogate"),
    ],
)
def test_refusals_name_the_file_and_the_cause(read, name, content, message):
    with pytest.raises(SurefootError, match=f"(?s){name}.*{message}"):
        read(name, content, MEASURED)


def test_a_chosen_column_that_is_absent_is_never_replaced(read):
    for content in ("text\nx\n", "text,other\nx,y\n"):
        with pytest.raises(SurefootError, match=r"'body'.*text_column"):
            read("a.csv", content, [Column("text", override="body")])


def test_windows_1252_that_is_dense_in_accents_is_read(read):
    texts = ["Hyvää päivää, tämä on tärkeää", "Äänenlaatu on kyllä surkea"] * 200
    table = "text;label\r\n" + "".join(f"{text};1\r\n" for text in texts)
    assert read("a.csv", table.encode("cp1252"), LABELLED) == [(text, "1") for text in texts]


def test_one_stray_byte_leaves_the_other_rows_of_a_utf_8_file_as_they_are(read):
    texts = ["it isn\u2019t cheap", "très bon", "очень хороший фильм"] * 20
    table = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    found = read("a.tsv", table.encode() + "café\t0\n".encode("cp1252"), LABELLED)
    assert found == [*((text, "1") for text in texts), ("café", "0")]


@pytest.mark.parametrize(
    "packed",
    [
        lambda text: bz2.compress(text.encode(), 5),
        lambda text: text.encode("cp1252"),
        lambda text: text.encode(),  # with its one accent across two blocks
    ],
)
def test_one_accent_among_many_plain_rows(tmp_path, packed):
    rows = "".join(f"lazy pizza number {i},positive\n" for i in range(9000))
    text = f"{rows[: 2**18 - 1]}é\n{rows[:999]}"
    (tmp_path / "a.txt").write_bytes(packed(text))
    assert read_text(tmp_path / "a.txt") == text
