"""Draw one or several runs as one self-contained HTML page."""

import argparse
import os
import sys

from surefoot.cli.output import printable, replacing
from surefoot.errors import SurefootError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders", nargs="+", metavar="DIR", help="a run folder or a sweep's: a path or a URL"
    )
    parser.add_argument(
        "--out",
        metavar="FILE",
        default="report.html",
        help="the page to write (default: report.html)",
    )


def run(args: argparse.Namespace) -> None:
    from surefoot.report.history import read_histories

    out = os.path.expanduser(args.out)
    if os.path.isdir(out or "."):
        raise SurefootError(f"--out {args.out} is a folder. Name a file, such as report.html.")
    runs = read_histories(args.folders)

    # Imported only now, so that a mistyped folder is reported without waiting for matplotlib.
    from surefoot.report.page import render

    page = render(runs)
    with replacing(out) as file:
        file.write(page)
    print(f"Wrote {printable(out)}", file=sys.stderr)
