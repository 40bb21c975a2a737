"""The real torchrun command, in a fork whose workers are forks too, so that none imports torch."""

import os
import socket
import sys

import torch.distributed as dist
import torch.distributed.run

from support.processes import Child


class Torchrun(Child):
    """Runs `work()` in each worker. `hosts` is the port of the store, if this agent holds it."""

    def __init__(self, log, work, *options, hosts=None, env=None):
        self.log = log
        super().__init__(self._main, work, [str(each) for each in options], hosts, env or {})

    def _main(self, work, options, hosts, env):
        os.environ.update(env)
        log = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        sys.stdout = sys.stderr = open(2, "w", buffering=1, closefd=False)  # noqa: SIM115
        if hosts:
            # torchrun would listen on every interface. It shares a server that is there already.
            listener = socket.create_server(("127.0.0.1", hosts)).detach()
            self._store = dist.TCPStore(
                "127.0.0.1", hosts, is_master=True, multi_tenant=True, master_listen_fd=listener
            )
        torch.distributed.run.run_script_path = lambda *_: work()
        forked = ["--start-method=fork", "--local-addr=127.0.0.1", "--run-path", "script"]
        torch.distributed.run.main([*options, *forked])

    def ok(self):
        assert self.wait() == 0, self.log.read_text()
