"""Run folders built from plain bytes, and ways to damage them."""

import itertools
import random
from pathlib import Path

from surefoot.folder.folder import Blob, RunFolder
from surefoot.folder.manifest import Manifest, Piece, TensorRecord

FILE = "state.safetensors"


def payload(step, size=64):
    return random.Random(step).randbytes(size)


def save(folder, step, data=None, *, cuts=(), run=None):
    """Commit a checkpoint with one float32 tensor, model/w, split into pieces at `cuts`."""
    data = payload(step) if data is None else data
    edges = [0, *cuts, len(data) // 4]
    spans = {f"w{i}": span for i, span in enumerate(itertools.pairwise(edges))}
    view = memoryview(data)
    staging = folder.stage(step, "token")
    record, hashes = staging.write(
        FILE, [Blob(key, "F32", (b - a,), view[4 * a : 4 * b]) for key, (a, b) in spans.items()]
    )
    pieces = tuple(Piece(FILE, key, a, b, hashes[key]) for key, (a, b) in spans.items())
    tensors = {"model/w": TensorRecord("F32", (edges[-1],), pieces)}
    manifest = Manifest(step, {FILE: record}, tensors, {}, run or {})
    staging.commit(manifest)
    return manifest


def load(folder, step):
    manifest = folder.manifest(step)
    folder.verify(manifest)
    out = bytearray(manifest.tensors["model/w"].nbytes)
    with folder.reader(manifest) as reader:
        reader.read("model/w", 0, len(out) // 4, memoryview(out))
    return bytes(out)


def start(location, steps=(), **options):
    """A claimed folder with a checkpoint and a log line for each step."""
    folder = RunFolder(location)
    folder.claim(**options)
    folder.write_info({"settings": {"config": {"width": 8}}, "extra": {"vocabulary": ["é"]}})
    for step in steps:
        folder.metrics.append(step, {"loss": step / 2})
        save(folder, step, run={"metrics": {"loss": step / 2}})
    return folder


def contents(path):
    """Every entry under a folder, with the bytes of the files."""
    return {
        str(entry.relative_to(path)): entry.read_bytes() if entry.is_file() else None
        for entry in Path(path).rglob("*")
    }


def litter(path):
    return sorted(name for name in contents(path) if Path(name).name.startswith("."))


def flip(path, offset=None, bit=0):
    """Change one bit in place, as a disk would: every hard link to the file sees it."""
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1 << bit
    path.write_bytes(data)


DAMAGES = {
    "flipped": flip,
    "flipped at the start": lambda path: flip(path, 0),
    "flipped at the end": lambda path: flip(path, -1),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "emptied": lambda path: path.write_bytes(b""),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "extended": lambda path: path.write_bytes(path.read_bytes() + b"x"),
    "missing": Path.unlink,
}
