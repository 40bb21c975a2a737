"""moto's S3 server on loopback, behind a relay that can drop out in the middle of a request."""

import contextlib
import logging
import multiprocessing
import os
import select
import socket
import threading
import time

from support.processes import Child

BUCKET = "runs"


class S3:
    def __init__(self):
        self._server = socket.create_server(("127.0.0.1", 0))
        self._relay = socket.create_server(("127.0.0.1", 0))
        self.endpoint = f"http://127.0.0.1:{self._relay.getsockname()[1]}"
        # Bytes to accept before an outage (0: none is planned), its length, and when it ends.
        self._allowance, self._seconds, self._until, self._dropped = (
            multiprocessing.RawValue("d", 0) for _ in range(4)
        )
        self._child = Child(self._serve, os.getpid())

    def environment(self):
        """Points a client here, and keeps it from looking for credentials anywhere else."""
        return {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",  # so that it is surefoot that retries
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def plan_outage(self, *, after_bytes, seconds):
        self._dropped.value = 0
        self._seconds.value, self._allowance.value = seconds, after_bytes

    def end_outage(self):
        self._allowance.value = self._until.value = 0

    @property
    def dropped(self):
        """Connections cut since the outage was planned."""
        return int(self._dropped.value)

    def close(self):
        self._child.kill()
        self._server.close()
        self._relay.close()

    def _serve(self, parent):
        os.environ.update(self.environment())
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.CRITICAL)
        app = create_backend_app("s3")
        app.test_client().put(f"/{BUCKET}")
        server = make_server("127.0.0.1", 0, app, threaded=True, fd=self._server.fileno())
        threading.Thread(target=server.serve_forever, daemon=True).start()
        while os.getppid() == parent:
            if select.select([self._relay], [], [], 1)[0]:
                client, _ = self._relay.accept()
                threading.Thread(target=self._forward, args=(client,), daemon=True).start()

    def _forward(self, client):
        upstream = socket.create_connection(self._server.getsockname())
        with client, upstream, contextlib.suppress(OSError):
            while True:
                source = select.select([client, upstream], [], [])[0][0]
                data = source.recv(1 << 18)
                if not data or (source is client and self._is_down(len(data))):
                    return
                (upstream if source is client else client).sendall(data)

    def _is_down(self, size):
        if self._allowance.value:
            self._allowance.value = max(0, self._allowance.value - size)
            if not self._allowance.value:
                self._until.value = time.monotonic() + self._seconds.value
        down = time.monotonic() < self._until.value
        self._dropped.value += down
        return down
