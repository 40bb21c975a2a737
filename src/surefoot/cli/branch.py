"""Start a new run from a kept step of another, which is left as it is.

Then train in the new folder. Its first start may change the rate, the optimizer, the schedule,
the batch size, the data and the seed.
"""

import argparse
import os
import shlex

from surefoot.cli import output
from surefoot.folder.branch import branch
from surefoot.folder.status import status


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a run folder: a path or a URL")
    parser.add_argument(
        "--step", metavar="N", default="last", help="a step, best or last (default)"
    )
    parser.add_argument("--out", metavar="DIR", required=True, help="the new run folder")
    parser.add_argument("--stage", metavar="NAME", help="in a folder of several runs, which one")


def run(args: argparse.Namespace) -> None:
    folder, out = os.path.expanduser(args.folder), os.path.expanduser(args.out)
    step = branch(folder, out, step=args.step, stage=args.stage)
    recipe = (status(out)["extra"] or {}).get("recipe")
    how = "Run your script on that folder, with any new settings."
    if recipe:
        how = f"Go on with: surefoot train {recipe} --out {shlex.quote(out)} [key=value ...]"
    print(
        output.printable(
            f"{out} starts from step {step} of {folder}.\n{how}\n"
            "steps and epochs are totals, counted from the start of the first run."
        )
    )
