"""torchft's entry in `kills`: a lighthouse, and two replicas that are started again when they die.

A survivor trains on alone with half the batch, so progress is counted in whole batches.
Run as a module, this file is the launcher, and its arguments are a replica's.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from datetime import timedelta

import torch.distributed as dist
import torchft
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from torchft.coordination import LighthouseServer

from benchmarks.workloads import Workload

REPLICAS = 2
# With the defaults, a survivor waits five seconds for the dead.
_LIGHTHOUSE = {"join_timeout_ms": 100, "quorum_tick_ms": 10, "heartbeat_timeout_ms": 500}
_TIMEOUT = timedelta(seconds=5)


def launch(arguments: list[str]) -> None:
    lighthouse = LighthouseServer(bind="127.0.0.1:29510", min_replicas=1, **_LIGHTHOUSE)

    def start(rank: int) -> subprocess.Popen[bytes]:
        given = {"RANK": str(rank), "TORCHFT_LIGHTHOUSE": "http://127.0.0.1:29510"}
        return subprocess.Popen([sys.executable, *arguments], env=os.environ | given)

    replicas = [start(rank) for rank in range(REPLICAS)]
    while all((each.poll() or 0) <= 0 for each in replicas):  # until one fails by itself
        for rank, each in enumerate(replicas):
            if each.poll() is not None:
                replicas[rank] = start(rank)
        time.sleep(0.02)
    for each in replicas:
        each.kill()
    lighthouse.shutdown()


def train(workload: Workload, began: Callable[[float], None]) -> None:
    """The first replica that took part in a step tells `began` the batches so far."""
    model, optimizer = workload.build()

    def load(state: dict) -> None:
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(_TIMEOUT),
        load,
        lambda: {"model": model.state_dict(), "optimizer": optimizer.state_dict()},
        min_replica_size=1,
        timeout=_TIMEOUT,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=store.port,
        replica_id=f"replica{os.environ['RANK']}",
        hostname="127.0.0.1",
    )
    committing = torchft.Optimizer(manager, optimizer)
    while True:
        for batch in workload.loader():
            committing.zero_grad()
            workload.loss(model, batch).backward()
            # Its DistributedDataParallel fails an assertion in the survivor when a peer dies.
            gradients = [parameter.grad for parameter in model.parameters()]
            flat = parameters_to_vector(gradients)
            manager.allreduce(flat).wait()
            vector_to_parameters(flat, gradients)
            clip_grad_norm_(model.parameters(), workload.clip_norm or 1.0)
            committing.step()
            if manager.participating_rank() == 0:
                began(manager.batches_committed() / REPLICAS)


if __name__ == "__main__":
    launch(sys.argv[1:])
