"""One call of `train()`: where the bridge comes into the loop of transformers."""

import json
import logging
import math
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from surefoot.arguments import as_json
from surefoot.checkpoint.disk import open_entries
from surefoot.data import Cursor, Target, to_device
from surefoot.data.seeds import undisturbed
from surefoot.debug.questions import Question
from surefoot.errors import SurefootError
from surefoot.integrations.bridge import Bridge
from surefoot.integrations.experiments.origins import Named
from surefoot.integrations.hooks import Hooks, replaced
from surefoot.integrations.keywords import Keywords
from surefoot.integrations.setup import Setup, by_class
from surefoot.integrations.transformers.describe import describe
from surefoot.integrations.transformers.state import TrainerState
from surefoot.state import modules

log = logging.getLogger("surefoot")

SUPPORTED = "transformers 5.27"
# Beside the optimizer's settings and the data's, which the session reads from the objects.
_SETTINGS = (
    *("data_seed", "per_device_train_batch_size", "gradient_accumulation_steps", "max_grad_norm"),
    *("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "label_smoothing_factor"),
)
_NAMES = (
    *("is_distributed_loading_by_transformers", "get_tp_size", "get_cp_size", "get_sp_size"),
    *("args.enable_jit_checkpoint", "_load_from_checkpoint", "_load_optimizer_and_scheduler"),
    *("_load_scaler", "_push_from_checkpoint"),
)
_GIVEN = ("compute_loss_func", "compute_metrics", "data_collator")
_CLOCK_KEYS = ("_runtime", "_per_second", "_time")


class Training(Hooks):
    def __init__(self, trainer: Any, keywords: Keywords, *, seeded: bool) -> None:
        super().__init__(f"transformers {sys.modules['transformers'].__version__}", SUPPORTED)
        self._trainer, self._seeded = trainer, seeded or trainer.model_init is not None
        self._bridge = Bridge(keywords, trainer.args.output_dir, lambda: trainer.state.global_step)
        self._place = Cursor()
        self._best: float | None = None
        self._has_restored_best = False

    def run(self, train: Callable[[], Any], resume_from_checkpoint: Any) -> Any:
        trainer, bridge, handler = self._trainer, self._bridge, self._trainer.callback_handler
        with self, bridge:
            self.around(trainer, "get_train_dataloader", self._make_loader)
            self.around(trainer, "_init_training_state", self._init_state)
            self.after(trainer, "_prepare_for_training", self._open)
            self.around(trainer, "_evaluate", self._evaluate)
            self.around(handler, "on_epoch_begin", self._begin_epoch)
            self.around(trainer, "_run_epoch", self._run_epoch)
            self.around(trainer, "get_resumed_dataloader", lambda _, batches, skipped: batches)
            self.disable(trainer, "_load_rng_state")
            self.after(trainer, "training_step", self._note_loss)
            self.around(handler, "on_log", self._log)
            self.around(trainer, "_save_checkpoint", self._save_checkpoint)
            self.around(trainer, "_load_best_model", self._load_best)
            self.require(trainer, *_NAMES)
            _refuse_what_is_not_exact(trainer)
            self._name_checkpoint(resume_from_checkpoint)
            _redirect(trainer, bridge.question)
            result = train()
            self._name_own_best()
            return result

    def _name_checkpoint(self, asked: Any) -> None:
        """It is loaded only once this has turned out to be a new run."""
        self._checkpoint = _newest_whole(self._trainer.args.output_dir) if asked is True else asked
        self._named = Named("", None, newest=True) if asked is True else None
        if self._checkpoint:
            self._named = Named.at(self._checkpoint, newest=asked is True)

    # Starting

    def _make_loader(self, make: Callable[[], Any]) -> Any:
        trainer = self._trainer
        # Each process must read its own part of a stream, and not be sent it by the first.
        with (
            replaced(trainer.accelerator.dataloader_config, "dispatch_batches", False),
            undisturbed(),
        ):
            torch.manual_seed(trainer.args.seed)  # Accelerate's sampler takes its seed from here
            return make()

    def _init_state(self, init: Callable[..., tuple[int, int]], *args: Any) -> tuple[int, int]:
        self._state_from = lambda checkpoint: init(*args[:-2], checkpoint, args[-1])
        return init(*args)

    def _load_checkpoint(self, path: str) -> None:
        """What `train()` does with `resume_from_checkpoint`."""
        trainer = self._trainer
        trainer._load_from_checkpoint(path)
        epoch, batch = self._state_from(path)
        self._place = Cursor(epoch, batch, sample=None if batch else 0)
        trainer._load_optimizer_and_scheduler(path)
        trainer._load_scaler(path)

    def _open(self, prepared: tuple[Any, Any]) -> None:
        from transformers.trainer_utils import has_length

        trainer, bridge, loader = self._trainer, self._bridge, prepared[1]
        args, tokenizer = trainer.args, trainer.processing_class
        named = args.to_dict()
        decays = not named["lr_scheduler_type"].startswith(("constant", "reduce", "inverse"))
        description, batches = describe(trainer), getattr(loader, "base_dataloader", loader)
        if decays and not bridge.runs.named:  # whoever names a folder may make its run longer
            description.add_options({"steps": trainer.state.max_steps}, "schedule")
        setup = Setup(
            trainer.model,
            lambda: [_unwrapped(trainer.optimizer)],
            [trainer.lr_scheduler],
            TrainerState(trainer).entries(lambda: bridge.started),
            batches,
            self._target(),
            seed=args.seed,
            description=description,
            seeded=self._seeded,
            named=self._named,
            wrapped=prepared[0],
            owners={
                "model": trainer.model,
                "trainer": trainer,
                **{name: each for name, each in vars(trainer).items() if name in _GIVEN},
                **by_class(trainer.callback_handler.callbacks),
            },
            also=("optimizer", "lr_scheduler"),
            best=_goal(args),
            score=self._new_best_score,
            tokenizer=tokenizer if hasattr(tokenizer, "save_pretrained") else None,
            settings={
                "framework": "transformers",
                **{name: as_json(named.get(name), name) for name in _SETTINGS},
            },
            conditions={
                "transformers": sys.modules["transformers"].__version__,
                "precision": trainer.accelerator.mixed_precision,
                "hparams": _hparams(trainer),
                "schedule's length": trainer.state.max_steps if decays else None,
            },
        )
        bridge.open(setup)
        trainer.run_folder = bridge.session.folder.location
        if self._checkpoint and not bridge.resumed:
            self._load_checkpoint(self._checkpoint)
        bridge.use(
            batches,
            most_batches=len(loader) if has_length(loader) else math.inf,
            batches_per_step=args.gradient_accumulation_steps,
        )

    def _new_best_score(self) -> float | None:
        state = self._trainer.state
        is_new, self._best = state.best_metric != self._best, state.best_metric
        if self._trainer.args.load_best_model_at_end:  # only a step that transformers saved counts
            is_new = is_new and _step_of(state.best_model_checkpoint) == state.global_step
        return float(state.best_metric) if is_new else None

    def _load_best(self, load: Callable[[], None]) -> None:
        """Since the first start, another run in `output_dir` may have replaced that checkpoint."""
        trainer, folder = self._trainer, self._bridge.session.folder
        step = _step_of(trainer.state.best_model_checkpoint)
        if not (self._bridge.resumed and step is not None and step in folder.steps()):
            load()
            return
        folder.verify(manifest := folder.manifest(step))
        with open_entries(folder, manifest) as saved:
            modules.restore(trainer.model, saved["model"])
        self._has_restored_best = True
        if not os.path.isdir(trainer.state.best_model_checkpoint):
            trainer.state.best_model_checkpoint = None

    def _name_own_best(self) -> None:
        """A script may go on to load `best_model_checkpoint`, which must not be another run's."""
        trainer = self._trainer
        state = trainer.state
        if not self._bridge.resumed or _has_history(state.best_model_checkpoint, state.log_history):
            return
        state.best_model_checkpoint = None
        if self._has_restored_best:
            name = f"_best-{self._bridge.session.info.id}"  # the Hub leaves such names out
            state.best_model_checkpoint = os.path.join(trainer.args.output_dir, name)
            trainer.save_model(state.best_model_checkpoint, _internal_call=True)

    def _target(self) -> Target:
        epochs = self._trainer.state.num_train_epochs
        return Target(self._trainer.state.max_steps, None if epochs == sys.maxsize else epochs)

    def _evaluate(self, evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A resume skips `eval_on_start`: early stopping would count it, and might end the run."""
        repeats = self._bridge.resumed and not self._bridge.started
        return {} if repeats else evaluate(*args, **kwargs)

    # The loop

    def _begin_epoch(self, call_hooks: Callable[..., Any], *args: Any) -> Any:
        trainer, bridge = self._trainer, self._bridge
        if not bridge.started:
            bridge.begin(self._target(), self._place)
            self._best = trainer.state.best_metric
        if bridge.session.finished:
            return trainer.control
        with bridge.opening_epoch():
            return call_hooks(*args)

    def _run_epoch(self, run_epoch: Callable[..., None], **arguments: Any) -> None:
        """The loop counts epochs from 0 on each start. The cursor says which one this is."""
        trainer, bridge = self._trainer, self._bridge
        session = bridge.session
        if not session.finished:
            place = {
                "train_dataloader": self._batches(),
                "epoch": session.cursor.epoch,
                "epochs_trained": session.cursor.epoch,
                "steps_trained_in_current_epoch": session.cursor.batch,
                "resume_from_checkpoint": session.folder.location,  # else the place is ignored
            }
            with replaced(trainer.args, "ignore_data_skip", False):
                run_epoch(**{**arguments, **place})
            if not trainer.control.should_training_stop:
                bridge.cut_epoch()
            bridge.end_step(stop=trainer.control.should_training_stop)
        trainer.control.should_training_stop = session.finished

    def _batches(self) -> Iterator[Any]:
        bridge, device = self._bridge, self._trainer.args.device
        while bridge.batch is None or not bridge.batch.last:
            batch = bridge.next_batch()
            yield batch if device.type == "cpu" else to_device(batch, device)

    def _note_loss(self, share: torch.Tensor) -> None:
        self._bridge.add_loss(share * self._trainer.current_gradient_accumulation_steps)

    def _save_checkpoint(self, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        path = os.path.join(trainer.args.output_dir, f"checkpoint-{trainer.state.global_step}")
        with self._bridge.framework_saving(path):
            save(*args, **kwargs)

    def _log(self, call_hooks: Callable[..., Any], *args: Any) -> Any:
        logged = args[-1].items()
        self._bridge.log({key: value for key, value in logged if not key.endswith(_CLOCK_KEYS)})
        return call_hooks(*args)


def _unwrapped(optimizer: Any) -> Any:
    while type(optimizer).__module__.startswith("accelerate."):
        optimizer = optimizer.optimizer
    return optimizer


def _goal(args: Any) -> str | None:
    if not (metric := args.metric_for_best_model):
        return None
    return f"{'max' if args.greater_is_better else 'min'}:eval_{metric.removeprefix('eval_')}"


def _step_of(checkpoint: str | None) -> int | None:
    step = (checkpoint or "").rpartition("-")[2]
    return int(step) if step.isdecimal() else None


def _has_history(checkpoint: str | None, history: list[dict[str, Any]]) -> bool:
    """Whether what a checkpoint had logged is how this history begins."""
    try:
        state = json.loads(Path(checkpoint or os.devnull, "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return False
    then, now = (
        [repr(sorted(pair for pair in row.items() if pair[0].endswith("loss"))) for row in rows]
        for rows in (state["log_history"], history)
    )
    return then == now[: len(then)]


def _redirect(trainer: Any, question: Question) -> None:
    """Keep a `replay` or a `drill` from the real run's files, for the rest of the script."""
    if other := question.elsewhere(trainer.args.output_dir):
        os.makedirs(other, exist_ok=True)
        trainer.args.output_dir, trainer.args.push_to_hub = other, False
        for callback in list(trainer.callback_handler.callbacks):
            if type(callback).__module__.startswith("transformers.integrations."):  # report_to
                trainer.remove_callback(callback)


def _hparams(trainer: Any) -> dict[str, Any]:
    """The base model's name, and rates such as dropout or DPO's beta, which no tensor shows."""
    from transformers import TrainingArguments

    config, args = getattr(trainer.model, "config", None), trainer.args
    common = {each.name for each in fields(TrainingArguments)} - {"neftune_noise_alpha"}
    added = {
        each.name: getattr(args, each.name) for each in fields(args) if each.name not in common
    }
    named = {**getattr(config, "__dict__", {}), **added}.items()
    rates = {name: value for name, value in named if type(value) is float and math.isfinite(value)}
    return {"model": Path(getattr(config, "name_or_path", None) or "").name, **rates}


def _newest_whole(output: str) -> str | None:
    """transformers writes straight into checkpoint-N, and writes this file last."""
    states = Path(output).glob("checkpoint-*/trainer_state.json")
    steps = {}
    for state in states:
        try:
            steps[json.loads(state.read_bytes())["global_step"]] = os.fspath(state.parent)
        except ValueError:
            log.warning("Passing over %s, which was not written to its end.", state.parent)
    return steps[max(steps)] if steps else None


def _refuse_what_is_not_exact(trainer: Any) -> None:
    args = trainer.args
    optimizer = getattr(args.optim, "value", args.optim)
    refused = {
        "deepspeed": trainer.is_deepspeed_enabled,
        "fsdp": trainer.is_fsdp_enabled or trainer.is_fsdp_xla_enabled,
        "tensor, context or sequence parallelism": trainer.is_distributed_loading_by_transformers
        or trainer.get_tp_size() * trainer.get_cp_size() * trainer.get_sp_size() > 1,
        "an XLA device": args.device.type == "xla",
        "auto_find_batch_size": args.auto_find_batch_size,
        f"optim={optimizer!r}, which updates during the backward pass": (
            "layerwise" in optimizer or "lomo" in optimizer
        ),
    }
    if args.enable_jit_checkpoint:
        raise SurefootError(
            "enable_jit_checkpoint would end the run for good on SIGTERM. Turn it off: surefoot "
            "saves on that signal itself, and the next start goes on."
        )
    for name in (name for name, used in refused.items() if used):
        raise SurefootError(
            f"surefoot cannot resume transformers' Trainer exactly with {name}. Turn that off, "
            "or import Trainer from transformers. surefoot.Trainer has fsdp and deepspeed."
        )
