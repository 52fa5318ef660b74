"""The part of the array API standard that the solvers use, for symbolic arrays."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from convfy._arrays.onnx.array import (
    RowCount,
    Symbolic,
    astype,
    constant,
    elementwise,
    example_of,
    record,
)
from convfy._arrays.types import SameArray

inf, nan, float32, float64 = np.inf, np.nan, np.float32, np.float64
finfo, isdtype = np.finfo, np.isdtype

abs = partial(elementwise, "Abs", np.abs)
exp = partial(elementwise, "Exp", np.exp)
log = partial(elementwise, "Log", np.log)
sqrt = partial(elementwise, "Sqrt", np.sqrt)
floor = partial(elementwise, "Floor", np.floor)
isnan = partial(elementwise, "IsNaN", np.isnan)
maximum = partial(elementwise, "Max", np.maximum)
minimum = partial(elementwise, "Min", np.minimum)


def __getattr__(name: str) -> Any:
    if not hasattr(np, name) or name.startswith("_"):
        raise AttributeError(name)
    raise NotImplementedError(f"the array function {name} cannot be exported to ONNX")


def isfinite(array: Symbolic) -> Symbolic:
    return abs(array) < inf


def log1p(array: Symbolic) -> Symbolic:
    return log(1 + array)


def logaddexp(left: Symbolic, right: Symbolic) -> Symbolic:
    larger = maximum(left, right)
    return where(larger == -inf, larger, larger + log1p(exp(-abs(left - right))))


def clip(array: Symbolic, low: float, high: float) -> Symbolic:
    return where(array < low, low, where(array > high, high, array))


def where(mask: Symbolic, chosen: Any, other: Any) -> Symbolic:
    example = np.where(*map(example_of, (mask, chosen, other)))
    if example.dtype == bool:  # ONNX Runtime has no such kernel
        return (mask & chosen) | (~mask & other)
    inputs = [mask, constant(chosen, example.dtype), constant(other, example.dtype)]
    return record("Where", inputs, example)


def arange(count: int, device: None = None) -> Symbolic:
    return constant(np.arange(count))


def row_count(array: Symbolic) -> Symbolic:
    """Return the length of the first axis, in an array of length 1."""
    return record("Shape", [array], np.zeros(1, np.int64), end=1)


def broadcast_to(array: Symbolic, shape: tuple[int, ...]) -> Symbolic:
    example = np.broadcast_to(array.value.example, shape)
    lengths: Any = np.array(shape, np.int64)
    if not array.value.is_constant and array.ndim == len(shape):
        lengths[0] = 1  # it has its rows already
    elif shape and isinstance(shape[0], RowCount):
        lengths = record("Concat", [row_count(shape[0].array), lengths[1:]], lengths, axis=0)
    return record("Expand", [array, lengths], example)


def zeros(shape: tuple[int, ...], dtype: Any, device: None = None) -> Symbolic:
    return broadcast_to(constant(0, dtype), shape)


def full_like(array: Symbolic, fill: float) -> Symbolic:
    return broadcast_to(constant(fill, array.dtype), array.shape)


zeros_like = partial(full_like, fill=0)
ones_like = partial(full_like, fill=1)


def concat(arrays: Sequence[Symbolic], axis: int) -> Symbolic:
    example = np.concatenate([example_of(it) for it in arrays], axis)
    return record("Concat", [astype(it, example.dtype) for it in arrays], example, axis=axis)


def stack(arrays: Sequence[Symbolic], axis: int) -> Symbolic:
    return concat([it.reshape(np.expand_dims(example_of(it), axis).shape) for it in arrays], axis)


def matrix_transpose(array: Symbolic) -> Symbolic:
    order = [*range(array.ndim - 2), array.ndim - 1, array.ndim - 2]
    return record("Transpose", [array], array.value.example.mT, perm=order)


def cumulative_sum(array: Symbolic, axis: int) -> Symbolic:
    return record("CumSum", [array, axis], np.cumsum(array.value.example, axis))


def _reduce(
    operator: str,
    function: Callable[..., Any],
    array: Symbolic,
    axis: int | tuple[int, ...] | None = None,
    keepdims: bool = False,
) -> Symbolic:
    example = function(array.value.example, axis=axis, keepdims=keepdims)
    # With a negative axis, ONNX Runtime reduces nothing in a batch of no rows.
    axes = np.arange(array.ndim)[slice(None) if axis is None else np.ravel(axis)]
    return record(operator, [astype(array, example.dtype), axes], example, keepdims=int(keepdims))


sum = partial(_reduce, "ReduceSum", np.sum)
max = partial(_reduce, "ReduceMax", np.max)
min = partial(_reduce, "ReduceMin", np.min)


def any(mask: Symbolic, axis: int | tuple[int, ...] | None = None) -> SameArray:
    return sum(mask, axis) > 0


def all(mask: Symbolic, axis: int | None = None) -> Symbolic:
    return sum(~mask, axis) == 0


def argmax(array: Symbolic, axis: int) -> Symbolic:
    example = np.argmax(array.value.example, axis)
    return record("ArgMax", [array], example, axis=axis % array.ndim, keepdims=0)


def argmin(array: Symbolic, axis: int) -> Symbolic:
    return argmax(-array, axis)
