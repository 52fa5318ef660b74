"""The two sums of a mean: what it divides by, which the gradient needs first, and the losses."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import int64

from convfy._kernels.cpu.runtime.compiling import compiled, unchecked, writes
from convfy._kernels.cpu.runtime.memory import (
    ADDRESS,
    address_of,
    advance,
    load,
    pointer_at,
    vectors,
)
from convfy._kernels.cpu.runtime.simd import full, lane, lanes, sum_of_lanes

# Each lane adds up this many float32 numbers before their sum goes on in float64.
_VECTORS_IN_A_SUM = 32


def count_rows(labels: np.ndarray, ignore_index: int | None, weights: np.ndarray | None) -> float:
    """Return how many rows are not ignored, or for int64 indices the sum of their class weights."""
    if ignore_index is None:
        return int(labels.size // (labels.shape[1] if labels.ndim > 1 else 1))
    if labels.ndim > 1:
        suspects = labels[:, 0] == ignore_index
        if not suspects.any():
            return int(suspects.size)
        return int(np.count_nonzero((labels != ignore_index).any(axis=1)))
    if weights is None:
        return _compiled_count()(labels, len(labels), ignore_index)
    return _compiled_weights(weights.dtype)(labels, len(labels), ignore_index, weights)


def scaled_sum(values: np.ndarray, scale: float) -> np.ndarray:
    """Return `scale` times the sum of a contiguous vector, as an array without axes."""
    return np.array(scale * _compiled_sum(values.dtype)(values), values.dtype)


@cache
def _compiled_count() -> Callable[..., float]:
    return unchecked(compiled(_count, (ADDRESS, int64, int64), _count))


@cache
def _compiled_weights(dtype: np.dtype) -> Callable[..., float]:
    return unchecked(compiled(_weights, (ADDRESS, int64, int64, writes(dtype, 1)), _weights))


@cache
def _compiled_sum(dtype: np.dtype) -> Callable[..., float]:
    return unchecked(compiled(_sum, (writes(dtype, 1),), _sum))


def _count(address: int, rows: int, ignored: int) -> int:
    labels, count = pointer_at(address, np.int64), 0
    for row in range(rows):
        count += labels[row] != ignored
    return count


def _weights(address: int, rows: int, ignored: int, weights: Any) -> float:
    labels, total = pointer_at(address, np.int64), 0.0
    for row in range(rows):
        label = labels[row]
        total += weights[label] if label != ignored and 0 <= label < len(weights) else 0.0
    return total


def _sum(values: Any) -> float:
    zero, step, total = full(vectors(values), 0.0), lanes(vectors(values)), 0.0
    numbers = pointer_at(address_of(values), values)
    for start in range(0, len(values), step * _VECTORS_IN_A_SUM):
        part = zero
        for row in range(start, min(start + step * _VECTORS_IN_A_SUM, len(values)), step):
            part += load(advance(numbers, row), len(values) - row, zero)
        total += lane(sum_of_lanes(part), 0)
    return total
