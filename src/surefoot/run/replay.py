"""The job's side of `surefoot replay` and `surefoot samples`.

The command names a work folder in the environment. That holds the question, and a copy of one
checkpoint, which the session takes in place of the user's folder. Each process leaves there what it
found, and exits.
"""

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from surefoot.data import Batch
from surefoot.errors import Stopped, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.stages import started
from surefoot.folder.status import status
from surefoot.group import Group
from surefoot.run.options import Cadence, Options, replay_folder
from surefoot.run.probe import Probe
from surefoot.state.state import State


class Replay:
    def __init__(self, work: Path, question: Mapping[str, Any], group: Group) -> None:
        self.folder = RunFolder(work / "run")
        self.skips = {int(step): reason for step, reason in question["skips"].items()}
        """The steps on the way that the run skipped for what it learnt only after them."""
        self.probe: Probe | None = None
        """Set during the step in question."""
        self._work, self._question, self._group = work, question, group
        self._batch: Batch | None = None

    @classmethod
    def asked_of(cls, folder: RunFolder, group: Group) -> "Replay | None":
        if (work := replay_folder()) is None:
            return None
        question = _question(work)
        if os.path.realpath(folder.store.root) == os.path.realpath(question["folder"]):
            return cls(work, question, group)
        # A script may pass through its earlier runs, which are finished, on the way to this one.
        if not (started(folder) and status(folder.location)["finished"]):
            forbid_training(folder)
        return None

    @staticmethod
    def quiet(options: Options) -> Options:
        """With nothing that reaches outside the copy, or that ends the replay early."""
        return replace(
            options,
            cadence=Cadence(steps=sys.maxsize),
            saving=replace(options.saving, keep_every=None),
            strict=False,
            max_seconds=None,
            watchdog_seconds=None,
        )

    def begin_step(self, step: int, batch: Batch | None, state: State) -> None:
        """`step` is numbered as in the log."""
        if step != self._question["step"] or self.probe is not None:
            return
        self._batch = batch
        if not self._question["explain"]:
            self.finish({})
        self.probe = Probe(state)
        self.probe.enter(batch.micro_batches[0].index if batch else self._group.rank)

    def end_step(self, logged: Mapping[str, Any]) -> None:
        """For a loop that is not the Trainer's: all that is known of it is what it logs."""
        if self.probe is None:
            return
        if not self.probe.gradients:
            self.probe.measure_gradients()
        index = self._batch.micro_batches[0].index if self._batch else self._group.rank
        losses = {index: logged["loss"]} if isinstance(logged.get("loss"), float) else {}
        self.finish({"values": logged, "losses": losses})

    def finish(self, found: Mapping[str, Any]) -> NoReturn:
        self._write(found)
        self._group.gather(None)  # the first to leave may take the others' connections along
        if self._question["pdb"] and self._group.rank == 0 and self.probe is not None:
            _debug(self.probe, self._batch)
        raise Stopped(0)

    def failed(self, error: Exception) -> None:
        """If the step in question raised, that is the finding."""
        if self.probe is None:
            return
        self._write({"error": f"{type(error).__name__}: {error}"})
        if self._question["pdb"] and self._group.size == 1:
            import pdb

            pdb.post_mortem(error.__traceback__)

    def _write(self, found: Mapping[str, Any]) -> None:
        batch, probe, found = self._batch, self.probe, dict(found)
        if batch is not None:
            found["samples"] = batch.indices
            found["sizes"] = {part.index: part.samples for part in batch.micro_batches}
        if probe is not None:
            probe.close()
            found["gradients"] = probe.gradients
            found["spoiled"] = probe.spoiled and probe.spoiled.as_json()
        text = json.dumps(found, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v))
        (self._work / f"found-{self._group.rank:06d}.json").write_text(text)


def forbid_training(folder: RunFolder) -> None:
    """During a replay, refuse to train a run that is not the one in question."""
    if (work := replay_folder()) is not None:
        raise SurefootError(
            f"The command would train {folder.location}, and the run in question is "
            f"{_question(work)['folder']}. Give the command that folder."
        )


def _question(work: Path) -> dict[str, Any]:
    return json.loads((work / "question.json").read_text())


def _debug(probe: Probe, step: Batch | None) -> None:
    import pdb

    names = {"model": probe.model, "batches": [p.data for p in step.micro_batches] if step else []}
    if spoiled := probe.spoiled:
        names |= {"module": spoiled.module, "inputs": spoiled.inputs, "output": spoiled.output}
    print(f"After the step's backward pass. Look at: {', '.join(names)}. Type c to go on.")
    pdb.run("pass", names)
