"""Finding the newest checkpoint that is sound, before any live state is changed."""

import logging
import re

from surefoot.checkpoint import frozen
from surefoot.checkpoint.snapshot import take
from surefoot.checkpoint.state import State
from surefoot.errors import Damage, StorageError, SurefootError
from surefoot.folder.folder import RunFolder
from surefoot.folder.manifest import Manifest
from surefoot.group import Group

log = logging.getLogger("surefoot")


def newest_sound(
    folder: RunFolder, state: State, group: Group, steps: list[int]
) -> tuple[Manifest, dict[int, Damage]]:
    """The newest sound checkpoint among `steps`, and what is wrong with each later one."""
    damaged: dict[int, Damage] = {}
    for step in reversed(steps):
        try:
            return _verified(folder, state, group, step), damaged
        except Damage as damage:
            damaged[step] = damage
    found = "".join(f"\n  {damage}" for damage in damaged.values())
    raise StorageError(
        f"{folder.location} has no sound checkpoint, so the run cannot resume.{found}\n"
        "Restore the folder from a copy. To start over, choose a new folder or pass fresh=True "
        "(--fresh), which keeps the old run beside it."
    )


def _verified(folder: RunFolder, state: State, group: Group, step: int) -> Manifest:
    manifest = group.first(lambda: folder.manifest(step))

    def verify_share() -> None:
        for file in manifest.files:
            if _writer(file) % group.size != group.rank:
                continue
            try:
                folder.verify(manifest, [file])
            except Damage as damage:
                if not file.startswith(frozen.PREFIX):
                    raise
                snapshot = take(state, group.rank, everything=True)
                if not frozen.repair(folder, manifest, file, snapshot):
                    raise
                log.warning("%s It was written again from the model in memory.", damage)
                folder.events.append(step, "damage", file=damage.file, repaired=True)

    group.each(verify_share)
    return manifest


def _writer(file: str) -> int:
    """The rank in a file's name. That process is the one whose memory can repair it."""
    digits = re.search(r"\d+", file)
    return int(digits[0]) if digits else 0


def check_references(folder: RunFolder, manifest: Manifest, state: State, group: Group) -> None:
    """Tensors that were saved by their hashes alone must be in the model already."""
    wanted = {piece.key: name for name, piece in frozen.pieces_in(manifest, None)}
    if not wanted:
        return
    held = frozen.in_memory(take(state, group.rank, everything=True), manifest, None)
    missing = set(wanted).difference(*group.gather(list(held)))
    if missing:
        raise SurefootError(
            f'{folder.location} was saved with frozen="reference", and {len(missing)} frozen '
            f"tensors of this model differ from the ones it trained with, such as "
            f"{wanted[min(missing)]}. Build the model from the same base weights, sharded over "
            "the same number of processes if it is sharded."
        )
