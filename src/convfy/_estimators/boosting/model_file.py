"""What a model file holds beside its trees, its checksum, and writing it. See docs/boosting.md."""

import errno
import hashlib
import json
import os
import re
import secrets
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from convfy._serialization import deserialize, serialize

FORMAT_VERSION = 2


class OtherFileError(ValueError):
    """A model file is whole, but this version of `load_model` cannot use it."""


def dumps(state: dict[str, Any]) -> str:
    """Write the state of a model, or raise TypeError for a part that JSON cannot hold."""
    try:
        plain = serialize(state)
    except TypeError as error:
        raise TypeError(f"{error}; pickle this model instead") from error
    return json.dumps({"format": FORMAT_VERSION, "checksum": BLANK, "state": plain})


def loads(text: str | None) -> dict[str, Any]:
    """Return the state that `dumps` wrote, in this format or an earlier one."""
    if text is None:
        raise OtherFileError("this model file was not written by BoostedClassifier.save_model")
    stored = json.loads(text)
    if stored["format"] > FORMAT_VERSION:
        raise OtherFileError(
            f"this model file has format version {stored['format']}, and this convfy reads "
            f"up to version {FORMAT_VERSION}: upgrade convfy"
        )
    state: dict[str, Any] = deserialize(stored["state"])
    return state


_MARK = b"convfy-sha256-"
_FIELD = re.compile(_MARK + rb"([0-9a-f]{64})")

BLANK = _MARK.decode() + "0" * 64
"""The text that holds the checksum's place. No format needs to escape it."""


def with_checksum(content: bytes) -> bytes:
    """Return the file with its SHA-256 in place of the zeros of `BLANK`."""
    digest = hashlib.sha256(content).hexdigest().encode()
    return content.replace(BLANK.encode(), _MARK + digest, 1)


def verify_checksum(content: bytes) -> bool:
    """Tell whether the file has a checksum, and raise ValueError if that is wrong."""
    if _FIELD.search(content) is None:
        return False
    if with_checksum(_FIELD.sub(BLANK.encode(), content, 1)) != content:
        raise ValueError("its checksum is wrong")
    return True


def replace_file(path: Path, pieces: Iterable[bytes]) -> None:
    """Write `pieces` to `path`. If that fails, whatever was there stays whole.

    As with a plain write, a link is followed, and a file keeps its permissions.
    """
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        with path.open("wb") as stream:
            stream.writelines(pieces)
        return
    target = path.resolve()
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    partial = target.with_name(f".convfy-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                _copy_permissions(target.stat(), partial)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())  # some file systems report a full disk only now
        partial.replace(target)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(status: os.stat_result, path: Path) -> None:
    if os.name == "posix":
        with suppress(PermissionError):  # users may set a group of theirs, and only root an owner
            os.chown(path, -1, status.st_gid)
            os.chown(path, status.st_uid, -1)
    path.chmod(stat.S_IMODE(status.st_mode))
