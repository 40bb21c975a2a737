"""Show where a run stands. It is safe to use while the run trains."""

import argparse
import json
import os
from collections.abc import Iterator
from typing import Any

from surefoot.cli import output
from surefoot.folder.status import status

_CHECKPOINTS_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a run folder: a path or a URL")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    state = status(os.path.expanduser(args.folder))
    if args.json:
        print(json.dumps(state, indent=2))
        return
    lines = [f"{args.folder}: {_headline(state)}"]
    for label, values in _sections(state):
        lines += [f"  {'' if at else label:<13}{value}" for at, value in enumerate(values)]
    print(output.printable("\n".join(lines)))


def _headline(state: dict[str, Any]) -> str:
    if "stages" in state:
        done = sum(stage["finished"] for stage in state["stages"])
        return f"{state['state']}, {done} of {len(state['stages'])} stages done"
    if state["state"] == "waiting":
        return "waiting"
    if state["finished"]:
        return f"{state['state']} at step {state['step']:,}"
    total = state["target"].get("total_steps")
    of = f" of {total:,}" if isinstance(total, int) else ""
    reached = max(state["step"], state["logged_step"])
    if state["live"]:
        return f"live at step {reached:,}{of}"
    if not state["checkpoints"]:
        return "stopped, with no checkpoint"
    return f"stopped at step {reached:,}{of}; its command resumes from step {state['step']:,}"


def _sections(state: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    if recipe := (state["extra"] or {}).get("recipe"):
        yield "recipe", [str(recipe)]
    yield "stages", _aligned({each["name"]: _headline(each) for each in state.get("stages", ())})
    yield "metrics", _aligned({key: _number(value) for key, value in state["metrics"].items()})
    if (best := state["best"]) and best.get("scores"):
        step, value = best["scores"][0]
        yield "best", [f"{best['key']} {_number(value)} at step {step:,}"]
    if kept := state["checkpoints"]:
        steps = ", ".join(str(each["step"]) for each in kept[-_CHECKPOINTS_SHOWN:])
        more = "..., " if len(kept) > _CHECKPOINTS_SHOWN else ""
        each = output.size(kept[-1]["size"])
        yield "checkpoints", [f"{more}{steps} (the newest has {each})"]
        yield "fingerprint", [state["fingerprint"]]
    runs = state.get("stages", [state])
    yield "damaged", [each["problem"] for run in runs for each in run["damaged"]]
    aside = [each for run in runs for each in run["aside"]]
    yield "set aside", [f"{a['path']} ({a['reason']}, {output.size(a['size'])})" for a in aside]


def _aligned(values: dict[str, str]) -> list[str]:
    width = max(map(len, values), default=0)
    return [f"{key:<{width}}  {value}" for key, value in values.items()]


def _number(value: object) -> str:
    if value is None:
        return "not finite"
    return f"{value:.5g}" if isinstance(value, float) else str(value)
