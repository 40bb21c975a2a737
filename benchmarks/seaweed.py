"""A real S3 server on loopback: SeaweedFS's `weed`, which must be on the PATH."""

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

BUCKET = "runs"
_SERVICES = ("master", "volume", "filer", "s3")


@contextlib.contextmanager
def serving(folder: Path) -> Iterator[None]:
    """Serve one bucket from this folder, and point this process's S3 clients at it alone."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(8)]
        free = (each.getsockname()[1] for each in sockets)
        ports = {f"{name}.port{kind}": next(free) for name in _SERVICES for kind in ("", ".grpc")}
    keys = {"accessKey": "dummy", "secretKey": "dummy"}
    user = {"name": "dummy", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    command = [
        *("weed", "server", "-s3", "-dir=.", "-s3.config=s3.json", "-s3.port.iceberg=0"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
        *("-volume.max=100", "-volume.minFreeSpace=0", "-master.volumeSizeLimitMB=1024"),
        *("-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    before = os.environ.copy()
    with open(folder / "weed.log", "w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        os.environ.update(_environment(f"http://127.0.0.1:{ports['s3.port']}"))
        _make_bucket(server, folder)
        yield
    finally:
        server.kill()
        server.wait()
        os.environ.clear()
        os.environ.update(before)


def _environment(endpoint: str) -> dict[str, str]:
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }


def _make_bucket(server: subprocess.Popen[bytes], folder: Path) -> None:
    """Wait until the server stores an object. The client is one that a fork does not mind."""
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError
    from botocore.session import Session

    client = Session().create_client("s3", config=Config(retries={"max_attempts": 0}))
    deadline = time.monotonic() + 180
    while server.poll() is None and time.monotonic() < deadline:
        with contextlib.suppress(BotoCoreError, ClientError):
            client.create_bucket(Bucket=BUCKET)
        with contextlib.suppress(BotoCoreError, ClientError):
            client.put_object(Bucket=BUCKET, Key="ready", Body=bytes(1 << 20))
            return
        time.sleep(0.2)
    raise RuntimeError(f"weed did not start:\n{(folder / 'weed.log').read_text()[-2000:]}")
