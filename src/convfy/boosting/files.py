"""Replacing a file in one step."""

import errno
import os
import secrets
import stat
from contextlib import suppress
from pathlib import Path


def replace_file(path: Path, content: bytes) -> None:
    """Write `content` to `path`. If that fails, whatever was there stays whole.

    As with a plain write, a link is followed, and a file keeps its permissions.
    """
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(content)
        return
    target = path.resolve()
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    partial = target.with_name(f".convfy-{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                _copy_permissions(target.stat(), partial)
            file.write(content)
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
