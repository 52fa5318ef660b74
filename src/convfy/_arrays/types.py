"""The types of arrays, for annotations."""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy.typing as npt


class _Operators(Protocol):
    shape: tuple[int, ...]
    ndim: int
    dtype: Any

    def __array__(self) -> npt.NDArray[Any]: ...
    def __float__(self) -> float: ...
    def __int__(self) -> int: ...
    def __neg__(self) -> "Array": ...
    def __add__(self, other: "Array | float", /) -> "Array": ...
    def __getitem__(self, key: object, /) -> "Array": ...
    def reshape(self, shape: tuple[int, ...], /) -> "Array": ...


class _OtherArray(_Operators):
    """What code for all libraries may use of a tensor or a JAX array.

    It is no protocol, since mypy takes minutes to match NumPy's overloads with one of this size.
    """

    T: "Array"
    __invert__ = _Operators.__neg__
    __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __matmul__ = _Operators.__add__
    __truediv__ = __rtruediv__ = __pow__ = __rpow__ = __mod__ = __rshift__ = _Operators.__add__
    __and__ = __or__ = __lt__ = __le__ = __gt__ = __ge__ = _Operators.__add__
    __eq__ = __ne__ = _Operators.__add__  # type: ignore[assignment]


Array: TypeAlias = npt.NDArray[Any] | _OtherArray
"""A NumPy, torch or JAX array, in code that must work for all three."""


class Namespace(Protocol):
    """An array API namespace. Its functions return arrays, but for those listed."""

    inf: float
    nan: float
    float32: Any
    float64: Any
    linalg: "Namespace"
    finfo: Callable[..., Any]
    isdtype: Callable[..., bool]
    nonzero: Callable[..., tuple[Array, ...]]
    unstack: Callable[..., tuple[Array, ...]]

    def __getattr__(self, name: str) -> Callable[..., Array]: ...


ArrayLike: TypeAlias = npt.ArrayLike
"""What the public functions take: an array of any library, a list, a number or a table."""

SameArray: TypeAlias = Any
"""An array of the library that the caller uses. It stands where arrays pass between code for all
libraries and code for one, which may then use that library's own methods."""
