"""What a save costs its writer on many processes, from made-up reports of a 70B model."""

import math
import pickle
from time import process_time

from benchmarks.figures import Figure
from benchmarks.harness import Setup, in_fork
from surefoot.checkpoint.writer import Report, merge
from surefoot.folder import manifest
from surefoot.folder.manifest import FileRecord, Piece, TensorRecord
from surefoot.storage.content import MAX_BYTES, checksum

LAYERS, WIDTH, HIDDEN, KEYS, VOCABULARY = 80, 8192, 28672, 1024, 128256  # Llama 3 70B
_LAYER = {
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEYS, WIDTH),
    "self_attn.v_proj": (KEYS, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (HIDDEN, WIDTH),
    "mlp.up_proj": (HIDDEN, WIDTH),
    "mlp.down_proj": (WIDTH, HIDDEN),
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
}
_ENTRIES = ("model/{}", "optimizer/state/{}/exp_avg", "optimizer/state/{}/exp_avg_sq")


def measure(setup: Setup) -> list[Figure]:
    figures = []
    for ranks in (256, 1024):
        seconds, size = in_fork(_commit, ranks, setup.size(LAYERS, 1))
        figures += [
            Figure(f"{ranks:,} ranks: the writer's CPU time", [seconds], " s"),
            Figure(f"{ranks:,} ranks: that, for each rank", [seconds / ranks * 1e3], " ms"),
            Figure(f"{ranks:,} ranks: manifest (limit {MAX_BYTES >> 20})", [size / 2**20], " MiB"),
        ]
    return figures


def _commit(ranks: int, layers: int) -> tuple[float, int]:
    """From the reports as they arrive to the manifest's bytes, read back once."""
    sent = [pickle.dumps(report(rank, ranks, layers)) for rank in range(ranks)]
    began = process_time()
    data = manifest.encode(merge(1, [pickle.loads(each) for each in sent], {}))  # noqa: S301
    return process_time() - began, len(data)


def report(rank: int, ranks: int, layers: int) -> Report:
    """One process's rows of the weights and of AdamW's moments, as FSDP cuts them."""
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH), "lm_head": (VOCABULARY, WIDTH)}
    shapes |= {"model.norm": (WIDTH,)}
    shapes |= {f"model.layers.{n}.{key}": _LAYER[key] for n in range(layers) for key in _LAYER}
    file, tensors = f"state-{rank:05d}.safetensors", {}
    for module, shape in shapes.items():
        each = math.ceil(shape[0] / ranks) * math.prod(shape[1:])
        start, stop = rank * each, min((rank + 1) * each, math.prod(shape))
        for name in (entry.format(f"{module}.weight") for entry in _ENTRIES):
            key = f"{name}@{start}:{stop}"
            pieces = (Piece(file, key, start, stop, checksum(key.encode())),)
            tensors[name] = TensorRecord("F32", shape, pieces if start < stop else ())
    size = sum(4 * (p.stop - p.start) for record in tensors.values() for p in record.pieces)
    return Report({}, {file: FileRecord(size, checksum(file.encode()))}, tensors)
