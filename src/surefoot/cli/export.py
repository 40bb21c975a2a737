"""Write a run's weights for use elsewhere.

OUT ending in .safetensors or .pt gives that kind of file. Under any other name, a Hugging Face
model becomes a folder for from_pretrained and pipeline, and a PEFT model an adapter. A recipe's
LoRA is merged. OUT may hold fields: 'best-{step}-{valid/loss:.3f}.safetensors'.
"""

import argparse

from surefoot.cli import output, steering
from surefoot.errors import SurefootError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="a run folder: a path or a URL")
    parser.add_argument("out", metavar="OUT", help="the file or folder to write")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--which", "--step", metavar="N", help="last (default), best or a step")
    which.add_argument("--best", dest="which", action="store_const", const="best", help="the best")
    parser.add_argument("--average", metavar="K", type=int, help="the mean of the best K")
    parser.add_argument("--entry", default="model", help="another entry of the state, as an EMA")
    parser.add_argument("--format", choices=("safetensors", "torch", "folder"))
    parser.add_argument("--fp32", action="store_true", help="floating-point tensors as float32")
    parser.add_argument(
        "--info", metavar="KEY=TEXT", action="append", default=[], help="store this too; repeatable"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")


def run(args: argparse.Namespace) -> None:
    for word in args.info:
        if not word.partition("=")[0] or "=" not in word:
            raise SurefootError(f"--info takes KEY=TEXT, not {word!r}.")

    from surefoot.publish import export

    output.show_notices()
    path = export(
        steering.within(args.folder),
        args.out,
        which=args.which,
        average=args.average,
        entry=args.entry,
        format=args.format,
        fp32=args.fp32,
        info=dict(word.split("=", 1) for word in args.info),
        overwrite=args.overwrite,
    )
    print(output.printable(str(path)))
