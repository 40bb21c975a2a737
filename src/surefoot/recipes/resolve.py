"""Layers of settings become one checked value, or an error that names the nearest right one."""

from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from surefoot.errors import SurefootError, nearest
from surefoot.recipes.kinds import Kind
from surefoot.recipes.listing import shown
from surefoot.recipes.sources import Bare, Layer
from surefoot.toolkit import redacted

M = TypeVar("M", bound=BaseModel)

_RIVALS = {"steps": "epochs", "epochs": "steps"}
_FLAGS = ("out", "data", "config", "nproc", "fresh")
# Names from other trainers, which no measure of spelling would match.
_ALIASES = {
    "learning_rate": "lr",
    "max_steps": "steps",
    "max_iters": "steps",
    "num_train_epochs": "epochs",
    "num_workers": "workers",
    "max_grad_norm": "clip_norm",
    "gradient_clip_val": "clip_norm",
    "gradient_accumulation_steps": "micro_batch_size",
    "gradient_checkpointing": "activation_checkpointing",
    "weight_decay": "optimizer.weight_decay",
    "momentum": "optimizer.momentum",
    "warmup": "scheduler.warmup",
    "warmup_steps": "scheduler.warmup",
}


def resolve(model: type[M], layers: Sequence[Layer]) -> M:
    """The defaults of `model` under each layer in turn."""
    values: dict[str, Any] = {}
    for layer in layers:
        try:
            given = _typed(layer.values, model, "", layer.origin)
        except RecursionError:
            raise SurefootError(f"A setting{layer.origin} contains itself.") from None
        for key, rival in _RIVALS.items():
            if given.get(key) is not None and rival not in given:
                values.pop(rival, None)
        values = values | given if layer.whole else _merged(model, values, given)
    try:
        return model.model_validate(values)
    except ValidationError as error:
        raise SurefootError(_explained(error, model, layers)) from None


def _typed(value: Any, annotation: Any, key: str, origin: str) -> Any:
    """`value` with its bare words read and its keys checked."""
    kind = Kind.of(annotation)
    if isinstance(value, Bare) or (isinstance(value, str) and kind.choices):
        try:
            value = kind.read(Bare(value))
        except ValueError as error:
            raise SurefootError(f"Cannot read {_typed_as(key, value)}{origin}: {error}") from None
    if isinstance(value, bool) and not kind.plain & {bool, Any} and value not in kind.choices:
        # pydantic would take it for 1 or 0.
        raise SurefootError(f"{key}={shown(value)}{origin} is not valid: it is not a switch.")
    if isinstance(value, str) and kind.named:
        return {"name": value}
    if isinstance(value, dict) and kind.item and not kind.entry:
        value = [value]
    if isinstance(value, list):
        return [_typed(item, kind.item or Any, key, origin) for item in value]
    if not isinstance(value, dict):
        return value
    prefix = f"{key}." if key else ""
    return {
        str(name): _typed(item, _annotation(kind, name, prefix, origin), f"{prefix}{name}", origin)
        for name, item in value.items()
    }


def _annotation(kind: Kind, name: str, prefix: str, origin: str) -> Any:
    if kind.section is None:
        return str if kind.named and name == "name" else kind.entry or Any
    fields = kind.section.model_fields
    if name in fields:
        return fields[name].rebuild_annotation()
    if not prefix and name in _FLAGS:
        advice = f"Give it on the command line as --{name}."
    elif _ALIASES.get(name, "").partition(".")[0] in fields:
        advice = f"Did you mean {_ALIASES[name]!r}?"
    else:
        advice = nearest(f"{prefix}{name}", [prefix + field for field in fields])
    raise SurefootError(f"There is no setting {prefix + name!r}{origin}. {advice}")


def _merged(model: type[BaseModel], old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    merged = {**old, **new}
    for key, value in new.items():
        if not isinstance(value, dict):
            continue
        field = model.model_fields[key]
        kind = Kind.of(field.rebuild_annotation())
        base = old.get(key, field.get_default(call_default_factory=True))
        if isinstance(base, BaseModel):
            base = base.model_dump(exclude_unset=True)
        if not isinstance(base, dict):
            base = {}
        if kind.section:
            merged[key] = _merged(kind.section, base, value)
        elif kind.named:
            merged[key] = _merged_choice(key, base, value)
        else:
            merged[key] = {**base, **value}
    return merged


def _merged_choice(key: str, old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    if "name" not in old and "name" not in new:
        raise SurefootError(f"{key} has arguments and no name. Add {key}=NAME.")
    if "name" in new and str(new["name"]).lower() != str(old.get("name")).lower():
        return new  # One choice's arguments mean nothing to another.
    return {**old, **new, "name": old["name"]}


def _explained(error: ValidationError, model: type[BaseModel], layers: Sequence[Layer]) -> str:
    """One line for each wrong setting. pydantic has one for each member of a union."""
    reasons: dict[tuple[str, ...], list[str]] = {}
    advice: dict[tuple[str, ...], str] = {}
    inputs: dict[tuple[str, ...], Any] = {}
    for problem in error.errors():
        path, kind = _setting_at(model, problem["loc"])
        inputs.setdefault(path, problem["input"])
        reason = problem["msg"].removeprefix("Value error, ").removeprefix("Input should be ")
        reason = reason.partition(", unable to parse")[0].partition(", unable to interpret")[0]
        if problem["type"] == "literal_error":
            choices = kind.choices or Kind.of(kind.item).choices
            hint = nearest(problem["input"], map(str, choices))
            advice[path] = f" {hint}" if hint.startswith("Did") else ""
        if problem["msg"].startswith("Input should be "):
            reason = f"or {reason}" if path in reasons else f"it should be {reason}"
        reasons.setdefault(path, []).append(reason)
    lines = []
    for path, found in reasons.items():
        text = ", ".join(found).rstrip(".") + "." + advice.get(path, "")
        if path:
            origin = next((each.origin for each in layers[::-1] if path[0] in each.values), "")
            text = f"{_typed_as('.'.join(path), inputs[path])}{origin} is not valid: {text}"
        lines.append(text)
    return "\n".join(lines)


def _typed_as(key: str, value: Any) -> str:
    return f"{key}={shown(redacted({key: value})[key])}"


def _setting_at(model: type[BaseModel], location: Sequence[Any]) -> tuple[tuple[str, ...], Kind]:
    """The part of pydantic's location that names a setting, and that setting's kind."""
    path, kind = [], Kind.of(model)
    for part in location:
        if kind.section and part in kind.section.model_fields:
            path.append(part)
            kind = Kind.of(kind.section.model_fields[part].rebuild_annotation())
    return tuple(path), kind
