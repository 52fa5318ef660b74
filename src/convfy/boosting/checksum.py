"""A checksum inside a model file, which is verified before a library reads the file."""

import hashlib
import re

_MARK = b"convfy-sha256-"
_FIELD = re.compile(_MARK + rb"([0-9a-f]{64})")

BLANK = _MARK.decode() + "0" * 64
"""The text that holds the checksum's place. No format needs to escape it."""


def sealed(content: bytes) -> bytes:
    """Return the file with its SHA-256 in place of the zeros of `BLANK`."""
    digest = hashlib.sha256(content).hexdigest().encode()
    return content.replace(BLANK.encode(), _MARK + digest, 1)


def verify(content: bytes) -> bool:
    """Tell whether the file has a checksum, and raise ValueError if that is wrong."""
    if _FIELD.search(content) is None:
        return False
    if sealed(_FIELD.sub(BLANK.encode(), content, 1)) != content:
        raise ValueError("its checksum is wrong")
    return True
