"""What a `transformers.Trainer` keeps beside its model, optimizer and scheduler."""

import json
from collections.abc import Callable
from typing import Any

from surefoot.integrations.entries import FrameworkState

_PROGRESS = (
    *("global_step", "epoch", "num_input_tokens_seen"),
    *("total_flos", "best_metric", "best_global_step"),
)
# What the next logged values are made from.
_TOTALS = (
    *("_tr_loss", "_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step"),
    "current_flos",
)


class TrainerState:
    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    def entries(self, ready: Callable[[], bool]) -> dict[str, Any]:
        return {
            "scaler": self._trainer.accelerator.scaler,
            "_progress": FrameworkState(self._progress, self._set_progress, ready),
            "_callbacks": FrameworkState(self._callbacks, self._set_callbacks, ready),
            "_notes": FrameworkState(self._notes, self._set_notes, ready),
        }

    def _progress(self) -> dict[str, Any]:
        return {name: getattr(self._trainer.state, name) for name in _PROGRESS}

    def _set_progress(self, saved: dict[str, Any]) -> None:
        vars(self._trainer.state).update(saved)

    def _stateful_callbacks(self) -> dict[str, Any]:
        """By class, and by place among those of that class."""
        from transformers.trainer_callback import ExportableState

        found: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                found[f"{name}.{sum(key.startswith(f'{name}.') for key in found)}"] = callback
        return found

    def _callbacks(self) -> dict[str, Any]:
        callbacks = self._stateful_callbacks().items()
        return {name: callback.state().get("attributes", {}) for name, callback in callbacks}

    def _set_callbacks(self, saved: dict[str, Any]) -> None:
        # In place: the script holds these objects, and its arguments to them win.
        for name, callback in self._stateful_callbacks().items():
            for attribute, value in saved.get(name, {}).items():
                setattr(callback, attribute, value)

    def _notes(self) -> dict[str, Any]:
        trainer = self._trainer
        return {
            "totals": {name: getattr(trainer, name) for name in _TOTALS if hasattr(trainer, name)},
            "best_model_checkpoint": trainer.state.best_model_checkpoint,
            "log_history": json.dumps(trainer.state.log_history, default=_plain),
        }

    def _set_notes(self, saved: dict[str, Any]) -> None:
        vars(self._trainer).update(saved["totals"])
        self._trainer.state.best_model_checkpoint = saved["best_model_checkpoint"]
        self._trainer.state.log_history = json.loads(saved["log_history"])


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
