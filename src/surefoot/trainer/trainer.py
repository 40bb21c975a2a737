"""`Trainer`: hand over the loop."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from surefoot.checkpoint.state import State
from surefoot.checkpoint.weights import borrowed
from surefoot.data import Loading, Purpose, in_order, reseed
from surefoot.errors import SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.run.options import Target, parse_options
from surefoot.run.record import resolve_seed
from surefoot.run.run import user_state
from surefoot.strategies import make_strategy
from surefoot.trainer import inference
from surefoot.trainer.engine import Engine, Settings
from surefoot.trainer.fitting import Fitting, Hooks
from surefoot.trainer.loss import BatchLoss, Info, with_info
from surefoot.trainer.phases import Objective, Phase, make_stages

# Used for evaluation when training has no batch size to borrow, as with a token budget.
_EVAL_BATCH_SIZE = 16


@dataclass(frozen=True)
class Result:
    """The step that the run ended on, and the newest value of everything that it logged."""

    step: int
    metrics: dict[str, Any]


class Trainer:
    """Trains a plain `nn.Module` with `loss_fn(model, batch)`, in a folder that it resumes from."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        model: nn.Module | Callable[[], nn.Module],
        loss_fn: Callable[..., Any] | BatchLoss | None = None,
        *,
        optimizer: Any = "AdamW",
        scheduler: Any = None,
        phases: Sequence[Phase] = (),
        batch_size: int | None = None,
        micro_batch_size: int | None = None,
        eval_batch_size: int | None = None,
        eval_every: int | str = "epoch",
        metrics: Mapping[str, Any] | None = None,
        patience: int | None = None,
        callbacks: Sequence[Any] = (),
        state: Mapping[str, Any] | None = None,
        clip_norm: float | None = None,
        clip_norm_type: float = 2.0,
        precision: str = "fp32",
        activation_checkpointing: bool = False,
        compile: bool | Mapping[str, Any] = False,
        dropout: bool = True,
        spike: bool | float | Mapping[str, Any] | None = None,
        strategy: str | Mapping[str, Any] = "auto",
        elastic_bits: bool = False,
        device: Any = "auto",
        seed: int | None = None,
        save_every: int | str = "10min",
        keep: int = 3,
        keep_best: int = 1,
        keep_every: int | None = None,
        best: str | None = None,
        config: Mapping[str, Any] | None = None,
        extra: Mapping[str, Any] | None = None,
        fresh: bool = False,
        frozen: str = "share",
        background_save: bool = True,
        max_time: float | str | None = None,
        watchdog: float | str | None = None,
        trackers: Sequence[str | Mapping[str, Any]] = (),
        progress: bool = True,
        deterministic: bool = False,
    ) -> None:
        self._folder = RunFolder(folder)
        self._options = parse_options(
            seed=seed,
            save_every=save_every,
            keep=keep,
            keep_best=keep_best,
            keep_every=keep_every,
            best=best,
            config=config,
            extra=extra,
            fresh=fresh,
            frozen=frozen,
            background_save=background_save,
            max_time=max_time,
            watchdog=watchdog,
            trackers=trackers,
            progress=progress,
            deterministic=deterministic,
        )
        self._settings = Settings.of(
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            eval_batch_size=eval_batch_size,
            eval_every=eval_every,
            metrics=metrics,
            patience=patience,
            clip_norm=clip_norm,
            clip_norm_type=clip_norm_type,
            precision=precision,
            activation_checkpointing=activation_checkpointing,
            compile=compile,
            dropout=dropout,
            spike=spike,
            elastic_bits=elastic_bits,
            deterministic=deterministic,
            device=device,
        )
        maximise = self._options.goal is not None and self._options.goal.mode == "max"
        self._objective = None if loss_fn is None else Objective.of(loss_fn)
        self._stages = []
        if loss_fn is not None or phases:
            self._stages = make_stages(phases, loss_fn, optimizer, scheduler, maximise=maximise)
        self._callbacks = _checked_callbacks(callbacks)
        self._entries = user_state(state or {}).entries
        self._strategy = make_strategy(strategy, elastic_bits=elastic_bits)
        self._seed = resolve_seed(self._folder, self._options, self._strategy.join())
        self._model = _built(model, self._seed)
        self._collate_fn: Callable[[Any], Any] | None = None
        self._fitting: Fitting | None = None

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def step(self) -> int:
        """How many steps are finished. In a callback, that includes the one just taken."""
        return self._fitting.session.step if self._fitting else 0

    def stop(self) -> None:
        """From a callback or the loss function: end the run after this step, saved and finished."""
        if self._fitting is None:
            raise SurefootError("stop() ends a fit that is under way. Call it from a callback.")
        self._fitting.session.stop_asked = True

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        epochs: int | None = None,
        steps: int | None = None,
        shuffle: bool = True,
        collate_fn: Callable[[Any], Any] | None = None,
        workers: int = 0,
        drop_last: bool = False,
        lengths: Any = None,
        max_tokens: int | None = None,
    ) -> Result:
        """Train, or go on training, up to a total. The model then holds the last weights."""
        if not self._stages:
            raise SurefootError("There is no loss_fn. Give the Trainer one, or phases with theirs.")
        target = Target.of(steps, epochs)
        engine, settings = self._engine, self._settings
        self._collate_fn = collate_fn
        loading = Loading(
            batch_size=settings.batch_size,
            micro_batch_size=settings.micro_batch_size,
            shuffle=shuffle,
            collate_fn=collate_fn,
            workers=workers,
            drop_last=drop_last,
            lengths=lengths,
            max_tokens=max_tokens,
            pin_memory=engine.device.type == "cuda",
            persistent=not self._callbacks,
        )
        if valid is not None:  # opening it checks it, now and not after the first epoch
            in_order(valid, self._loading(None, workers), 0, engine.group).close()
        hooks = Hooks(
            None if valid is None else partial(self.evaluate, valid, workers=workers),
            self._hooks("after_step"),
            self._hooks("after_evaluation"),
        )
        stateful = {
            f"callback.{index}": callback
            for index, callback in enumerate(c for c in self._callbacks if hasattr(c, "state_dict"))
        }
        engine.build_optimizers()
        fitting = self._fitting = Fitting(
            engine, self._folder, self._options, self._entries | stateful, hooks, self._seed, target
        )
        self._options = replace(self._options, fresh=False)
        fitting.run(train, loading)
        return Result(fitting.session.step, dict(fitting.session.journal.newest))

    def evaluate(
        self,
        data: Any,
        *,
        which: str | int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        workers: int = 0,
    ) -> dict[str, float]:
        """The loss, stats and metrics over `data`, each sample counted once.

        `which` is "best", "last" or a kept step, whose weights are used and then put away again.
        `collate_fn` defaults to that of the last `fit`.
        """
        if not self._stages:
            raise SurefootError("There is no loss_fn to evaluate. Give the Trainer one.")
        info = self._info()
        stage = next((each for each in self._stages if each.name == info.phase), self._stages[0])
        alive = self._fitting.session.keep_alive if self._fitting else bool
        with self._weights(which):
            objective, loading = (
                self._objective or stage.objective,
                self._loading(collate_fn, workers),
            )
            return inference.evaluate(self._engine, objective, data, loading, info, alive)

    def predict(
        self,
        data: Any,
        predict_fn: Callable[..., Any] | None = None,
        *,
        which: str | int | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        workers: int = 0,
    ) -> list[Any]:
        """One result for each sample, in the data's order, on the CPU and on every process.

        `predict_fn(model, batch)` returns a row for each sample; by default the model is called.
        """
        function = with_info(predict_fn or inference.call_model, "predict_fn")
        with self._weights(which):
            loading = self._loading(collate_fn, workers)
            return inference.predict(self._engine, function, data, loading, self._info())

    @cached_property
    def _engine(self) -> Engine:
        return Engine(self._model, self._strategy, self._stages, self._settings)

    def _info(self) -> Info:
        if self._fitting is not None:
            return self._fitting.info
        return Info(0, 0, 0.0, 0.0, self._stages[0].name if self._stages else "train", False)

    def _loading(self, collate_fn: Callable[[Any], Any] | None, workers: int) -> Loading:
        settings = self._settings
        # Split by process, a batch would give scores whose bits depend on how many there are.
        by_process = settings.eval_batch_size and not settings.elastic_bits
        return Loading(
            batch_size=settings.eval_batch_size or settings.batch_size or _EVAL_BATCH_SIZE,
            micro_batch_size=None if by_process else settings.micro_batch_size,
            collate_fn=collate_fn or self._collate_fn,
            workers=workers,
            pin_memory=self._engine.device.type == "cuda",
        )

    def _hooks(self, name: str) -> list[Callable[[dict[str, Any]], None]]:
        return [partial(getattr(c, name), self) for c in self._callbacks if hasattr(c, name)]

    @contextmanager
    def _weights(self, which: str | int | None) -> Iterator[None]:
        engine = self._engine
        if which is None:
            yield
            return
        state = State(engine.strategy.entries({"model": self._model}))
        with borrowed(state, self._folder, which, engine.group):
            yield


def _built(model: Any, seed: int) -> nn.Module:
    if callable(model) and not isinstance(model, nn.Module):
        reseed(seed, 0, 0, Purpose.BUILD)
        model = model()
    if not isinstance(model, nn.Module):
        raise SurefootError(
            f"model must be an nn.Module or a function that builds one, not {type(model).__name__}."
        )
    if isinstance(model, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise SurefootError(
            'Pass the bare model, with strategy="ddp": the Trainer wraps it itself.'
        )
    return model


def _checked_callbacks(callbacks: Any) -> list[Any]:
    listed = list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks]
    for callback in listed:
        if not (hasattr(callback, "after_step") or hasattr(callback, "after_evaluation")):
            raise SurefootError(
                f"The callback {callback!r} has neither after_step(trainer, values) nor "
                "after_evaluation(trainer, values). See surefoot.Callback."
            )
    return listed
