"""The text that tells others how to join."""

import json
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

from surefoot.strategies.swarm.options import SwarmOptions

_SHARED_OPTIONS = ("prefix", "compression", "min_peers", "matchmaking", "timeout", "open")
_OWN_SETTINGS = ("strategy", "device", "workers", "trackers", "max_time", "watchdog")


def invitation(
    addresses: list[str], options: SwarmOptions, location: str, extra: Mapping[str, Any]
) -> str:
    """`extra` is the run's, in which a recipe has recorded its command."""
    defaults = {field.name: field.default for field in fields(SwarmOptions)}
    shared = {name: getattr(options, name) for name in _SHARED_OPTIONS}
    strategy = {"name": "swarm", "peers": addresses[0]}
    strategy |= {name: value for name, value in shared.items() if value != defaults[name]}
    if options.invitation:
        strategy["invitation"] = str(options.invitation)
    how = f"Others join by giving their Trainer:\n\n    strategy={json.dumps(strategy)}"
    if {"recipe", "settings", "given"} <= extra.keys():
        words = ["surefoot", "train", extra["recipe"], "--out", f"{location.rstrip('/')}-peer"]
        if extra.get("data_path"):
            words += ["--data", extra["data_path"]]
        for key in extra["given"]:
            if key not in _OWN_SETTINGS and not _is_other_length(key, extra["settings"]):
                words += _assignments(key, extra["settings"][key])
        words += _assignments("strategy", strategy)
        how = f"Others join with this, each with an --out of its own:\n\n    {shlex.join(words)}"
    if not addresses[0].startswith(("/ip4/127.", "/ip6/::1/")):
        how += "\n\nOn another machine, also set the strategy's host (its address) or client_mode."
    watch = ["surefoot", "monitor", addresses[0]]
    for name in ("prefix", "invitation"):
        watch += [f"--{name}", strategy[name]] if name in strategy else []
    if options.invitation:
        how += (
            f"\n\nAnyone else needs a copy of {options.invitation}, and gives its path as the "
            "invitation. Send it privately."
        )
    return f"{how}\n\nTo watch the swarm:\n\n    {shlex.join(watch)}\n"


def _is_other_length(key: str, settings: Mapping[str, Any]) -> bool:
    return key in ("steps", "epochs") and settings[key] is None


def _assignments(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        for inner, item in value.items():
            yield from _assignments(key if inner == "name" else f"{key}.{inner}", item)
    else:
        yield f"{key}={value if isinstance(value, str) else json.dumps(value)}"
