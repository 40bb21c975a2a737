"""What the module, its callbacks and its data module would add to a Lightning checkpoint."""

import logging
from typing import Any

from surefoot.errors import SurefootError
from surefoot.integrations.hooks import replaced
from surefoot.integrations.lightning.files import has_notes
from surefoot.state.tree import encode

log = logging.getLogger("surefoot")

# Lightning's own keys. The hooks may read them, and other entries hold what matters of them.
_HELD_ELSEWHERE = (
    *("epoch", "global_step", "pytorch-lightning_version", "loops", "state_dict"),
    *("optimizer_states", "lr_schedulers", "hparams_name", "hparams_type", "hyper_parameters"),
    *("datamodule_hparams_name", "datamodule_hparams_type", "datamodule_hyper_parameters"),
)


class CheckpointHooks:
    """Calls `state_dict` and `on_save_checkpoint`, and their inverses, as Lightning does."""

    def __init__(self, trainer: Any, package: Any) -> None:
        self._trainer, self._package = trainer, package
        self._storable = Storable(warns=trainer.is_global_zero)

    def read(self) -> dict[str, Any] | None:
        trainer = self._trainer
        try:
            checkpoint = self._dump()
        except (AttributeError, LookupError) as error:
            if trainer.current_epoch:
                raise
            # Lightning would first call these hooks after an epoch, and they may count on that.
            if trainer.global_step:
                self._storable.warn_once(
                    f"A hook that saves state failed in the first epoch, with {error!r}. Until it "
                    "works, checkpoints lack the state of callbacks and of on_save_checkpoint."
                )
            return None
        added = {key: value for key, value in checkpoint.items() if key not in _HELD_ELSEWHERE}
        noted = {each.state_key for each in trainer.callbacks if has_notes(each, self._package)}
        callbacks = added.pop("callbacks", {}).items()
        added = self._storable.of(added)
        added["callbacks"] = self._storable.of(
            {k: v for k, v in callbacks if k not in noted}, "callbacks/"
        )
        weights = checkpoint.get("state_dict", {})
        if _addresses(weights) != _addresses(trainer.lightning_module.state_dict()):
            added["state_dict"] = dict(weights)  # a hook has put others there, such as an average
        return {
            "added": {"epoch": trainer.current_epoch, "global_step": trainer.global_step, **added},
            "whole": not self._storable.left_out,
        }

    def write(self, saved: dict[str, Any] | None) -> None:
        if saved is None:
            return
        trainer, call = self._trainer, self._package.trainer.call
        module, connector = trainer.lightning_module, trainer._checkpoint_connector
        checkpoint = {
            "pytorch-lightning_version": self._package.__version__,
            "state_dict": module.state_dict(),
            "loops": connector._get_loops_state_dict(),
            "optimizer_states": [each.state_dict() for each in trainer.optimizers],
            "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
            "hyper_parameters": dict(module.hparams),
            **({} if saved["whole"] else self._dump()),
            **saved["added"],
        }
        call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        with replaced(connector, "_loaded_checkpoint", checkpoint):
            connector.restore_datamodule()
            connector.restore_callbacks()

    def _dump(self) -> dict[str, Any]:
        # With no loader in sight it asks none for its state, which would start that one reading.
        with replaced(self._trainer.fit_loop, "_combined_loader", None):
            return self._trainer._checkpoint_connector.dump_checkpoint(weights_only=False)


def _addresses(weights: dict[str, Any]) -> dict[str, int]:
    return {key: value.data_ptr() for key, value in weights.items() if hasattr(value, "data_ptr")}


class Storable:
    """Lightning pickles. What needs that is most often a config, which each start rebuilds."""

    def __init__(self, *, warns: bool) -> None:
        self.left_out = False
        self._warns = warns
        self._warned: set[str] = set()

    def of(self, values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        kept = {}
        for key, value in values.items():
            try:
                encode(value, f"{prefix}{key}", {})
            except SurefootError as error:
                self.warn_once(f"{error} It is not saved, so a resume does not bring it back.")
                self.left_out = True
            else:
                kept[key] = value
        return kept

    def warn_once(self, message: str) -> None:
        if self._warns and message not in self._warned:
            self._warned.add(message)
            log.warning("%s", message)
