"""Resume sound programs many times, and count how often a check stops one of them.

    python scripts/false_stops.py --resumes 500

It interrupts the examples and the jobs in tests/released/jobs.py, which cover the recipes, the
strategies and the integrations, with SIGKILL and SIGTERM in turn. A run has no noise in its
gradients, or noise of the size of float32's or of bfloat16's rounding.
"""

import argparse
import importlib.util
import itertools
import os
import random
import runpy
import shutil
import signal
import sys
import tarfile
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo", HF_HUB_OFFLINE="1")
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1")
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import numpy as np
import torch
from released.jobs import JOBS, Augmented, Job, network, noisy_loss, under, with_trainer
from torch.optim.optimizer import register_optimizer_step_pre_hook

import surefoot
from surefoot.folder.folder import RunFolder
from surefoot.run.session import Session

ROOT = Path(__file__).resolve().parents[1]
RELEASE = ROOT / "tests" / "fixtures" / "release-0.3.0"
NOISES = {"none": 0.0, "float32": 2.0**-20, "bfloat16": 2.0**-8}
MOST_RESUMES_OF_A_RUN = 6


def example(name: str, witness: object) -> None:
    sys.argv = [name, "run"]
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


def with_a_clock(witness: Any) -> None:
    model, times = network(), {"began": time.time(), "spent": 0.0}
    optimizer = torch.optim.AdamW(model.parameters())
    state = {"model": model, "optimizer": optimizer, "times": times}
    with surefoot.Run("run", state, save_every=5) as run:
        for batch in run.batches(Augmented(), 8, steps=witness.steps):
            noisy_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
            times["spent"] = time.time() - times["began"]


class Albumented(Augmented):
    """The library seeds a generator of its own from the system."""

    def __init__(self, *size: int) -> None:
        import albumentations

        super().__init__(*size)
        self.transform = albumentations.Compose([albumentations.GaussNoise(p=0.3)])

    def __getitem__(self, index: int) -> Any:
        x, *rest = super().__getitem__(index)
        image = self.transform(image=x.abs().div(2).numpy().reshape(2, 2, 1))["image"]
        return torch.from_numpy(np.ravel(image)), *rest


def programs() -> dict[str, Job]:
    found = {name: job for name, job in JOBS.items() if name != "swarm"}
    found |= {f"{name}, from 0.3.0": job for name, job in found.items()}
    for name in ("ema", "gan", "no_dataset", "stream", "lora", "transformers_model"):
        needs = {"lora": ("peft",), "transformers_model": ("transformers", "datasets")}.get(
            name, ()
        )
        found[f"examples/{name}"] = Job(partial(example, name), needs=needs, preload=needs)
    albumented = ("albumentations",)
    found |= {
        "examples/ddp_script": Job(partial(example, "ddp_script"), 2),
        "bf16": Job(under("single", precision="bf16")),
        "clock": Job(with_a_clock),
        "albumentations": Job(
            partial(with_trainer, data=Albumented), needs=albumented, preload=albumented
        ),
        "ddp, resized": JOBS["ddp"],
        "fsdp, resized": JOBS["fsdp"],
    }
    lacking = {n for n, job in found.items() if not all(map(importlib.util.find_spec, job.needs))}
    if lacking:
        print("Left out, for a missing package:", ", ".join(sorted(lacking)))
    return {name: job for name, job in found.items() if name not in lacking}


def disturbed(train: Callable[[Any], None], noise: float, send: int, steps: int, w: Any) -> None:
    """In the job's own process: add the noise, and send a signal after so many steps."""
    generator, begun = torch.Generator().manual_seed(os.getppid() ^ steps), itertools.count()
    begin_step = Session.begin_step

    def before_update(optimizer: torch.optim.Optimizer, _: object, keywords: Any) -> None:
        if closure := keywords.get("closure"):  # by which Lightning computes the gradients
            keywords["closure"] = lambda: (closure(), add_noise(optimizer))[0]
        else:
            add_noise(optimizer)

    def add_noise(optimizer: torch.optim.Optimizer) -> Any:
        for parameter in (p for group in optimizer.param_groups for p in group["params"]):
            if parameter.grad is not None:  # replicas get the same, as they do from an all-reduce
                grad = getattr(parameter.grad, "_local_tensor", parameter.grad)
                grad.mul_(1 + noise * torch.randn(grad.shape, generator=generator))

    def interrupt(session: Session, *arguments: Any) -> None:
        if next(begun) == steps:
            session.checkpoints.wait()
            os.kill(os.getpid(), send)
        begin_step(session, *arguments)

    Session.begin_step = interrupt  # type: ignore[method-assign, assignment]
    if noise:
        register_optimizer_step_pre_hook(before_update)
    train(w)


def verdicts(name: str, job: Job, noise: float, place: Path) -> Iterator[str]:
    """Of the resumes of one run."""
    shutil.copytree(RELEASE / "inputs", place / "inputs")
    if name.endswith("0.3.0"):
        with tarfile.open(RELEASE / name.partition(",")[0] / "killed.tar.xz") as archive:
            archive.extractall(place, filter="data")
    elif job.prepare:
        job.prepare_in(place)
    for number in range(MOST_RESUMES_OF_A_RUN + 1):
        send = random.choice([signal.SIGKILL, signal.SIGTERM])
        train = partial(disturbed, job.train, noise, send, random.randint(1, 7))
        processes = 1 + number % 3 if name.endswith("resized") else job.processes
        before = len(events(place))
        ranks = replace(job, train=train, processes=processes).start(place)
        statuses, new = ranks.wait(), events(place)[before:]
        if not ({-send, 128 + send} & set(statuses) or not any(statuses)):
            print(f"{name} was stopped:\n{ranks.output()[-1500:]}")
            yield "STOPPED"
            return
        if any(each["event"] == "resume" for each in new):
            check = next((each for each in new if each["event"] == "check"), None)
            yield "unchecked" if check is None else "same" if check["same"] else "close"
        if not any(statuses):
            return


def events(place: Path) -> list[dict[str, Any]]:
    folders = (RunFolder(log.parent) for log in place.rglob("events.jsonl"))
    return sorted((each for one in folders for each in one.events.read()), key=lambda e: e["time"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--resumes", type=int, default=500)
    parser.add_argument("names", nargs="*", help="only these programs")
    args = parser.parse_args()
    random.seed(0)
    chosen = [each for each in programs().items() if not args.names or each[0] in args.names]
    counts: Counter[str] = Counter()
    for (label, noise), (name, job) in itertools.cycle(itertools.product(NOISES.items(), chosen)):
        if counts.total() >= args.resumes:
            break
        with tempfile.TemporaryDirectory() as place:
            found = Counter(verdicts(name, job, noise, Path(place)))
        print(f"{name}, noise {label}: {dict(found)}", flush=True)
        counts += found
    print(f"{counts.total()} resumes: {dict(counts)}")
    return int(counts["STOPPED"] > 0)


if __name__ == "__main__":
    sys.exit(main())
