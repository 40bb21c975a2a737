"""One node's part of a job, from its flags to its exit status.

    supervisor            torchelastic's agent (agent.py); it meets the other nodes (nodes.py)
      fork server         one for each rank; it only imports (server.py)
        rank              the user's program (program.py)

When any rank is lost, all are forked anew, and restore from memory that the supervisor owns.
"""

import logging
import os
import signal
import sys
from contextlib import ExitStack

from surefoot.errors import SurefootError, TrainingError
from surefoot.launch import slurm
from surefoot.launch.endings import STOP_SIGNALS
from surefoot.launch.holds import Holds
from surefoot.launch.layout import Layout
from surefoot.launch.output import forgive_failed_writes, say
from surefoot.launch.preload import preload_torch
from surefoot.launch.program import Program
from surefoot.launch.rank import Rank
from surefoot.launch.source import why_cold


def supervise(program: Program, layout: Layout, *, cold: bool = False) -> int:
    """Run a program to its end, and return the exit status of the whole."""
    # A cluster's operator may set RANK for each node, which then needs a launcher of its own.
    one_of_several = "RANK" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    if "TORCHELASTIC_RUN_ID" in os.environ or (one_of_several and layout.most_nodes == 1):
        raise SurefootError(
            "`surefoot run` and --nproc start the processes themselves. Use one launcher: under "
            "torchrun, leave them out. For several nodes, pass --nnodes and --rdzv-endpoint."
        )
    if layout.most_nodes > 1 and layout.endpoint is None:
        raise SurefootError(
            "Several nodes need a place to meet. Give each the same --rdzv-endpoint HOST:PORT, "
            "where HOST is one of them."
        )
    if layout.nproc > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "1")  # as torchrun does
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    forgive_failed_writes()
    # On a Mac, no fork can use Metal once its parent has asked whether there is any.
    cold = cold or sys.platform == "darwin"
    reason = None if cold else why_cold(program)
    if warm := not (cold or reason):
        preload_torch()
    # No `with` or `try` may be open here: each rank's `SystemExit` passes through this frame.
    ranks: list[Rank] = []
    for _ in range(layout.nproc):
        ranks.append(Rank(program, ranks, warm=warm))
    return _run_agent(ranks, program, layout, reason)


def _run_agent(ranks: list[Rank], program: Program, layout: Layout, why_cold: str | None) -> int:
    from torch.distributed import DistError
    from torch.distributed.elastic.rendezvous import RendezvousError, RendezvousTimeoutError

    from surefoot.launch.agent import Agent, Ended
    from surefoot.launch.nodes import OneNode, SeveralNodes, unreachable

    if why_cold:
        say(f"Restarts are cold, as {why_cold}. Set it before the command to make them warm.")
    logging.disable(logging.ERROR)  # the agent's account of a deliberate stop reads as a crash
    with ExitStack() as stack:
        try:
            nodes = OneNode()
            # A container's first process gets no signal that it does not handle.
            if os.getpid() == 1:
                signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            if layout.endpoint is not None and layout.most_nodes > 1:
                say(f"Meeting the other nodes at {layout.endpoint}.")
                nodes = SeveralNodes(layout, program.identity())
            stack.callback(nodes.shutdown)
            holds = Holds(nodes.job)
            stack.callback(holds.close)
            for rank in ranks:
                stack.callback(rank.close)
            agent = Agent(ranks, nodes, layout, holds)
            for number in STOP_SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP:  # nohup
                    signal.signal(number, agent.forward)
                    stack.callback(signal.signal, number, signal.SIG_IGN)
            agent.run()
            raise RendezvousError  # the host has closed the meeting, and has not said why
        except Ended as ended:
            status = nodes.status = ended.args[0]
        except RendezvousTimeoutError:
            raise TrainingError(
                f"Fewer than {layout.least_nodes} nodes came to {layout.endpoint} in time. Start "
                "the same command on each, or lower the minimum in --nnodes."
            ) from None
        except (DistError, RendezvousError):
            raise TrainingError(unreachable(layout.endpoint)) from None
    if status == 128 + signal.SIGUSR1 and nodes.rank == 0 and slurm.is_batch_job():
        say("Putting the job back in Slurm's queue.")
        try:
            slurm.requeue()
        except SurefootError as error:
            say(f"{error} Submit the job again to go on.")
    return status
