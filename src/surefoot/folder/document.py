"""JSON files that carry a format version and their own checksum."""

import json
from typing import Any

from surefoot.errors import StorageError, SurefootError
from surefoot.folder.migrate import migrate
from surefoot.storage.content import MAX_BYTES, Invalid, checksum, parse_json

FORMAT = 2


def _compact(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def dump(content: dict[str, Any], name: str, *, readable: bool = False) -> bytes:
    """The checksum covers the values, not their spelling, so reformatting a file is harmless."""
    content = {"format": FORMAT} | {
        key: value for key, value in content.items() if key not in ("format", "checksum")
    }
    try:
        if readable:
            # Parsed back first: keys such as 1 and "1" are one key to a reader.
            content = json.loads(_compact(content))
        body = _compact(content)
    except (TypeError, ValueError) as error:
        raise SurefootError(
            f"{name} cannot be written: {error}. Use only strings, finite numbers, booleans, "
            "None, lists and dicts."
        ) from error
    if readable:
        data = json.dumps(content | {"checksum": checksum(body)}, indent=2).encode() + b"\n"
    else:
        data = b'%s,"checksum":"%s"}' % (body[:-1], checksum(body).encode())
    if len(data) > MAX_BYTES:
        raise SurefootError(
            f"{name} would take {len(data):,} bytes, and the limit is {MAX_BYTES:,}. "
            "Keep large values in tensors or arrays, not in lists."
        )
    return data


def load(data: bytes, where: str, *, editable: bool = False) -> dict[str, Any]:
    """The checked content, in today's format.

    An `editable` file is also accepted with its checksum taken out.
    """
    content = parse_json(data)
    if not isinstance(content, dict):
        raise Invalid("it is not a JSON object")
    stored = content.pop("checksum", None)
    version = content.get("format")
    if type(version) is not int or version < 1:
        raise Invalid("it has no format version")
    try:
        intact = stored == checksum(_compact(content))
        flipped = version > FORMAT and any(
            stored == checksum(_compact(content | {"format": known}))
            for known in range(1, FORMAT + 1)
            if (version ^ known).bit_count() == 1
        )
    except RecursionError:
        raise Invalid("it is nested too deeply") from None
    if version > FORMAT:
        if flipped:
            raise Invalid("a bit of its format version has changed")
        raise StorageError(
            f"{where} has format {version}, and this surefoot reads format {FORMAT}. "
            "Upgrade surefoot to open it."
        )
    if not intact and not (editable and stored is None):
        raise Invalid("its checksum does not match")
    return content if version == FORMAT else migrate(content) | {"format": FORMAT}
