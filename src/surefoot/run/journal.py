"""What a run records as it goes: metrics, events, and where the time went."""

import math
import time
import warnings
from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from surefoot.errors import SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.run.trackers import Trackers

_PLAIN = (float, int)
# A write of its own would take 1 to 3% of so quick a step, so these are written in groups.
_QUICK_SECONDS = 0.003
_GROUP_LINES = 32
# Not those just after a checkpoint: the replay check needs them, however soon a kill comes.
_ONE_BY_ONE_STEPS = 256


class Journal:
    """Every process keeps one, and only the first one's is written."""

    def __init__(self, folder: RunFolder, *, writes: bool) -> None:
        self.values: dict[str, Any] = {}  # logged in the step that is under way
        self.newest: dict[str, Any] = {}
        self.samples = 0
        self.seconds: dict[str, float] = defaultdict(float)
        self.trackers: Trackers | None = None
        self.first_non_finite_loss: int | None = None
        self._folder = folder
        self._writes = writes
        self._streams: set[torch.cuda.Stream] = set()  # those that copy this step's values
        self._unwritten: deque[tuple[int, dict[str, Any], Sequence[torch.cuda.Event]]] = deque()
        self._ended = -math.inf
        self._one_by_one_until = _ONE_BY_ONE_STEPS
        self._expected_losses: dict[int, Any] = {}
        self._last_step = -1
        self._last_keys: set[str] = set()
        self._reported: tuple[int, int, dict[str, float]] = (0, 0, {})
        self.began = time.monotonic()

    def log(self, values: Mapping[str, Any]) -> None:
        for key, value in values.items():
            if type(value) in _PLAIN:
                pass
            elif isinstance(value, Tensor) and value.numel() == 1:
                if value.is_cuda:
                    # Read when the copy has arrived, so that logging never waits for the GPU.
                    self._streams.add(torch.cuda.current_stream(value.device))
                    value = value.detach().to("cpu", non_blocking=True)
                else:
                    value = value.item()
            else:
                value = _loggable(key, value)
            self.values[key] = value
        if "step" in values:
            del self.values["step"]
            raise SurefootError('Every line already has a "step". Log yours under another name.')

    def value(self, key: str) -> Any:
        """A value logged in this step, if any. One that is still on a GPU is waited for."""
        if isinstance(self.values.get(key), Tensor):
            for stream in self._streams:
                stream.synchronize()
            return self.values[key].item()
        return self.values.get(key)

    def end_step(self, step: int) -> None:
        values = self.values
        if not values:
            return
        self.values = {}
        copies = [stream.record_event() for stream in self._streams] if self._streams else ()
        self._streams.clear()
        self._unwritten.append((step, values, copies))
        before, self._ended = self._ended, time.monotonic()
        quick = self._ended - before < _QUICK_SECONDS and step > self._one_by_one_until
        if not quick or len(self._unwritten) >= _GROUP_LINES:
            self.flush(wait=False)

    def flush(self, *, wait: bool = True) -> None:
        """Write the finished steps' lines. Without `wait`, stop at one that a GPU still holds."""
        lines = []
        try:
            while self._unwritten:
                step, values, copies = self._unwritten[0]
                if not (wait or all(copied.query() for copied in copies)):
                    break
                if copies:
                    for copied in copies:
                        copied.synchronize()
                    values = {k: v.item() if torch.is_tensor(v) else v for k, v in values.items()}
                self._unwritten.popleft()
                if values := self._note(step, values):
                    lines.append((step, values))
        finally:  # the replay check's warning may have been made an error
            if self._writes and lines:
                self._folder.metrics.extend(lines)

    def count_from(self, checkpoint: int) -> None:
        self._one_by_one_until = checkpoint + _ONE_BY_ONE_STEPS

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
        elif self._expected_losses and loss is not None:
            self._check_replay(step, loss)
        return values

    def _check_replay(self, step: int, loss: float) -> None:
        expected = self._expected_losses.pop(step, None)
        if expected is not None and expected != loss:
            self._expected_losses.clear()
            self.event(step, "replay_mismatch", expected=expected, got=loss)
            warnings.warn(
                f"The replay of step {step} gave loss {loss!r}, which differs from the "
                f"{expected!r} logged before the restart, so this resume is not bit for bit. "
                "Something that training changes is missing from state=, the code has changed, "
                "or a kernel is not deterministic.",
                RuntimeWarning,
                stacklevel=2,
            )

    def rewind(self, step: int, *, expect_replay: bool) -> int:
        """Forget what was logged after `step`, and return how many steps that covers."""
        self._unwritten.clear()
        self.count_from(step)
        self.first_non_finite_loss = None
        self._reported = (step, self.samples, dict(self.seconds))
        if not self._writes:
            return 0
        cut = self._folder.metrics.rewind(step)
        tail = self._folder.metrics.tail()
        self._last_step, self._last_keys = tail.get("step", -1), set(tail)
        self._expected_losses = {
            line["step"]: line["loss"] for line in cut if expect_replay and "loss" in line
        }
        if self.trackers is not None:
            self.trackers.rewind()
        return max((line["step"] for line in cut), default=step) - step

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
        return {
            key: None if isinstance(value, float) and not math.isfinite(value) else value
            for key, value in self.newest.items()
        }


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
