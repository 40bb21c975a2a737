"""Tokenising against the tokenizer's own batch call, and resuming in a billion tokens."""

import contextlib
import io
import json
import logging
import os
import time
from pathlib import Path

import numpy as np

import surefoot
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Peak, Setup, in_fork, rotated, timed
from surefoot.cli import main
from surefoot.data import corpus

_LENGTH, _BATCH = 2048, 64


def measure(setup: Setup) -> list[Figure]:
    return (_tokenising(setup) if setup.has_peer("transformers") else []) + _resuming(setup)


def _tokenising(setup: Setup) -> list[Figure]:
    from transformers import AutoTokenizer

    clock = time.process_time if setup.cpu_time else time.perf_counter
    count, folder = setup.size(5_000, 20), setup.new_folder()
    small, large = (in_fork(_write_text, folder / f"{n}.jsonl", n) for n in (count, 10 * count))
    in_fork(_train_tokenizer, small, folder / "tokenizer")

    def own_call() -> float:

        texts = _texts(small)
        began = clock()
        tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
        for first in range(0, len(texts), 1000):
            tokenizer(texts[first : first + 1000], add_special_tokens=False)
        return clock() - began

    def command(file: Path) -> tuple[float, float]:
        words = [file, "--tokenizer", folder / "tokenizer", "--out", setup.new_folder()]
        peak, began = Peak(), clock()
        with contextlib.redirect_stdout(io.StringIO()):
            assert main(["tokenize", *map(str, words)]) == 0
        return clock() - began, peak.bytes / 1e6

    ours, theirs = [], []
    for number in range(setup.size(5, 1)):
        for results, *call in rotated([(ours, command, small), (theirs, own_call)], number):
            results.append(in_fork(*call))
    seconds, peaks = zip(*ours, strict=True)
    size = f"{small.stat().st_size / 1e6:,.0f} MB"
    return [
        milliseconds(f"tokenize, {size}: time", seconds),
        ratio("tokenize: speed, against the tokenizer's batch call", theirs, seconds),
        Figure(f"tokenize, {size}: memory", peaks, " MB"),
        Figure("tokenize, ten times the text: memory", [in_fork(command, large)[1]], " MB"),
    ]


def _write_text(path: Path, documents: int) -> Path:
    """Documents of about 2 kB, from made-up words with Zipf's frequencies."""
    draw = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(draw.choice(letters, draw.integers(2, 9))) for _ in range(20_000)])
    with path.open("w") as file:
        for _ in range(documents):
            chosen = words[draw.zipf(1.2, draw.integers(20, 700)) % len(words)]
            print(json.dumps({"text": " ".join(chosen.tolist())}), file=file)
    return path


def _texts(path: Path) -> list[str]:
    return [json.loads(line)["text"] for line in path.read_text().splitlines()]


def _train_tokenizer(text: Path, folder: Path) -> None:
    from tokenizers import ByteLevelBPETokenizer, Tokenizer
    from transformers import PreTrainedTokenizerFast

    bpe = ByteLevelBPETokenizer()
    bpe.train_from_iterator(_texts(text)[:1000], 8000, show_progress=False)
    trained = Tokenizer.from_str(bpe.to_str())
    PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="<end>").save_pretrained(folder)


class _Unread(surefoot.Tokens):
    """The same corpus to a run, which gets to a late step without reading it."""

    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


def _resuming(setup: Setup) -> list[Figure]:
    tokens, folder = setup.size(10**9, 10**7), setup.new_folder()
    _sparse_corpus(folder, tokens)
    runs = {step: setup.new_folder() for step in (1, tokens // _LENGTH // _BATCH - 1)}

    def go(data: type[surefoot.Tokens], step: int, until: int) -> None:
        with (
            contextlib.suppress(InterruptedError),
            surefoot.Run(runs[step], {"seen": {}}, save_every=step, progress=False) as run,
        ):
            for _ in run.batches(data(folder, _LENGTH), _BATCH):
                if run.step == until:
                    raise InterruptedError

    logging.getLogger("surefoot").setLevel(logging.WARNING)
    seconds: dict[int, list[float]] = {step: [] for step in runs}
    for step in runs:
        go(_Unread, step, step)
    for number in range(setup.size(21, 1)):
        for step in rotated(list(runs), number):
            seconds[step].append(timed(lambda step=step: go(surefoot.Tokens, step, step)))
    early, late = seconds.values()
    return [
        milliseconds(f"{tokens:,} tokens: resume at step 1, to its first batch", early),
        ratio(f"{tokens:,} tokens: resume at step {max(runs):,}", late, early),
    ]


def _sparse_corpus(folder: Path, tokens: int) -> None:
    manifest = corpus.Manifest(
        tokenizer=corpus.TokenizerRecord(name="none", hash="0", size=2**16, end_token=0),
        options={},
        dtype="<u2",
        shard_tokens=corpus.SHARD_TOKENS,
        tokens=tokens,
        hash="0",
    )
    (folder / corpus.MANIFEST).write_text(manifest.model_dump_json())
    for number in range(-(-tokens // corpus.SHARD_TOKENS)):
        corpus.shard_path(folder, number).touch()
        os.truncate(corpus.shard_path(folder, number), manifest.shard_bytes(number))
