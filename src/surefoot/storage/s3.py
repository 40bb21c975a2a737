"""What S3 can do beyond fsspec's common calls: parts in parallel, and conditional writes."""

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any

from surefoot.errors import need
from surefoot.storage import transfer
from surefoot.storage.layout import CHECKPOINTS
from surefoot.storage.remote import RemoteStore
from surefoot.storage.store import MISSING, Content, require_modest

_CONDITION_FAILED = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey")
_UNKNOWN_CONDITION = ("NotImplemented", "InvalidArgument", "InvalidRequest")


class S3Store(RemoteStore):
    conditional = True

    def _connect(self) -> Any:
        need("s3fs", "s3")
        return super()._connect()

    def _call(self, method: str, name: str, **arguments: Any) -> Any:
        bucket, _, key = self._key(name).partition("/")
        return self._fs.call_s3(method, Bucket=bucket, Key=key, **arguments)

    def read(self, name: str) -> bytes:
        return self.read_version(name)[0]

    def read_version(self, name: str) -> tuple[bytes, str | None]:
        from fsspec.asyn import sync

        async def content(answer: dict[str, Any]) -> bytes:
            async with answer["Body"]:
                require_modest(answer["ContentLength"])
                return await answer["Body"].read()

        def get() -> tuple[bytes, str | None]:
            answer = self._call("get_object", name)
            return sync(self._fs.loop, content, answer), answer.get("ETag")

        self._require_listed(name)
        return self._try(get)

    def _fetch(self, key: str, start: int, stop: int) -> bytes:
        try:
            return super()._fetch(key, start, stop)
        except OSError as error:
            if _code(error) != "InvalidRange":
                raise
            return b""  # as a file does when it is read past its end

    def put_if(self, name: str, data: bytes, version: str | None) -> bool:
        def put() -> bool:
            condition = {"IfMatch": version} if version else {"IfNoneMatch": "*"}
            try:
                self._call("put_object", name, Body=data, **condition)
            except OSError as error:
                if _code(error) in _CONDITION_FAILED:
                    return False
                if _code(error) not in _UNKNOWN_CONDITION:
                    raise
                self.put(name, data)
            return True

        return self._try(put, writing=True)

    def _upload(self, name: str, content: Content, size: int) -> None:
        if size <= transfer.PART_BYTES:
            self._fs.pipe_file(self._key(name), b"".join(content()))
            return
        upload = self._call("create_multipart_upload", name)["UploadId"]

        def call(method: str, **arguments: Any) -> Any:
            return self._try(
                lambda: self._call(method, name, UploadId=upload, **arguments), writing=True
            )

        def send(numbered: tuple[int, bytes]) -> dict[str, Any]:
            number, part = numbered
            tag = call("upload_part", PartNumber=number, Body=part)["ETag"]
            return {"PartNumber": number, "ETag": tag}

        # Cloudflare R2 refuses parts of different sizes.
        each = transfer.part_bytes(size)
        parts = enumerate(transfer.equal_parts(content(), each), start=1)
        try:
            sent = list(transfer.in_parallel(send, parts))
            call("complete_multipart_upload", MultipartUpload={"Parts": sent})
        except FileNotFoundError as error:
            if _code(error) != "NoSuchUpload":
                raise
            # It was completed and the answer was lost, or it expired. This starts it again.
            raise ConnectionError("the store no longer knows the upload") from error
        except Exception:
            with contextlib.suppress(Exception):
                self._call("abort_multipart_upload", name, UploadId=upload)
            raise

    def _in_folder(self, name: str, write: Callable[[], object]) -> None:
        write()  # S3 has no folders, and making one would create a mistyped bucket

    def _delete_folder(self, name: str) -> None:
        """AWS has none. SeaweedFS goes on listing an empty one, which would pass for a step."""
        bucket, _, key = self._key(name).partition("/")
        delete = partial(self._fs.call_s3, "delete_object", Bucket=bucket, Key=f"{key}/")
        with contextlib.suppress(*MISSING):
            self._try(delete, writing=True)

    def sweep(self) -> None:
        """S3 also keeps, and bills for, the parts of an upload whose job was killed."""
        super().sweep()
        bucket, _, prefix = self._key(CHECKPOINTS).partition("/")
        with contextlib.suppress(Exception):  # it takes permissions that a job may well lack
            found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=prefix + "/")
            for upload in found.get("Uploads", []):
                self._fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])


def _code(error: OSError) -> str | None:
    """S3's name for an error that s3fs has turned into an OSError."""
    cause: BaseException | None = error
    while cause is not None and not hasattr(cause, "response"):
        cause = cause.__cause__
    return (getattr(cause, "response", None) or {}).get("Error", {}).get("Code")
