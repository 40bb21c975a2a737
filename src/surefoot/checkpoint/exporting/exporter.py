"""`export`: choose weights, name the output, and put it in place whole or not at all."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from surefoot.checkpoint.exporting import formats, inventory, selection, template
from surefoot.errors import StorageError, SurefootError, nearest
from surefoot.folder.branch import last_started
from surefoot.folder.folder import RunFolder
from surefoot.folder.info import stored_info
from surefoot.folder.layout import CHECKPOINTS
from surefoot.folder.manifest import Manifest
from surefoot.folder.stages import read_stages, stage_location

log = logging.getLogger("surefoot")

FORMATS = ("safetensors", "torch", "folder")

_SUFFIXES = {".safetensors": "safetensors"} | dict.fromkeys(
    (".pt", ".pth", ".bin", ".ckpt"), "torch"
)


def export(
    folder: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    which: str | int | None = None,
    average: int | None = None,
    entry: str = "model",
    format: str | None = None,
    fp32: bool = False,
    info: Mapping[str, Any] | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a run's weights to `out`, which may hold fields such as {step}. Returns the path.

    `which` is "last" (the default), "best" or a step; `average=K` takes the mean of the best K.
    `format` is "safetensors", "torch" or "folder", and by default follows from the name.
    """
    if average is not None and which not in (None, "best"):
        raise SurefootError(f"average takes the best checkpoints, so it cannot go with {which!r}.")
    name, info = os.path.expanduser(out), _checked(info)
    if not name or "://" in name:
        raise SurefootError(f"Cannot export to {name!r}. Give a path on this machine.")
    run = _run(folder)
    manifests = [run.resolve("last" if which is None else which)]
    if average is not None:
        manifests = selection.best(run, average)
    path = Path(template.fill(name, _fields(manifests[0]) | info))
    model = (stored_info(run) or {}).get("export") if entry == "model" else None
    kind = _format(format, name, path, model)
    _check_vacant(path, kind, overwrite, run)

    weights, absent = selection.read(run, manifests, entry, fp32=fp32)
    if absent and kind == "folder" and model and "adapters" not in model:
        raise SurefootError(
            f'{run.location} was saved with frozen="reference", and lacks {len(absent)} tensors '
            "that from_pretrained needs. Export a .safetensors file, and load it over the base."
        )
    if absent and not (kind == "folder" and model):
        log.warning("%d frozen tensors are stored by hash alone, and left out.", len(absent))
    with _placed(path) as partial:
        if kind == "folder":
            formats.write_folder(partial, weights, info, model)
            inventory.write(partial)
        else:
            write = formats.write_torch if kind == "torch" else formats.write_safetensors
            write(partial, weights, info)
    steps = ", ".join(str(manifest.step) for manifest in manifests)
    log.info("Exported %s %s.", "the mean of steps" if len(manifests) > 1 else "step", steps)
    if kind == "folder" and model and (path / formats.OTHER_WEIGHTS).exists():
        log.warning(
            "from_pretrained opens the model's %s. Its other weights are in %s.",
            *(model["prefix"].rstrip("."), formats.OTHER_WEIGHTS),
        )
    return path


def _run(location: str | os.PathLike[str]) -> RunFolder:
    if staged := read_stages(location):
        stage = last_started(location, staged["stages"])
        log.info("Taking the stage %s. For another, name its sub-folder.", stage)
        location = stage_location(location, stage)
    return RunFolder(location)


def _checked(info: Mapping[str, Any] | None) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(dict(info or {})))
    except (TypeError, ValueError) as error:
        raise SurefootError(f"info is a dict of text, numbers, lists and dicts: {error}.") from None


def _fields(manifest: Manifest) -> dict[str, Any]:
    cursor = manifest.run.get("cursor") or {}
    begun = cursor.get("epoch", 0) + (cursor.get("batch", 0) > 0)
    return {**(manifest.run.get("metrics") or {}), "step": manifest.step, "epoch": begun}


def _format(asked: str | None, name: str, path: Path, model: Any) -> str:
    if asked is not None and asked not in FORMATS:
        raise SurefootError(f"There is no format {asked!r}. {nearest(asked, FORMATS)}")
    folder = model is not None or name.endswith("/") or path.is_dir()
    return asked or _SUFFIXES.get(path.suffix.lower()) or ("folder" if folder else "safetensors")


def _check_vacant(path: Path, kind: str, overwrite: bool, run: RunFolder) -> None:
    if run.local_path and path.resolve().is_relative_to(run.local_path.resolve() / CHECKPOINTS):
        raise SurefootError(f"{path} is among the run's checkpoints. Choose another name.")
    if not os.path.lexists(path):
        return
    if not (path.is_dir() if kind == "folder" else path.is_file()):
        wanted = "folder" if kind == "folder" else "file"
        raise SurefootError(f"{path} exists, and is not a {wanted}. Choose another name.")
    if not (overwrite or (kind == "folder" and not any(path.iterdir()))):
        raise SurefootError(
            f"{path} already exists. Choose another name, or add --overwrite (overwrite=True)."
        )


@contextmanager
def _placed(path: Path) -> Iterator[Path]:
    """A temporary name, renamed when it is complete. An old folder keeps its user's files."""
    try:
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        merging = path.is_dir()
        scratch = Path(tempfile.mkdtemp(prefix=".export-", dir=path if merging else path.parent))
    except OSError as error:
        raise SurefootError(f"Cannot export to {path}: {error.strerror}.") from error
    try:
        partial = scratch / "partial"
        yield partial
        files = sorted(each for each in (partial, *partial.rglob("*")) if each.is_file())
        (scratch / "mode").touch()
        for file in files:
            shutil.copymode(scratch / "mode", file)  # safetensors ignores the umask
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if not merging:
            os.replace(partial, path)
            return
        targets = {path / file.relative_to(partial): file for file in files}
        listed = targets.pop(path / inventory.NAME, None)
        for target, file in targets.items():
            target.parent.mkdir(exist_ok=True)
            os.replace(file, target)
        if path / "model.safetensors.index.json" in targets:
            (path / "model.safetensors").unlink(missing_ok=True)  # it would be loaded first
        inventory.remove_stale(path, targets)
        if listed:  # last: after a kill, the earlier list still tells what is stale
            os.replace(listed, path / inventory.NAME)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Could not write {path}: {error}") from error
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
