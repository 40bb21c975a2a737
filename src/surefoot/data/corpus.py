"""A tokenised corpus on disk: shards of token ids, and `tokens.json`, which describes them."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, NonNegativeInt, PositiveInt, ValidationError
from xxhash import xxh3_128, xxh3_128_hexdigest

from surefoot.errors import SurefootError
from surefoot.storage.layout import LOCK
from surefoot.storage.local import LocalStore, write_all
from surefoot.storage.lock import Lock
from surefoot.storage.store import explained

MANIFEST = "tokens.json"
TOKENIZER = "tokenizer"
SHARD_TOKENS = 2**28


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class TokenizerRecord(_Record):
    name: str
    hash: str
    """Of its vocabulary, and of how it cuts a fixed text."""
    size: PositiveInt
    end_token: NonNegativeInt


class InputRecord(_Record):
    """How much of one input file is in the shards."""

    name: str
    stamp: str
    """Its size and time. While they are unchanged, a finished file need not be read again."""
    parts: NonNegativeInt = 0
    """Documents, and pieces of long text files."""
    hash: str = ""
    done: bool = False


class Manifest(_Record):
    format: Literal[1] = 1
    tokenizer: TokenizerRecord
    options: dict[str, str | bool | None]
    dtype: Literal["<u2", "<u4"]
    shard_tokens: PositiveInt
    """In each shard but the last."""
    tokens: NonNegativeInt = 0
    documents: NonNegativeInt = 0
    shards: list[str] = []
    """The hash of each shard that is complete."""
    hash: str | None = None
    """Of the content. None until the corpus is finished."""
    inputs: list[InputRecord] = []

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        try:
            return cls.model_validate_json((folder / MANIFEST).read_bytes())
        except OSError as error:
            raise SurefootError(
                f"Cannot read {folder / MANIFEST}: {error.strerror}. Give a folder that "
                "`surefoot tokenize` wrote."
            ) from None
        except ValidationError as error:
            first = error.errors()[0]
            raise SurefootError(
                f"{folder / MANIFEST} is damaged, or from a newer surefoot "
                f"({'.'.join(map(str, first['loc'])) or 'JSON'}: {first['msg']}). Copy it again."
            ) from None

    def shard_bytes(self, number: int) -> int:
        tokens = min(self.shard_tokens, self.tokens - number * self.shard_tokens)
        return tokens * np.dtype(self.dtype).itemsize

    def check_sizes(self, folder: Path) -> None:
        for number in range(-(-self.tokens // self.shard_tokens)):
            path, wanted = shard_path(folder, number), self.shard_bytes(number)
            size = path.stat().st_size if path.is_file() else None
            # An unfinished shard may run on past the last record of it.
            if size is None or size < wanted or (size > wanted and self.hash is not None):
                found = "missing" if size is None else "truncated" if size < wanted else "too long"
                raise damaged(path, f"is {found}: it has {size or 0:,} of its {wanted:,} bytes")


def shard_path(folder: Path, number: int) -> Path:
    return folder / f"shard-{number:05d}.bin"


def damaged(path: Path, how: str) -> SurefootError:
    return SurefootError(
        f"{path} {how}. Copy it again, or tokenise the same files into a new folder: "
        "a run resumes on either."
    )


class CorpusWriter:
    """Appends to a corpus, under the folder's lock. A kill loses what follows the last commit."""

    def __init__(
        self, folder: Path, tokenizer: TokenizerRecord, options: dict[str, str | bool | None]
    ) -> None:
        self._folder, self._store = folder, LocalStore(str(folder.absolute()))
        self._lock = Lock(self._store)
        self._shard: BinaryIO | None = None
        self.manifest = Manifest(
            tokenizer=tokenizer,
            options=options,
            dtype="<u2" if tokenizer.size <= 2**16 else "<u4",
            shard_tokens=SHARD_TOKENS,
        )
        """As the folder holds it, with the counts of what has been appended since."""

    def __enter__(self) -> Self:
        with explained("open", str(self._folder)):
            names = [name for name in self._store.names() if name[0] != "." and name != LOCK]
            if names and MANIFEST not in names:
                raise SurefootError(
                    f"{self._folder} holds other files, such as {names[0]}. Choose a new folder."
                )
            self._lock.acquire()
        try:
            if (self._folder / MANIFEST).exists():
                self._take_up(Manifest.read(self._folder))
        except BaseException:
            self._lock.release()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if self._shard is not None:
            self._shard.close()
        self._lock.release()

    def _take_up(self, found: Manifest) -> None:
        ours = self.manifest
        if found.tokens == found.documents:
            return  # It holds no text, so other files or options lose nothing.
        # A base model and its chat model often differ in their end token alone.
        then, now = ((each.tokenizer.hash, each.tokenizer.end_token) for each in (found, ours))
        if then != now:
            raise SurefootError(
                f"{self._folder} was written with another tokenizer: {found.tokenizer.name} as it "
                f"was then, not {ours.tokenizer.name}. Give that one, or choose a new folder."
            )
        for name, value in ours.options.items():
            if found.options.get(name) != value:
                raise SurefootError(
                    f"{self._folder} was written with --{name} set to {found.options.get(name)}, "
                    f"not {value}. Put it back, or choose a new folder."
                )
        found.check_sizes(self._folder)
        self.manifest = found

    def add_tokenizer(self, files: Mapping[str, bytes]) -> None:
        with explained("write", str(self._folder)):
            self._store.delete(TOKENIZER)
            for name, content in files.items():
                self._store.put(f"{TOKENIZER}/{name}", content)

    def append(self, tokens: np.ndarray, documents: int) -> None:
        manifest = self.manifest
        count, shards, each = manifest.tokens, list(manifest.shards), manifest.shard_tokens
        with explained("write", str(self._folder)):
            while len(tokens):
                if self._shard is None:
                    self._shard = shard_path(self._folder, count // each).open("ab", buffering=0)
                    self._shard.truncate(count % each * np.dtype(manifest.dtype).itemsize)
                part, tokens = np.split(tokens, [each - count % each])
                write_all(self._shard.fileno(), [part.astype(manifest.dtype).tobytes()])
                count += len(part)
                if count % each == 0:
                    os.fsync(self._shard.fileno())
                    self._shard.close()
                    self._shard = None
                    shards.append(self._hash(len(shards)))
        changes = {"tokens": count, "shards": shards, "documents": manifest.documents + documents}
        self.manifest = manifest.model_copy(update=changes)

    def commit(self, inputs: Sequence[InputRecord], *, finished: bool = False) -> None:
        """Make all that was appended durable. `inputs` say what it came from."""
        manifest, shards = self.manifest, list(self.manifest.shards)
        self._lock.check()
        with explained("write", str(self._folder)):
            if finished and manifest.tokens % manifest.shard_tokens:
                last = shard_path(self._folder, len(shards))
                os.truncate(last, manifest.shard_bytes(len(shards)))
                shards.append(self._hash(len(shards)))
            if self._shard is not None:
                os.fsync(self._shard.fileno())
            whole = xxh3_128_hexdigest(" ".join(shards).encode()) if finished else None
            changes = {"inputs": list(inputs), "shards": shards, "hash": whole}
            self.manifest = manifest.model_copy(update=changes)
            self._store.put(MANIFEST, self.manifest.model_dump_json(indent=1).encode())

    def verify(self) -> None:
        """Compare every complete shard with its hash."""
        for number, expected in enumerate(self.manifest.shards):
            with explained("read", str(self._folder)):
                if self._hash(number) != expected:
                    raise damaged(shard_path(self._folder, number), "does not match its hash")

    def _hash(self, number: int) -> str:
        with shard_path(self._folder, number).open("rb") as file:
            return hashlib.file_digest(file, xxh3_128).hexdigest()  # type: ignore[arg-type]
