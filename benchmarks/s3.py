"""A save to an S3 server and a resume from it, against s3fs's parallel copy of the same files."""

import asyncio
import contextlib
import shutil
from collections import Counter
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

import surefoot
from benchmarks import seaweed
from benchmarks.figures import Figure, milliseconds, ratio
from benchmarks.harness import Setup, rotated, timed
from surefoot.folder.folder import RunFolder

LATENCY_SECONDS = 0.05


class _Crash(Exception):
    pass


def measure(setup: Setup) -> list[Figure]:
    if not shutil.which("weed"):
        print("s3 is left out. It needs SeaweedFS's weed on the PATH, and s3fs.", flush=True)
        return []
    import s3fs

    width = setup.size(2048, 256)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(64)))
    traffic = _delay_and_count(s3fs.S3FileSystem)
    seconds: dict[str, list[float]] = {name: [] for name in ("save", "resume", "get", "put")}
    downloaded, requests = [], []
    with seaweed.serving(setup.new_folder()):
        fs = s3fs.S3FileSystem(use_listings_cache=False)
        for number in range(setup.size(9, 1)):
            url, local = f"s3://{seaweed.BUCKET}/{number}", setup.new_folder()
            seconds["save"].append(_save(f"{url}/run", model))
            files = fs.ls(f"{url}/run/checkpoints/step-00000001")
            copies = [str(local / Path(file).name) for file in files]
            size = sum(fs.sizes(files))
            for name in rotated(["resume", "get"], number):
                if name == "get":
                    seconds[name].append(timed(lambda: fs.get(files, copies)))  # noqa: B023
                    continue
                traffic.clear()
                taken, counts = _resume(f"{url}/run", model, traffic)
                seconds[name].append(taken)
                downloaded.append(counts["bytes"] / size)
                requests.append(counts["requests"])
            targets = [f"{url}/copy/{Path(file).name}" for file in files]
            seconds["put"].append(timed(lambda: fs.put(copies, targets)))  # noqa: B023
            fs.rm(url, recursive=True)
            shutil.rmtree(local)
    return [
        Figure("checkpoint", [size / 1e6], " MB"),
        milliseconds("s3fs put", seconds["put"]),
        ratio("save, to its commit", seconds["save"], seconds["put"]),
        milliseconds("s3fs get", seconds["get"]),
        milliseconds("resume", seconds["resume"]),
        ratio("resume, from opening to the first step", seconds["resume"], seconds["get"]),
        Figure("downloaded by a resume, against the checkpoint", downloaded, "x"),
        Figure("requests of a resume", requests, ""),
    ]


def _delay_and_count(filesystem: Any) -> Counter[str]:
    """Hold back every request of every s3fs client. A relay would take a core from them."""
    from fsspec.asyn import sync_wrapper

    usual, traffic = filesystem._call_s3, Counter[str]()

    async def call(self: Any, method: str, *arguments: Any, **options: Any) -> Any:
        await asyncio.sleep(LATENCY_SECONDS)
        traffic["requests"] += 1
        answer = await usual(self, method, *arguments, **options)
        traffic["bytes"] += answer["ContentLength"] if method == "get_object" else 0
        return answer

    filesystem._call_s3 = call
    filesystem.call_s3 = sync_wrapper(call)
    return traffic


def _save(url: str, model: torch.nn.Module) -> float:
    """Leave a run that crashed after saving step 1, and return what that save took."""
    run = surefoot.Run(url, {"model": model}, save_every=1, background_save=False, progress=False)
    with contextlib.suppress(_Crash), run:
        for step in run.steps(9):
            if step == 1:
                raise _Crash
    saves = [each for each in RunFolder(url).events.read() if each["event"] == "checkpoint"]
    return saves[-1]["seconds"]


def _resume(url: str, model: torch.nn.Module, traffic: Counter[str]) -> tuple[float, Counter[str]]:
    began = perf_counter()
    with contextlib.suppress(_Crash), surefoot.Run(url, {"model": model}, progress=False) as run:
        for step in run.steps(9):
            result = perf_counter() - began, traffic.copy()
            assert step == 1
            raise _Crash
    return result
