"""Run folders with made-up logs, for the report."""

import json
import random

from surefoot.folder.folder import RunFolder


def write_run(path, records, events=(), **info):
    folder = RunFolder(path)
    folder.claim()
    folder.write_info({"id": "abc", "settings": {"seed": 0}, **info})
    folder.release()
    for name, lines in (("metrics.jsonl", records), ("events.jsonl", events)):
        with open(path / name, "w") as file:
            file.writelines(f"{json.dumps(line)}\n" for line in lines)
    return path


def event(step, kind, **fields):
    return {"step": step, "event": kind, "time": 1_700_000_000 + step, **fields}


def falling(steps, spike_at=None):
    """What a Trainer logs: four keys a step, and an evaluation twenty times."""
    noise = random.Random(0).random
    for step in range(1, steps + 1):
        done = step / steps
        loss = 3 / (1 + 9 * done)
        seen = 900.0 if step == spike_at else loss * (0.8 + 0.4 * noise())
        rate = 1e-3 * (1 - done)
        yield {"step": step, "loss": seen, "lr": rate, "grad_norm": 1 + noise(), "epoch": 3 * done}
        if step % (steps // 20) == 0:
            yield {"step": step, "valid/loss": loss + 0.2, "valid/accuracy": done**0.25}


def eventful(path, lr=0.001):
    """A finished run of 1,000 steps that met every kind of failure."""
    seconds = {"data": 25.0, "forward": 25.0, "backward": 40.0, "save": 10.0}
    events = [
        event(0, "start"),
        *(event(step, "checkpoint", bytes=10) for step in (0, 200, 400)),
        event(400, "damage", file="checkpoints/step-00000400/model.safetensors"),
        event(200, "resume", level=1, reasons=[], lost_steps=230),
        event(700, "rollback", to=600, reason="a weight is not finite"),
        event(650, "skip", reason="the loss is not finite"),
        event(1000, "timing", steps=1000, samples=32000, seconds=seconds),
        event(1000, "finish"),
    ]
    settings = {"seed": 0, "optimizer": [{"name": "AdamW", "lr": lr}]}
    return write_run(path, falling(1000, spike_at=333), events, settings=settings)
