"""Reading the UBJSON that XGBoost writes. Its own reader runs past the end of a cut file."""

import io
from typing import Any

import numpy as np

_NUMBERS = {b"i": "i1", b"U": "u1", b"I": ">i2", b"l": ">i4", b"L": ">i8", b"d": ">f4", b"D": ">f8"}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(content: bytes) -> Any:
    """Return the document as `json.loads` would, or raise ValueError."""
    return _Reader(content).value()


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._stream, self._size = io.BytesIO(content), len(content)

    def value(self) -> Any:
        marker = self._take(1)
        if marker == b"{":
            items = {}
            while not self._skip(b"}"):
                key = self._text()
                items[key] = self.value()
            return items
        if marker == b"[":
            kind = self._take(1) if self._skip(b"$") else None
            if not self._skip(b"#"):
                raise ValueError("an array has no length")
            count = self._length()
            return self._numbers(kind, count) if kind else [self.value() for _ in range(count)]
        if marker == b"S":
            return self._text()
        return _CONSTANTS[marker] if marker in _CONSTANTS else self._numbers(marker, 1)[0]

    def _text(self) -> str:
        return self._take(self._length()).decode()

    def _length(self) -> int:
        if not self._skip(b"L") or (length := int(self._numbers(b"L", 1)[0])) < 0:
            raise ValueError(f"there is no length at byte {self._stream.tell()}")
        return length

    def _numbers(self, marker: bytes, count: int) -> list[Any]:
        if marker not in _NUMBERS:
            raise ValueError(f"there is no value at byte {self._stream.tell()}")
        dtype = np.dtype(_NUMBERS[marker])
        return list(np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist())

    def _skip(self, marker: bytes) -> bool:
        if not (is_next := self._take(1) == marker):
            self._stream.seek(-1, io.SEEK_CUR)
        return is_next

    def _take(self, count: int) -> bytes:
        if count > self._size - self._stream.tell():
            raise ValueError("it ends too early")
        return self._stream.read(count)
