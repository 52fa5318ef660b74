"""The types of vectors and pointers, for annotations. Numba infers its own."""

from collections.abc import MutableSequence
from typing import Protocol, TypeAlias


class Mask(Protocol):
    """A truth value for each lane."""

    def __invert__(self) -> "Mask": ...
    def __and__(self, other: "Mask") -> "Mask": ...
    def __or__(self, other: "Mask") -> "Mask": ...


class _Operators(Protocol):
    def __neg__(self) -> "Vector": ...
    def __add__(self, other: "Vector | float") -> "Vector": ...
    def __lt__(self, other: "Vector | float") -> Mask: ...
    def __eq__(self, other: "Vector | float") -> Mask: ...  # type: ignore[override]


class Vector(_Operators):
    """A number for each lane."""

    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _Operators.__add__
    __truediv__ = __rtruediv__ = _Operators.__add__
    __le__ = __gt__ = __ge__ = _Operators.__lt__


Vectors: TypeAlias = MutableSequence[Vector]
Scalars: TypeAlias = MutableSequence[float]
"""Pointers. They can only be indexed, and nothing checks their bounds."""
