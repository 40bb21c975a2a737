"""What the kind of a mount says about its locks."""

import os

import psutil

from surefoot.errors import StorageError

_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.squashfuse")


def locks_stay_on_this_machine(path: str) -> bool:
    """Whether `flock` succeeds there, and may mean nothing to another machine."""
    real = os.path.join(os.path.realpath(path), "")
    try:
        mounts = psutil.disk_partitions(all=True)
    except OSError:
        return False
    above = [each for each in mounts if real.startswith(os.path.join(each.mountpoint, ""))]
    if not above:
        return False
    mount = max(reversed(above), key=lambda each: len(each.mountpoint))  # a later one hides others
    if mount.device == "mountpoint-s3":
        raise cannot_rename_folders(path)
    # The kernel answers for a FUSE server that has no locks, and does not say which have.
    is_fuse = mount.fstype.partition(".")[0] == "fuse" and mount.fstype not in _LOCAL_FUSE
    return is_fuse or not _LOCAL_LOCKS.isdisjoint(mount.opts.split(","))


def cannot_rename_folders(root: str) -> StorageError:
    return StorageError(
        f"The mount of {root} cannot rename folders, which is how a checkpoint is committed "
        "there. If it is a bucket, give its URL in place of the path, such as gs://BUCKET/FOLDER "
        "or s3://BUCKET/FOLDER."
    )
