"""`surefoot tokenize`, against the tokenizer's own call."""

import bz2
import csv
import gzip
import json
import lzma
import os
import shutil
import signal

import pytest
from support.command import surefoot
from support.corpora import documents, make_tokenizer, write_jsonl

from surefoot import SurefootError, Tokens
from surefoot.cli import tokenizing
from surefoot.data import corpus
from surefoot.recipes.files import Column, read_rows
from surefoot.recipes.files import decode as reading

transformers = pytest.importorskip("transformers")

TEXTS = [*documents(200), ' padded,\n"quoted"\u2028text\n', "end"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return make_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def tokenize(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "SHARD_TOKENS", 500)
    monkeypatch.setattr(tokenizing, "CHUNK_CHARACTERS", 2000)
    monkeypatch.setattr(tokenizing, "COMMIT_SECONDS", 0)

    def run(*words, out="out", tokenizer=tokenizer):
        return surefoot("tokenize", *words, "--tokenizer", tokenizer, "--out", tmp_path / out)

    return run


def expected(tokenizer, texts):
    loaded = transformers.AutoTokenizer.from_pretrained(tokenizer)
    rows = loaded(texts, add_special_tokens=False)["input_ids"]
    return [token for row in rows for token in [*row, loaded.eos_token_id]]


def stored(folder):
    return [sample.item() for sample in Tokens(folder, 1)]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def test_every_format_gives_the_documents_in_order(tokenize, tokenizer, tmp_path):
    import pyarrow.parquet

    (data := tmp_path / "data").mkdir()
    lines = write_jsonl(data / "a.jsonl", [*TEXTS, ""]).read_bytes()
    (data / "b.json.gz").write_bytes(gzip.compress(lines))
    (data / "c.jsonl.bz2").write_bytes(bz2.compress(lines.decode().encode("utf-16")))
    pyarrow.parquet.write_table(pyarrow.table({"content": TEXTS}), data / "d.parquet")
    with (data / "e.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([("id", "Text"), *enumerate(TEXTS)])
    (data / "f.txt").write_bytes(b"one\r\n\r\ntwo\r\n")
    (data / "g.json").write_text(json.dumps([{"text": "the fox"}], indent=2))
    (data / "README.md").write_text("not data")

    texts = [*TEXTS, ""] * 3 + TEXTS * 2 + ["one\n\ntwo\n", "the fox"]
    ended = tokenize(data).ok()
    assert stored(tmp_path / "out") == expected(tokenizer, texts)
    assert f"in {len(texts):,} documents" in ended.out and "tokens/s" in ended.err
    copy = Tokens(tmp_path / "out", 4).tokenizer_folder
    assert expected(copy, TEXTS) == expected(tokenizer, TEXTS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    ("ending", "pack"), [("", bytes), (".xz", lzma.compress), (".bz2", bz2.compress)]
)
def test_it_reads_a_table_as_the_recipes_do(tokenize, tokenizer, tmp_path, ending, pack, encoding):
    texts = ["Hyvää päivää, väki", 'a 5" disk', "café"]
    table = 'id;text\n1;"Hyvää päivää, väki"\n2;a 5" disk\n3;café\n'
    (file := tmp_path / f"a.csv{ending}").write_bytes(pack(table.encode(encoding)))
    assert [row["text"] for row in read_rows(file, [Column("text")])] == texts
    tokenize(file).ok()
    assert stored(tmp_path / "out") == expected(tokenizer, texts)


def test_a_long_text_is_one_document_or_one_a_line(tokenize, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_CHARACTERS", 300)
    (book := tmp_path / "book.txt").write_text("\n".join(documents(99)) + "\n\n")
    tokenize(book).ok()
    text = transformers.AutoTokenizer.from_pretrained(tokenizer).decode(stored(tmp_path / "out"))
    assert text == book.read_text() + "<end>"
    tokenize(book, "--lines", out="lines").ok()
    assert stored(tmp_path / "lines") == expected(tokenizer, documents(99))


def test_kills_lose_only_the_last_moments(tokenize, tmp_path, monkeypatch):
    files = [write_jsonl(tmp_path / f"{n}.jsonl", documents(60, n)) for n in range(3)]
    tokenize(*files, out="straight").ok()
    commit, commits = corpus.CorpusWriter.commit, []

    def killed_at_the_third(writer, *arguments, **keywords):
        commits.append(None)
        if len(commits) == 3 and done[-1] < 180:  # with tokens that are not yet on record
            os.kill(os.getpid(), signal.SIGKILL)
        commit(writer, *arguments, **keywords)

    monkeypatch.setattr(corpus.CorpusWriter, "commit", killed_at_the_third)
    monkeypatch.setattr(tokenizing, "_COMMIT_SHARE", float("inf"))
    monkeypatch.setattr(tokenizing, "CHUNK_CHARACTERS", 7000)
    done = [0]
    while (ended := tokenize(*files)).status:
        assert ended.status == -signal.SIGKILL, ended.err
        done.append(corpus.Manifest.read(tmp_path / "out").documents)
        assert done[-1] > done[-2]
        with pytest.raises(SurefootError, match="unfinished"):
            Tokens(tmp_path / "out", 4)
    assert len(done) > 3 and "Resuming after" in ended.err
    assert contents(tmp_path / "out") == contents(tmp_path / "straight")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (rb'{"text": "\udcff"}', "not valid UTF-8"),
        (b'{"text": null}', "its text is null"),
        (b'{"other": "x"}', "its text is null or missing"),
    ],
)
def test_a_bad_line_is_named_and_can_be_mended_or_skipped(
    tokenize, tokenizer, tmp_path, line, cause
):
    file = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    lines = file.read_bytes().split(b"\n")
    file.write_bytes(b"\n".join([*lines[:150], line, *lines[150:]]))
    assert f"a.jsonl, line 151: {cause}" in tokenize(file).refused()
    assert corpus.Manifest.read(tmp_path / "out").documents == 150
    if "JSON" in cause:
        write_jsonl(file, TEXTS)
    ended = tokenize(file, "--skip-bad-rows").ok()
    assert ("without 1 bad row" in ended.out) == ("JSON" not in cause)
    assert ("in the files read this time" in ended.out) == ("JSON" not in cause)
    assert stored(tmp_path / "out") == expected(tokenizer, TEXTS)


def test_a_corpus_is_not_overwritten(tokenize, tmp_path):
    file, out = write_jsonl(tmp_path / "a.jsonl", TEXTS, key="body_a"), tmp_path / "out"
    assert "--column" in tokenize(file, "--column", "prose").refused()
    tokenize(file).ok()
    before = contents(out)
    os.utime(file, (1, 1))
    assert "already finished" in tokenize(file).ok().err
    other = make_tokenizer(tmp_path / "other", size=280)
    assert "another tokenizer" in tokenize(file, tokenizer=other).refused()
    assert "1 file, not 2" in tokenize(file, file).refused()
    assert "--lines" in tokenize(file, "--lines").refused()
    assert "holds other files" in tokenize(file, out="other").refused()
    assert "other text" in tokenize(write_jsonl(tmp_path / "b.jsonl", TEXTS * 2)).refused()
    assert contents(out) == before
    (out / "shard-00001.bin").write_bytes(bytes(1000))
    assert "shard-00001.bin does not match its hash" in tokenize(file).refused()


def test_files_that_hold_no_documents(tokenize, tmp_path):
    cases = {
        "empty.jsonl": (b"", "holds no text"),
        "cut.jsonl.gz": (gzip.compress(b'{"text": "a"}\n' * 9)[:-9], "Cannot read"),
        "first.jsonl": (
            b'{"url": "a"}\n{"url": "b", "text": "c"}',
            "line 1: its text is null or missing",
        ),
        "binary.txt": (bytes(99), "zero bytes"),
        "mixed.txt": ("é\n".encode() * 99_999 + b"\xe9\n", "line 100000: not valid UTF-8"),
        "fake.parquet": (b"PAR1", "not a sound Parquet"),
        "quote.csv": (b'id,text\n1,a\n2,"b\nc\n', "line 4: its text is null or missing"),
    }
    for name, (content, message) in cases.items():
        (tmp_path / name).write_bytes(content)
        assert message in tokenize(tmp_path / name, out=f"{name}.out").refused()


def test_a_table_of_long_documents_keeps_its_layout(tokenize, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "PIECE_CHARACTERS", 100)  # which ends inside the second cell
    texts = ["the fox", "a lazy dog\n" * 20, "end"]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("", "text"), *enumerate(texts)])  # as pandas writes it
    tokenize(tmp_path / "a.csv").ok()
    assert stored(tmp_path / "out") == expected(tokenizer, texts)


def test_a_json_array_is_read_like_json_lines(tokenize, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "LONGEST_LINE", 20)
    array = json.dumps([{"text": text} for text in (" the fox\n", None, "end")])
    (file := tmp_path / "a.json.bz2").write_bytes(bz2.compress(array.encode()))
    assert "pass --skip-bad-rows" in tokenize(file).refused()
    assert "without 1 bad row" in tokenize(file, "--skip-bad-rows").ok().out
    assert stored(tmp_path / "out") == expected(tokenizer, [" the fox\n", "end"])


def test_json_lines_under_another_name_are_not_running_text(tokenize, tokenizer, tmp_path):
    tokenize(write_jsonl(tmp_path / "a.jsonl.00", TEXTS)).ok()
    assert stored(tmp_path / "out") == expected(tokenizer, TEXTS)


def test_what_a_folder_does_not_give_is_named(tokenize, tmp_path):
    (data := tmp_path / "data").mkdir()
    tokenize(write_jsonl(data / "a.jsonl", TEXTS), out="data/earlier").ok()
    (data / "b.md").write_text("the fox")
    (data / "c.jsonl").touch()
    (data / "linked").symlink_to(tmp_path)
    warnings = tokenize(data).ok().err
    assert "'b.md', 'linked'" in warnings and "c.jsonl holds no document" in warnings
    assert stored(tmp_path / "out") == stored(data / "earlier")
    (data / "d.jsonl").symlink_to(tmp_path / "gone")
    assert "d.jsonl is a pipe, a device or a broken link" in tokenize(data, out="other").refused()


def test_a_resume_refuses_another_end_token(tokenize, tokenizer, tmp_path):
    file = write_jsonl(tmp_path / "a.jsonl", ["the fox", None, "end"])
    tokenize(file).refused()
    config = shutil.copytree(tokenizer, tmp_path / "chat") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"eos_token": "<pad>"}))
    ended = tokenize(file, "--skip-bad-rows", tokenizer=config.parent)
    assert "another tokenizer" in ended.refused()
