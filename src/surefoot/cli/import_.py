"""Make a run folder from another trainer's checkpoint. No code in the checkpoint is run.

It reads state dicts, safetensors, and the checkpoints of Lightning, Hugging Face, DeepSpeed,
hivemind, SaProt, FunASR and SMI-TED. Then train in the new folder as in any other.
"""

import argparse
import os

from surefoot.cli import output, paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="FILE", help="a checkpoint: a file or a folder")
    parser.add_argument("--out", metavar="DIR", required=True, help="the new run folder")
    parser.add_argument("--no-optimizer", action="store_true", help="leave the optimizer's state")
    parser.add_argument("--step", metavar="N", type=int, help="use this step, not the file's")


def run(args: argparse.Namespace) -> None:
    source = paths.existing(args.source, "The checkpoint")

    from surefoot.convert.importing.importer import import_checkpoint

    output.show_notices()
    out = os.path.expanduser(args.out)
    report = import_checkpoint(source, out, optimizer=not args.no_optimizer, step=args.step)
    print(output.printable(str(report)))
