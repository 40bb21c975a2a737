"""The user's hooks into training."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from surefoot.trainer.trainer import Trainer


class Callback:
    """Define either hook. With `state_dict` and `load_state_dict`, its state is saved too.

    Hooks run on every process, before the step is logged and saved. What they add to `values` is
    logged, and `trainer.stop()` ends the run.
    """

    def after_step(self, trainer: "Trainer", values: dict[str, Any]) -> None:
        """`values` holds the step's loss and stats, unless its "skipped" is true."""

    def after_evaluation(self, trainer: "Trainer", values: dict[str, Any]) -> None:
        """`values` holds the validation results, under keys such as "valid/loss"."""
