"""Have a live job save at the end of its step, and exit with status 75.

It returns once the job has let go of the folder. The job's own command resumes it.
"""

import argparse

from surefoot.cli import steering
from surefoot.folder import messages

_MOST_PAUSES = 200  # a scheduler may have started the next job already

add_arguments = steering.add_folder


def run(args: argparse.Namespace) -> None:
    folder = steering.open_run(args.folder)
    step = steering.saved_by_job(folder, "stop")
    for _ in range(_MOST_PAUSES):
        if not folder.is_live():
            break
        messages.pause(folder)
    steering.say(f"Saved step {step} and stopped.")
