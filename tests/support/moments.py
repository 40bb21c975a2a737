"""Named moments in a framework's hooks, and killing a job at each of them."""

import gc
import json
from pathlib import Path

from support.processes import Child, die, wait_until
from support.training import lines, logged_step
from surefoot.cli.steering import open_run
from surefoot.folder.folder import RunFolder


def run_in(root):
    """The folder of the run that started last."""
    return Path(open_run(str(root / "surefoot")).location)


class Moments:
    """A job calls it with the name of each moment. It notes the name, and dies at `fatal`."""

    __slots__ = ("action", "every", "fatal", "root")  # or they would count as settings of the job

    def __init__(self, root, fatal=None, *, every=1, action=die):
        self.root, self.fatal, self.every, self.action = Path(root), fatal, every, action

    def __call__(self, name):
        with open(self.root / "moments", "a") as file:
            print(name, file=file)
        if name == self.fatal:
            # Saves run in the background. Wait, so that the test knows where the resume begins.
            due = logged_step(run_in(self.root)) // self.every * self.every
            wait_until(lambda: max(RunFolder(run_in(self.root)).steps()) >= due)
            self.action()


def start(job, root, fatal=None, *, every=1, action=die, **options):
    """The exit status of `job(root, moments, **options)`, which saves every so many steps."""
    root.mkdir(exist_ok=True)
    moments = Moments(root, fatal, every=every, action=action)

    def work():
        gc.freeze()  # or the frameworks' collections walk all that the tests have imported
        job(root, moments, save_every=every, **options)

    return Child(work).wait()


def passed(root):
    """The moments that all starts have come through."""
    return (root / "moments").read_text().splitlines()


def finish(job, root, kills=(), **options):
    """Kill the job at each of these moments in turn, then let it end. Gives `ending`."""
    for moment in kills:
        assert start(job, root, moment, **options) == -9, moment
    assert start(job, root, **options) == 0
    return ending(root)


def ending(root):
    """The saved bits, the log, and what the job itself wrote of its end. No alarm is on record."""
    folder = run_in(root)
    manifest = RunFolder(folder).resolve("last")
    assert manifest.record.finished
    events = lines(folder, "events.jsonl")
    assert [e for e in events if e["event"] == "replay_mismatch" or e.get("same") is False] == []
    return {
        "step": manifest.step,
        "tensors": {
            name: [piece.checksum for piece in record.pieces]
            for name, record in manifest.tensors.items()
            if "_notes/" not in name
        },
        "entries": {k: v for k, v in manifest.state["entries"].items() if k != "_notes"},
        "log": lines(folder),
        "result": result(root),
    }


def result(root):
    return json.loads((root / "result.json").read_text())


def write_result(root, model, **values):
    weights = {key: value.flatten().tolist() for key, value in model.state_dict().items()}
    text = json.dumps({"weights": weights, **values})
    (root / "result.json").write_text(text.replace(str(root), "ROOT"))
