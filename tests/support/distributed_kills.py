"""A job under torchrun whose ranks die, in another way at each restart."""

import os
import random
import threading
import time

from support.distributed_scenarios import by_tokens
from support.processes import die
from surefoot.checkpoint.writer import Saver
from surefoot.folder.staging import Staging


def job_with_kills(job, folder, engine, size, *, in_save, before_commit=None):
    """Run `job(folder, engine, loss_fn=...)`, and kill one rank in each attempt.

    One dies inside step 3 or 4, then the last as it saves, from step `in_save` on. Then the first
    dies before it commits the step `before_commit`, if that is given.
    """
    rank, chance = int(os.environ["RANK"]), random.Random(f"{engine}{size}")
    victim, delay = chance.randrange(size), chance.uniform(0, 0.02)
    write, commit = Saver._write, Staging.commit
    step, attempt = 0, len(list(folder.parent.glob("killed-*")))

    def kill():
        (folder.parent / f"killed-{attempt}").touch()
        die()

    def loss_fn(model, batch, info):
        nonlocal step
        step = info.step
        if attempt == 0 and rank == victim and step >= 3:
            threading.Timer(delay, kill).start()
            time.sleep(60 * (step > 3))  # however late the timer runs, the other kills come after
        return by_tokens(model, batch)

    def writing(*arguments):
        written = write(*arguments)
        if attempt == 1 and rank == size - 1 and step >= in_save:
            kill()
        return written

    def committing(staging, manifest):
        if attempt == 2 and manifest.step == before_commit:
            kill()
        commit(staging, manifest)

    Saver._write, Staging.commit = writing, committing
    job(folder, engine, loss_fn=loss_fn)
