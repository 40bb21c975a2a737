"""The work behind `surefoot tokenize`: read, encode and append, from where the folder stands."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import islice
from pathlib import Path

import numpy as np
from xxhash import xxh3_64

from surefoot.data.corpus import CorpusWriter, InputRecord
from surefoot.errors import SurefootError, counted
from surefoot.recipes.lm.documents import Documents, Part
from surefoot.recipes.lm.encoding import Encoder

log = logging.getLogger("surefoot")

CHUNK_CHARACTERS = 2**19
COMMIT_SECONDS = 0.5
_COMMIT_SHARE = 0.03
"""Of the time. With many files or a slow disk, commits come further apart."""
_CHUNKS_AT_ONCE = 3
"""The tokenizer spreads each chunk over all cores. Several keep them busy while Python reads."""
_PART_CHARACTERS = 100
"""What a document costs beside its text, so that a chunk of empty ones is bounded too."""
_PROGRESS_SECONDS = 5.0


@dataclass
class _Chunk:
    parts: list[Part] = field(default_factory=list)
    characters: int = 0
    inputs: dict[int, InputRecord] = field(default_factory=dict)
    """Where the files, by number, stand after it."""
    bytes_done: int = 0
    error: SurefootError | None = None
    """What stopped the reading."""


def tokenize(
    files: list[Path], documents: Documents, encoder: Encoder, writer: CorpusWriter
) -> None:
    inputs, finished = dict(enumerate(writer.manifest.inputs)), writer.manifest.hash is not None
    if len(files) < len(inputs) or (finished and len(files) > len(inputs)):
        raise _other_input(f"{counted(len(inputs), 'file')}, not {len(files):,}")
    chunks = _chunks(files, documents, list(inputs.values()))
    if finished:
        if error := next(chunks).error:
            raise error
        writer.verify()
        log.info("This corpus is already finished, and sound.")
        return
    if writer.manifest.tokens:
        log.info("Resuming after %s.", counted(writer.manifest.documents, "document"))
    writer.commit(list(inputs.values()))
    writer.add_tokenizer(encoder.files())

    progress = _Progress(sum(file.stat().st_size for file in files), writer.manifest.tokens)
    due = time.monotonic() + COMMIT_SECONDS
    for chunk, tokens in _encoded(chunks, encoder):
        writer.append(tokens, sum(ends for _, ends in chunk.parts))
        inputs |= chunk.inputs
        if chunk.error or (began := time.monotonic()) >= due:
            writer.commit(list(inputs.values()))
            if chunk.error:
                raise chunk.error
            due = time.monotonic() + max(COMMIT_SECONDS, (time.monotonic() - began) / _COMMIT_SHARE)
        progress.show(chunk.bytes_done, writer.manifest.tokens)
    if writer.manifest.tokens == writer.manifest.documents:
        raise SurefootError(f"{files[0]} holds no text. Check the files, and --column.")
    writer.commit(list(inputs.values()), finished=True)


def _encoded(chunks: Iterator[_Chunk], encoder: Encoder) -> Iterator[tuple[_Chunk, np.ndarray]]:
    waiting: deque[tuple[_Chunk, Future[np.ndarray]]] = deque()
    with ThreadPoolExecutor(_CHUNKS_AT_ONCE) as pool:
        while True:
            for chunk in islice(chunks, _CHUNKS_AT_ONCE - len(waiting)):
                waiting.append((chunk, pool.submit(encoder.encode, chunk.parts)))
            if not waiting:
                return
            chunk, tokens = waiting.popleft()
            yield chunk, tokens.result()


def _chunks(files: list[Path], documents: Documents, done: list[InputRecord]) -> Iterator[_Chunk]:
    """What the corpus does not hold yet. There is at least one chunk, and none after an error."""
    chunk, bytes_before = _Chunk(), 0
    try:
        for number, path in enumerate(files):
            file = _Input(path, documents, done[number] if number < len(done) else None)
            try:
                for part in file.rest():
                    chunk.parts.append(part)
                    chunk.characters += len(part[0]) + _PART_CHARACTERS
                    if chunk.characters >= CHUNK_CHARACTERS:
                        chunk.inputs[number] = file.record()
                        chunk.bytes_done = bytes_before + documents.bytes_read
                        yield chunk
                        chunk = _Chunk()
            finally:
                if file.advanced:
                    chunk.inputs[number] = file.record()
            chunk.bytes_done = bytes_before = bytes_before + path.stat().st_size
    except SurefootError as error:
        chunk.error = error
    yield chunk


class _Input:
    """One file. It is known by the text read so far, so a bad line further on may be mended."""

    def __init__(self, path: Path, documents: Documents, before: InputRecord | None) -> None:
        self._path, self._documents, self._before = path, documents, before
        self._stamp = f"{path.stat().st_size} {path.stat().st_mtime_ns}"
        self._hasher, self._parts, self._done = xxh3_64(), 0, False
        self.advanced = False
        """Whether there is anything new to record."""

    def rest(self) -> Iterator[Part]:
        before = self._before
        if before and before.done and (before.name, before.stamp) == (self._path.name, self._stamp):
            return
        parts = map(self._counted, self._documents.of(self._path))
        if before:
            deque(islice(parts, before.parts + before.done), maxlen=0)
            if (self._parts, self._hasher.hexdigest()) != (before.parts, before.hash):
                raise _other_input(f"{before.name} as it was then, where {self._path} now stands")
        for part in parts:
            self.advanced = True
            yield part
        if not self._parts:
            log.warning("%s holds no document.", self._path)
        self._done = self.advanced = True

    def record(self) -> InputRecord:
        return InputRecord(
            name=self._path.name,
            stamp=self._stamp,
            parts=self._parts,
            hash=self._hasher.hexdigest(),
            done=self._done,
        )

    def _counted(self, part: Part) -> Part:
        self._hasher.update(part[0].encode() + (b"\xff" if part[1] else b"\xfe"))
        self._parts += 1
        return part


def _other_input(what: str) -> SurefootError:
    return SurefootError(
        f"The folder of --out was written from other text: {what}. Give the same files in the "
        "same order, or choose a new folder."
    )


class _Progress:
    def __init__(self, total_bytes: int, tokens: int) -> None:
        self._total, self._first_tokens = max(total_bytes, 1), tokens
        self._began = time.monotonic()
        self._first_bytes: int | None = None
        self._due = self._began

    def show(self, bytes_done: int, tokens: int) -> None:
        now = time.monotonic()
        if self._first_bytes is None:
            self._first_bytes = bytes_done
        if now < self._due:
            return
        elapsed = max(now - self._began, 1e-9)
        self._due = now + min(max(_PROGRESS_SECONDS, elapsed / 10), 60)
        speed = (tokens - self._first_tokens) / elapsed
        line = f"{bytes_done / self._total:.0%}  {tokens:,} tokens  {speed:,.0f} tokens/s"
        if gained := bytes_done - self._first_bytes:
            left = (self._total - bytes_done) * elapsed / gained
            line += f"  {timedelta(seconds=round(left))} left"
        log.info("%s", line)
