"""A call of a CPU kernel as NumPy arrays, and how to take some of its rows and put them back."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from convfy._arrays import pad_slots
from convfy._arrays.threads import Threads
from convfy._kernels.target import Target
from convfy.tasks._row_costs import RowCosts

FLOAT32, FLOAT64, INT64 = map(np.dtype, ("f4", "f8", "i8"))
BFLOAT16 = np.dtype("i2")
"""NumPy has no bfloat16, so such an array holds its bits. Only `as_floats` may convert it."""

Output: TypeAlias = Literal["loss", "mean", "probabilities", "logits", "decision", "mixture"]
"""What a request asks for. Its results are a list of arrays: for "loss" each row's loss and any
gradient, for "mean" the conjugate and the mean, for "mixture" what `Solver.search` finds, and
otherwise the one array."""


class Request(NamedTuple):
    output: Output
    scores: np.ndarray
    """(N, C) or (N, C, L), of a float type or `BFLOAT16`."""
    target: Target
    threads: Threads
    score_scale: float = 1.0
    with_gradient: bool = False
    averages: bool = False
    """Whether the gradient is that of the mean loss, and not of the sum."""
    in_place: bool = False
    """Whether the gradient of a solved row may overwrite its scores."""

    def for_rows(self, rows: np.ndarray, dtype: np.dtype) -> "Request":
        """Return the request for some of the rows, with their scaled scores in `dtype`.

        Its gradient is that of their sum, in those scores and in an array of its own.
        """
        labels, costs = self.target.labels, self.target.costs
        if isinstance(costs, RowCosts):
            costs = RowCosts(*(part[rows] for part in costs))
        elif costs is not None:
            costs = costs[rows]
        if labels is not None:
            labels = labels[_places(labels, rows)]
        scores = as_floats(self.scores[_places(self.scores, rows)], dtype)
        with np.errstate(over="ignore"):  # a type's lowest number is a mask, as -inf is
            scores = scores * self.score_scale
        target = self.target._replace(labels=labels, costs=costs)
        return Request(self.output, scores, target, self.threads, 1.0, self.with_gradient)


def as_floats(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Return the numbers of `array` as a contiguous array of a float type."""
    if array.dtype == BFLOAT16:
        array = (array.astype(np.int32) << 16).view(FLOAT32)
    return np.ascontiguousarray(array, dtype)


def with_rows(result: np.ndarray, rows: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Write `part` to some rows of `result`, and return it."""
    if result.dtype == BFLOAT16:
        # bfloat16 is the upper half of float32, rounded to the nearest and at a tie to even.
        bits = part.astype(FLOAT32).view(np.int32)
        part = (bits + (0x7FFF + (bits >> 16 & 1))) >> 16
    result[_places(result, rows)] = part
    return result


def with_mixture_rows(result: np.ndarray, rows: np.ndarray, part: np.ndarray) -> np.ndarray:
    """Like `with_rows`, where the two may have different numbers of slots."""
    if result.shape[1:] == part.shape[1:]:
        result[rows] = part
        return result
    slots = max(result.shape[1], part.shape[1])
    widened = np.asarray(pad_slots(result, slots))
    widened[rows] = pad_slots(part, slots)
    return widened


def _places(array: np.ndarray, rows: np.ndarray) -> Any:
    """Return the index of some rows in an (N, C) or (N, C, L) array."""
    if array.ndim < 3:
        return rows
    return rows // array.shape[2], slice(None), rows % array.shape[2]
