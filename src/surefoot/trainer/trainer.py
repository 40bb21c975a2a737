"""`Trainer`: hand over the loop."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torch import nn

from surefoot.convert.weights import borrowed
from surefoot.data import Loading, Purpose, Target, in_order, reseed
from surefoot.errors import SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.run.lapses import Rebinding
from surefoot.run.options import Options
from surefoot.run.run import user_state
from surefoot.run.survey import resolve_seed
from surefoot.state.state import State
from surefoot.strategies import make_strategy
from surefoot.strategies.values import Fit
from surefoot.trainer import inference
from surefoot.trainer.fitting import fitting
from surefoot.trainer.loop import Hooks, Loop
from surefoot.trainer.loss import BatchLoss, Info, with_info
from surefoot.trainer.phases import Objective, Phase, build_phases
from surefoot.trainer.prepared import Prepared, Settings

# Used for evaluation when training has no batch size to borrow, as with a token budget.
_EVAL_BATCH_SIZE = 16


class Callback:
    """Define either hook. With `state_dict` and `load_state_dict`, its state is saved too.

    Hooks run on every process, before the step is logged and saved. What they add to `values` is
    logged, and `trainer.stop()` ends the run.
    """

    def after_step(self, trainer: "Trainer", values: dict[str, Any]) -> None:
        """`values` holds the step's loss and stats, unless its "skipped" is true."""

    def after_evaluation(self, trainer: "Trainer", values: dict[str, Any]) -> None:
        """`values` holds the validation results, under keys such as "valid/loss"."""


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
        ema: float | None = None,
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
        may_change: Sequence[str] = (),
        extra: Mapping[str, Any] | None = None,
        fresh: bool = False,
        frozen: str = "share",
        background_save: bool = True,
        max_time: float | str | None = None,
        watchdog: float | str | None = None,
        trackers: Sequence[str | Mapping[str, Any]] = (),
        progress: bool = True,
        deterministic: bool = False,
        strict: bool = True,
        init_from: str | os.PathLike[str] | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._folder = RunFolder(folder)
        self._options = Options.of(locals())
        self._settings = Settings.of(
            batch_size=batch_size,
            micro_batch_size=micro_batch_size,
            eval_batch_size=eval_batch_size,
            eval_every=eval_every,
            metrics=metrics,
            patience=patience,
            ema=ema,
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
        maximise = self._options.best is not None and self._options.best.mode == "max"
        self._objective = None if loss_fn is None else Objective.of(loss_fn)
        self._phases = []
        if loss_fn is not None or phases:
            self._phases = build_phases(phases, loss_fn, optimizer, scheduler, maximise=maximise)
        self._callbacks = _checked_callbacks(callbacks)
        self._entries = user_state(state or {}).entries
        self._rebinding = Rebinding({} if state is None else state)
        self._strategy = make_strategy(strategy, elastic_bits=elastic_bits)
        self._strategy.engine = self._strategy.join()
        self._seed = resolve_seed(self._folder, self._options, self._strategy.group)
        with self._strategy.building():
            self._model = _built(model, self._seed)
        self._init_from = init_from
        self._collate_fn: Callable[[Any], Any] | None = None
        self._loop: Loop | None = None
        self._live: Loop | None = None  # the same, but only during a fit
        if init_from is not None or any(p.is_meta for p in self._model.parameters()):
            _ = self._prepared  # so that `model` holds its first weights from now on

    @property
    def model(self) -> nn.Module:
        return self._model

    @property
    def step(self) -> int:
        """How many steps are finished. In a callback, that includes the one just taken."""
        return self._loop.session.step if self._loop else 0

    def stop(self) -> None:
        """From a callback or the loss function: end the run after this step, saved and finished."""
        if self._loop is None:
            raise SurefootError("stop() ends a fit that is under way. Call it from a callback.")
        self._loop.session.control.request(stop=True)

    def save(self) -> None:
        """From a callback or the loss function: save after this step, and keep that for good."""
        if self._live is None:
            raise SurefootError(
                "save() saves a fit that is under way, so call it from a callback. "
                "A fit that ends saves its last step by itself."
            )
        self._live.session.control.request(keep=True)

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
        if not self._phases:
            raise SurefootError("There is no loss_fn. Give the Trainer one, or phases with theirs.")
        target = Target.of(steps, epochs)
        prepared, settings = self._prepared, self._settings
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
            prefetch_to=prepared.device if prepared.device.type == "cuda" else None,
            persistent=not self._callbacks,
        )
        sets = () if valid is None else inference.named_sets(valid).values()
        for data in sets:
            # Opening it checks it, now and not after the first epoch.
            in_order(data, self._loading(None, workers), 0, prepared.topology.batch).close()
        hooks = Hooks(
            None if valid is None else partial(self._evaluate, valid, None, None, workers),
            self._hooks("after_step"),
            self._hooks("after_evaluation"),
            may_peek=all(map(inference.is_indexed, sets)),
        )
        stateful = {
            f"callback.{index}": callback
            for index, callback in enumerate(c for c in self._callbacks if hasattr(c, "state_dict"))
        }
        fit = Fit(self._folder, prepared.trainables(), train, loading, self._seed, target)
        entries = self._entries | stateful
        with fitting(prepared, fit, self._options, entries, self._rebinding, hooks) as loop:
            self._loop, self._options = loop, replace(self._options, fresh=False)
            self._live = loop
            try:
                loop.run()
            finally:
                self._live = None
        return Result(loop.session.step, dict(loop.session.log.newest))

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
        `collate_fn` defaults to that of the last `fit`. A dict of data sets gives keys such as
        "name/loss".
        """
        return self._evaluate(data, which, collate_fn, workers, None)

    def _evaluate(
        self,
        data: Any,
        which: str | int | None,
        collate_fn: Callable[[Any], Any] | None,
        workers: int,
        most_batches: int | None,
    ) -> dict[str, float]:
        if not self._phases:
            raise SurefootError("There is no loss_fn to evaluate. Give the Trainer one.")
        info = self._info()
        phase = next((each for each in self._phases if each.name == info.phase), self._phases[0])
        alive = self._loop.session.keep_alive if self._loop else bool
        objective, loading = self._objective or phase.objective, self._loading(collate_fn, workers)
        results: dict[str, float] = {}
        with self._weights(which):
            for prefix, each in inference.named_sets(data).items():
                scores = inference.evaluate(
                    self._prepared, objective, each, loading, info, alive, most_batches
                )
                results |= {prefix + key: value for key, value in scores.items()}
        return results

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
            return inference.predict(self._prepared, function, data, loading, self._info())

    @cached_property
    def _prepared(self) -> Prepared:
        return Prepared(
            self._model, self._strategy, self._phases, self._settings, self._seed, self._init_from
        )

    def _info(self) -> Info:
        if self._loop is not None:
            return self._loop.info
        return Info(0, 0, 0.0, 0.0, self._phases[0].name if self._phases else "train", False)

    def _loading(self, collate_fn: Callable[[Any], Any] | None, workers: int) -> Loading:
        settings = self._settings
        # Split by process, a batch would give scores whose bits depend on how many there are.
        by_process = settings.eval_batch_size and not settings.elastic_bits
        return Loading(
            batch_size=settings.eval_batch_size or settings.batch_size or _EVAL_BATCH_SIZE,
            micro_batch_size=None if by_process else settings.micro_batch_size,
            collate_fn=collate_fn or self._collate_fn,
            workers=workers,
            pin_memory=self._prepared.device.type == "cuda",
        )

    def _hooks(self, name: str) -> list[Callable[[dict[str, Any]], None]]:
        return [partial(getattr(c, name), self) for c in self._callbacks if hasattr(c, name)]

    @contextmanager
    def _weights(self, which: str | int | None) -> Iterator[None]:
        prepared = self._prepared
        if which is None:
            average = self._live and self._live.average  # after a fit, the model holds it
            with average.in_model() if average else nullcontext():
                yield
            return
        state = State(prepared.strategy.engine.entries({"model": self._model}))
        with borrowed(state, self._folder, which, prepared.topology.world):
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
    if any(kind.__name__ == "LightningModule" for kind in type(model).__mro__):
        warnings.warn(
            "surefoot.Trainer treats a LightningModule as a plain nn.Module: none of its hooks "
            "run, and its global_step stays 0. To keep them, use Lightning's own loop: "
            "from surefoot.integrations.lightning import Trainer",
            stacklevel=3,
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
