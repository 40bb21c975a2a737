"""Telling one trainer's torch.save file from another's, and what each of its fields means."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from surefoot.convert.importing import keys
from surefoot.convert.importing.contents import Old, is_optimizer, updates, whole_number
from surefoot.convert.importing.files import read_file
from surefoot.convert.importing.pickles import Foreign
from surefoot.errors import SurefootError

SMI_TED_OPTIMIZERS = "OPTIMIZER_STATES.pt"

_WEIGHTS = ("model", "state_dict", "model_state_dict", "model_state", "module", "net", "weights")
_OPTIMIZER = ("optimizer", "optimizer_state_dict", "optimizer_state", "optim", "opt")
_SCHEDULER = ("scheduler", "lr_scheduler", "scheduler_state_dict", "lr_scheduler_state_dict")
_STEP = ("step", "global_step", "iter_num", "iteration", "steps", "iter")

Fields = dict[Any, Any]


def interpret(content: Any, path: Path) -> Old:
    """Each reader takes the fields that it knows out of the dict. The rest is reported."""
    if (weights := as_weights(content)) is not None:
        return Old("a state dict", _without_language_head(weights))
    fields = dict(content) if isinstance(content, dict) else {}
    old = _reader(fields, path)(fields, path)
    old.left += [_described(key, value) for key, value in fields.items() if value is not None]
    return old


def _reader(fields: Fields, path: Path) -> Callable[[Fields, Path], Old]:
    if "MODEL_STATE" in fields:
        return _smi_ted
    if "model" in fields and (
        fields.keys() & {"local_step", "local_epoch"} or is_optimizer(fields.get("training"))
    ):
        return _hivemind
    if "state_dict" in fields and fields.keys() & {"batch_total", "step_in_epoch", "saved_ckpts"}:
        return _funasr_1
    lightning = {"pytorch-lightning_version", "optimizer_states", "lr_schedulers", "loops"}
    if "state_dict" in fields and fields.keys() & lightning:
        return _lightning
    # Any script may use these two trainers' other names, and count its epochs in another way.
    if {"model", "best_value"} <= fields.keys():
        return _saprot
    if {"state_dict", "epoch"} <= fields.keys() and path.suffix == ".pb":
        return _funasr
    return _other


def _hivemind(fields: Fields, path: Path) -> Old:
    old = Old("a hivemind backup", _weights(fields, path, "model"), groupings=("one", "by name"))
    old.dropped = [key for key in old.weights if keys.is_rotary_cache(key)]
    _training(old, _first(fields, ("training", *_OPTIMIZER)), _first(fields, _SCHEDULER))
    # From hivemind 1.0 on, a step of the collaboration is called an epoch.
    old.step = whole_number(_first(fields, ("local_step", "local_epoch")))
    match old.optimizers.get(""):
        case {"state": {"local_epoch": count} | {"local_step": count}} if old.step is None:
            old.step = whole_number(count)
    return old


def _without_language_head(weights: dict[str, Any]) -> dict[str, Any]:
    """Weak-to-strong's classifier holds its backbone twice, and its head has no bias."""
    score = weights.get("score.weight")
    holders = {key.partition(".")[0] for key in weights}
    if holders != {"lm", "transformer", "score"} or score is None or score.ndim != 2:
        return weights
    kept = {key: value for key, value in weights.items() if not key.startswith("lm.")}
    return {**kept, "score.bias": weights.get("score.bias", score.new_zeros(len(score)))}


def _saprot(fields: Fields, path: Path) -> Old:
    old = Old("a SaProt checkpoint", _weights(fields, path, "model"), groupings=("one", "by name"))
    _training(old, _first(fields, _OPTIMIZER), _first(fields, _SCHEDULER))
    old.step = whole_number(fields.pop("global_step", None))
    old.epoch = whole_number(fields.pop("epoch", None))
    correct_step(old, updates(old.optimizers.get("")))
    return old


def correct_step(old: Old, counted: int | None) -> None:
    """SaProt divides its step by the accumulation count once too often."""
    if counted is not None and counted > (old.step or 0):
        _use_count(old, counted)


def _use_count(old: Old, counted: int) -> None:
    if old.step is not None:
        old.notes.append(
            f"The file says step {old.step}, but its optimizer has taken {counted} steps, "
            "which is the count that is used."
        )
    old.step = counted


def check_step(old: Old) -> None:
    """Say if the file's counter and its only optimizer's disagree."""
    counted = updates(old.optimizers.get("")) if len(old.optimizers) == 1 else None
    if counted is not None and old.step is not None and counted != old.step:
        old.notes.append(
            f"The file says step {old.step}, which is used, but its optimizer has taken {counted} "
            f"steps. If that is the right count, import it again with --step {counted}."
        )


def _funasr_1(fields: Fields, path: Path) -> Old:
    """`epoch` is the one to start. The other counters are of batches, several to an update."""
    old = Old("a FunASR 1.x checkpoint", _weights(fields, path, "state_dict"), groupings=("one",))
    _training(old, fields.pop("optimizer", None), fields.pop("scheduler", None))
    inside, step, total, also_total = (
        whole_number(fields.pop(key, None))
        for key in ("step_in_epoch", "step", "batch_total", "total_step")
    )
    inside, total = step if inside is None else inside, total or also_total
    counted = updates(old.optimizers.get(""))
    old.step = total if counted is None else counted
    per_update = max(1, round(total / counted)) if total and counted else 1
    if total is not None and total != old.step:
        old.notes.append(f"The file counts {total} batches. The step is its {old.step} updates.")
    old.epoch = whole_number(fields.pop("epoch", None))
    # In an epoch that is read in parts, the count starts again with each.
    in_later_part = whole_number(fields.pop("data_split_i", None))
    if old.epoch is not None and not in_later_part:
        old.batch = (inside or 0) // per_update
    return old


def _funasr(fields: Fields, path: Path) -> Old:
    old = Old("a FunASR checkpoint", _weights(fields, path, "state_dict"), groupings=("one",))
    _training(old, fields.pop("optimizer", None), fields.pop("scheduler", None))
    if (finished := whole_number(fields.pop("epoch"))) is not None:
        old.epoch, old.batch = finished + 1, 0
    _count_steps(old)
    return old


def _smi_ted(fields: Fields, path: Path) -> Old:
    old = Old("a SMI-TED checkpoint", _weights(fields, path, "MODEL_STATE"), groupings=("one",))
    beside = path.with_name(SMI_TED_OPTIMIZERS)
    if beside.exists():
        saved = read_file(beside)
        for role in ("", "encoder", "decoder"):
            key = f"OPTIMIZER_STATE_{role.upper()}".rstrip("_")
            if isinstance(saved, dict) and key in saved:
                old.optimizers[role] = saved[key]
        if not old.optimizers:
            raise SurefootError(f"{beside} holds no OPTIMIZER_STATE. Move it away, or replace it.")
        old.notes.append(
            f"{beside.name} does not say which step it is from. It is taken to belong to "
            f"{path.name}, which is so only if that was the last checkpoint written."
        )
    old.epoch = whole_number(fields.pop("EPOCHS_RUN", None))
    last = whole_number(fields.pop("last_batch_idx", None))  # -1 at the end of an epoch
    if old.epoch is not None:
        old.epoch, old.batch = (old.epoch + 1, 0) if last is None else (old.epoch, last + 1)
    if fields.pop("rng", None) is not None:
        old.left.append("random state: every step is seeded from the run's seed and its number")
    _count_steps(old)
    return old


def _lightning(fields: Fields, path: Path) -> Old:
    old = Old("a Lightning checkpoint", _weights(fields, path, "state_dict"))
    fields.pop("pytorch-lightning_version", None)
    optimizers, schedulers = (
        value if isinstance(value := fields.pop(key, None), list) else []
        for key in ("optimizer_states", "lr_schedulers")
    )
    roles = [""] if len(optimizers) == 1 else [str(n) for n in range(len(optimizers))]
    old.optimizers = dict(zip(roles, optimizers, strict=True))
    if len(schedulers) == len(optimizers):
        old.schedulers = dict(zip(roles, schedulers, strict=True))
    elif schedulers:
        old.left.append("schedulers: the file does not say which optimizer each belongs to")
    old.step = whole_number(fields.pop("global_step", None))
    old.epoch = whole_number(fields.pop("epoch", None))
    loops = fields.pop("loops", None)
    match loops:
        case {"fit_loop": {"epoch_loop.state_dict": {"_batches_that_stepped": int(steps)}}}:
            if len(optimizers) > 1:  # global_step adds up the steps of all optimizers
                old.step = whole_number(steps)
    match loops:
        case {"fit_loop": {"epoch_loop.batch_progress": {"is_last_batch": True}, **fit}}:
            # "epoch" is the one just finished, unless the file was saved after fit() returned.
            match fit.get("epoch_progress"):
                case {"current": {"started": int(started)}}:
                    old.epoch, old.batch = whole_number(started), 0
    return old


def _other(fields: Fields, path: Path) -> Old:
    key = next((key for key in _WEIGHTS if as_weights(fields.get(key)) is not None), None)
    if key is None:
        holders = [key for key, value in fields.items() if as_weights(value) is not None]
        if len(holders) != 1:
            found = f" Its fields are: {', '.join(map(str, list(fields)[:10]))}." if fields else ""
            raise SurefootError(
                f"{path} holds {'several state dicts' if holders else 'no weights'}.{found} "
                'Give a file that is a state dict, or that has one under "model" or "state_dict".'
            )
        key = holders[0]
    old = Old("a torch.save file", _weights(fields, path, key))
    _training(old, _first(fields, _OPTIMIZER), _first(fields, _SCHEDULER))
    old.step = whole_number(_first(fields, _STEP))
    counted = updates(old.optimizers.get(""))
    if old.step is None:
        _count_steps(old)
        if counted is None and old.step and _counts_epochs(old.step, fields.get("epoch")):
            del fields["epoch"]
            old.epoch, old.batch = old.step, 0
            old.notes.append("The scheduler counts epochs, so that many are taken to be finished.")
    elif counted is not None and counted != old.step:
        # The field may count batches, or start again each epoch. A scheduler breaks the tie.
        match old.schedulers.get(""):
            case {"last_epoch": int(stepped)} if stepped in (counted, old.step):
                wrong = stepped == counted
            case _:
                wrong = counted > old.step
        if wrong:
            _use_count(old, counted)
    return old


def _counts_epochs(count: int, epoch: Any) -> bool:
    """A file's epoch is either the number that are finished, or the last of them from 0."""
    return whole_number(epoch) in (count, count - 1)


def _training(old: Old, optimizer: Any, scheduler: Any) -> None:
    old.optimizers = {} if optimizer is None else {"": optimizer}
    old.schedulers = {} if scheduler is None else {"": scheduler}


def _count_steps(old: Old) -> None:
    """For layouts with no step. Two optimizers take turns, so their steps add up."""
    counts = [count for each in old.optimizers.values() if (count := updates(each)) is not None]
    if counts:
        old.step = sum(counts)
        old.notes.append("The file has no step, so it is the optimizer's count of updates.")
    elif isinstance(scheduler := old.schedulers.get(""), dict):
        old.step = whole_number(scheduler.get("last_epoch"))
        if old.step is not None:
            old.notes.append("The file has no step, so it is the scheduler's count.")


def _first(fields: Fields, names: tuple[str, ...]) -> Any:
    """Beside "optimizer_state", an "optimizer" may be a mere name. So states come first."""
    present = [name for name in names if name in fields]
    states = [name for name in present if is_optimizer(fields[name]) or _is_scheduler(fields[name])]
    return next((fields.pop(name) for name in states or present), None)


def _is_scheduler(value: Any) -> bool:
    return isinstance(value, dict) and "last_epoch" in value


def _weights(fields: Fields, path: Path, key: Any) -> dict[str, Any]:
    weights = as_weights(fields.pop(key))
    if weights is None:
        raise SurefootError(f"The field {key!r} of {path} is not a state dict of dense tensors.")
    return weights


def as_weights(value: Any) -> dict[str, Any] | None:
    """A state dict, or that of a whole module that was pickled. Else None."""
    if isinstance(value, Foreign):
        value = _module_state(value)
    if not isinstance(value, dict) or is_optimizer(value) or not all(type(k) is str for k in value):
        return None
    plain = [item for key, item in value.items() if not key.endswith("_extra_state")]
    return dict(value) if plain and all(isinstance(item, Tensor) for item in plain) else None


def _module_state(module: Any, prefix: str = "") -> dict[str, Any]:
    match module:
        case Foreign(state={"_parameters": dict(own), "_buffers": dict(), "_modules": dict(inner)}):
            passing = module.state.get("_non_persistent_buffers_set") or ()
            tensors = {**own, **module.state["_buffers"]}.items()
            state = {f"{prefix}{k}": v for k, v in tensors if v is not None and k not in passing}
            for name, child in inner.items():
                state |= _module_state(child, f"{prefix}{name}.")
            return state
    return {}


def _described(key: Any, value: Any) -> str:
    if isinstance(value, Foreign):
        return f"{key} ({value.name}, a class that is never loaded)"
    return f"{key} ({value!r})" if type(value) in (int, float) else str(key)
