"""Run a script under a supervisor, which restarts it warm when a process is lost.

Runs that it starts keep their newest steps in memory, so a restart redoes almost nothing.
Inside a Slurm allocation, `srun surefoot run SCRIPT` needs no flags.
"""

import argparse
import os

from surefoot.errors import SurefootError
from surefoot.launch.addresses import Endpoint
from surefoot.launch.layout import Layout, node_range
from surefoot.launch.program import Program
from surefoot.launch.supervisor import supervise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "surefoot run [--nproc N] [--nnodes MIN[:MAX] --rdzv-endpoint HOST:PORT] [--cold] "
        "SCRIPT|-m MODULE [ARGS ...]"
    )
    parser.add_argument("--nproc", metavar="N", type=int, help="processes on this node (1)")
    parser.add_argument("--nnodes", metavar="MIN[:MAX]", help="how many nodes the job runs on")
    parser.add_argument("--rdzv-endpoint", metavar="HOST:PORT", help="the first node, and a port")
    parser.add_argument("--cold", action="store_true", help="import everything anew at each start")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module")
    parser.add_argument("words", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def parse(parser: argparse.ArgumentParser, argv: list[str]) -> argparse.Namespace:
    args = parser.parse_args(argv)
    if args.words[:1] == ["--"]:
        del args.words[0]
    if not args.words:
        parser.error("Name a script, or a module after -m.")
    if args.nproc is not None and args.nproc < 1:
        parser.error(f"--nproc must be at least 1, not {args.nproc}.")
    return args


def run(args: argparse.Namespace) -> int:
    target, *arguments = args.words
    if not (args.is_module or os.path.isfile(target)):
        raise SurefootError(
            f"There is no script {target}. Name a Python file, with no `python` before it, or a "
            "module after -m."
        )
    nodes = None if args.nnodes is None else node_range(args.nnodes)
    endpoint = None if args.rdzv_endpoint is None else Endpoint.parse(args.rdzv_endpoint)
    layout = Layout.of(args.nproc, nodes, endpoint)
    return supervise(Program(target, arguments, args.is_module), layout, cold=args.cold)
