"""Have a live job save at the end of its step, and keep that checkpoint for good.

It returns once the checkpoint is committed.
"""

import argparse

from surefoot.cli import steering

add_arguments = steering.add_folder


def run(args: argparse.Namespace) -> None:
    folder = steering.open_run(args.folder)
    step = steering.saved_by_job(folder, "save")
    steering.say(f"Saved step {step}, which is kept for good: {folder.step_path(step)}")
