"""What a run records as it goes: metrics, events, and where the time went."""

import json
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from surefoot.errors import SurefootError
from surefoot.findings import Finding, Kind
from surefoot.folder.folder import RunFolder
from surefoot.folder.logs import without_non_finite
from surefoot.folder.records import RunInfo
from surefoot.trackers import Spec, Trackers
from surefoot.trackers.sink import Ending

_MOST_UNWRITTEN = 8


class RunLog:
    """Every process keeps one, and only the first one's is written."""

    def __init__(self, folder: RunFolder, *, writes: bool) -> None:
        self._values: dict[str, Any] = {}
        self.newest: dict[str, Any] = {}
        self.samples = 0
        self.seconds: dict[str, float] = defaultdict(float)
        self._trackers: Trackers | None = None
        self.first_non_finite_loss: int | None = None
        self._folder = folder
        self._writes = writes
        self._streams: set[torch.cuda.Stream] = set()  # those that copy this step's values
        self._unwritten: deque[tuple[int, dict[str, Any], Sequence[torch.cuda.Event]]] = deque()
        self.on_loss: Callable[[int, Any], None] | None = None
        """Is told each step's loss, once that has arrived."""
        self._last_step = -1
        self._last_keys: set[str] = set()
        self._reported: tuple[int, int, dict[str, float]] = (0, 0, {})

    def start_trackers(self, specs: Sequence[Spec], info: RunInfo) -> None:
        if self._writes:
            self._trackers = Trackers(specs, self._folder, info.id, info.settings or {})

    def close(self, ending: Ending) -> None:
        if self._trackers is not None:
            self._trackers.close(ending)

    def recall(self, newest: Mapping[str, Any]) -> None:
        """Take the newest values from a checkpoint."""
        self.newest = dict(newest)

    def count_samples(self, samples: int) -> None:
        self.samples += samples

    def spend(self, activity: str, seconds: float) -> None:
        self.seconds[activity] += seconds

    @property
    def pending(self) -> Mapping[str, Any]:
        """What the step that is under way has logged. Values may still be on a GPU."""
        return self._values

    def drop_step(self) -> None:
        """Forget what the step that is under way has logged."""
        self._values = {}

    def add(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if type(key) is not str:
                key = _name(key)
            if isinstance(value, Tensor) and value.numel() == 1:
                if value.is_cuda:
                    # Read when the copy has arrived, so that logging never waits for the GPU.
                    self._streams.add(torch.cuda.current_stream(value.device))
                    value = value.detach().to("cpu", non_blocking=True)
                else:
                    value = value.item()
            else:
                value = _loggable(key, value)
            self._values[key] = value
        if "step" in values:
            del self._values["step"]
            raise SurefootError('Every line already has a "step". Log yours under another name.')

    def value(self, key: str) -> Any:
        """A value logged in this step, if any. One that is still on a GPU is waited for."""
        if isinstance(self._values.get(key), Tensor):
            for stream in self._streams:
                stream.synchronize()
            return self._values[key].item()
        return self._values.get(key)

    def end_step(self, step: int) -> None:
        values = self._values
        if not values:
            return
        self._values = {}
        copies = [stream.record_event() for stream in self._streams] if self._streams else ()
        self._streams.clear()
        self._unwritten.append((step, values, copies))
        self.flush(wait=False)

    def flush(self, *, wait: bool = True) -> None:
        """Write the finished steps' lines. Without `wait`, stop at one that a GPU still holds."""
        while self._unwritten:
            step, values, copies = self._unwritten[0]
            # A host that ran further ahead of its GPU would see a NaN late.
            overdue = wait or len(self._unwritten) > _MOST_UNWRITTEN
            if not (overdue or all(copied.query() for copied in copies)):
                break
            for copied in copies:
                copied.synchronize()
            self._unwritten.popleft()
            values = {k: v.item() if torch.is_tensor(v) else v for k, v in values.items()}
            if (values := self._note(step, values)) and self._writes:
                self._folder.metrics.append(step, values)

    def _note(self, step: int, values: dict[str, Any]) -> dict[str, Any]:
        """Take in a step's values, and return those that are to be written."""
        if step == self._last_step:
            # Code outside the loop runs at every start, and must not log its keys twice.
            values = {key: value for key, value in values.items() if key not in self._last_keys}
            self._last_keys.update(values)
        else:
            self._last_step, self._last_keys = step, set(values)
        self.newest.update(values)
        loss = values.get("loss")
        if type(loss) is float and not math.isfinite(loss):
            self.first_non_finite_loss = self.first_non_finite_loss or step
        elif self.on_loss is not None and loss is not None:
            self.on_loss(step, loss)
        return values

    def rewind(self, step: int) -> list[dict[str, Any]]:
        """Forget what was logged after `step`, and return those lines."""
        self._unwritten.clear()
        self.first_non_finite_loss = None
        self._reported = (step, self.samples, dict(self.seconds))
        if not self._writes:
            return []
        cut = self._folder.metrics.rewind(step)
        tail = self._folder.metrics.tail()
        self._last_step, self._last_keys = tail.get("step", -1), set(tail)
        if self._trackers is not None:
            self._trackers.rewind()
        return cut

    @property
    def last_step(self) -> int:
        return max(self._last_step, 0)

    def hole(self, logged: int) -> Iterator[Finding]:
        """After `rewind`: the lines that are missing, up to the last that a checkpoint knew of."""
        if self._writes and (first := self.last_step + 1) <= logged:
            self.event(logged, "gap", first=first)
            yield Finding(
                Kind.NOTE,
                f"metrics.jsonl lacks steps {first} to {logged}, as when a folder is copied while "
                "its run is live. The weights are not affected.",
            )

    def event(self, step: int, event: str, **fields: Any) -> None:
        if self._writes:
            self._folder.events.append(step, event, **fields)

    def report_time(self, step: int) -> None:
        """Record where the time went since the last report."""
        first_step, samples, seconds = self._reported
        if step > first_step:
            spent = {key: round(v - seconds.get(key, 0.0), 6) for key, v in self.seconds.items()}
            steps = step - first_step
            self.event(step, "timing", steps=steps, samples=self.samples - samples, seconds=spent)
            self._reported = (step, self.samples, dict(self.seconds))

    def newest_as_json(self) -> dict[str, Any]:
        return without_non_finite(self.newest)


def _name(key: Any) -> str:
    """A key as the log spells it, which is also how it comes back from a checkpoint."""
    if hasattr(key, "shape") and math.prod(key.shape) == 1:
        key = key.item()
    if key is None or isinstance(key, str | int | float):
        return json.loads(json.dumps({key: 0})).popitem()[0]
    raise SurefootError(
        f"A value is logged under {key!r}, a {type(key).__qualname__}. "
        "Name each logged value with text or a number."
    )


def _loggable(key: str, value: Any) -> Any:
    if hasattr(value, "shape") and math.prod(value.shape) == 1:
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
    raise SurefootError(
        f"The logged value {key!r} is a {type(value).__qualname__}{shape}. "
        "Log one number or one piece of text under each name."
    )
