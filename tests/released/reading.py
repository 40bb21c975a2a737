"""What a run folder holds, as plain values that a release records and a later one compares."""

import hashlib
import json

import torch

import surefoot


def stages(folder):
    """The runs in a folder that have a checkpoint, as paths relative to it."""
    status = surefoot.status(folder)
    if "stages" not in status:
        return ["."]
    return [stage["name"] for stage in status["stages"] if stage["checkpoints"]]


def log(run):
    """Every logged value but a swarm's speed, which comes from the clock."""
    file = run / "metrics.jsonl"
    lines = map(json.loads, file.read_text().splitlines() if file.exists() else ())
    return [{k: v for k, v in line.items() if k != "peer/samples_per_second"} for line in lines]


def weight_digests(folder):
    """A digest of each kept checkpoint's weights. Loading rounds nothing, on any processor."""
    return {
        f"{stage}@{kept['step']}": _digest(surefoot.load_weights(folder / stage, kept["step"]))
        for stage in stages(folder)
        for kept in surefoot.status(folder / stage)["checkpoints"]
    }


def _digest(weights):
    assert weights
    digest = hashlib.blake2b(digest_size=16)
    for key, tensor in sorted(weights.items()):
        digest.update(f"{key} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().tobytes())
    return digest.hexdigest()
