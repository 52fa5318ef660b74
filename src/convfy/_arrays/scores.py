"""Checking scores, telling which are masks, and joining their batch axes."""

import math

from convfy._arrays import backend_of, cast
from convfy._arrays.types import Array, SameArray

MASKED_BELOW = -9000.0
"""People mask with -inf, a type's lowest number, -1e9 or -1e4, and often add that to a score.
Most losses treat all of them alike unasked, since the probability is 0. Those that count the
entries of a row, as NDCG and label smoothing do, need this line between a mask and a low score."""


def is_masked(scores: Array) -> Array:
    """Tell which scores are masks. NaN is not."""
    return scores < MASKED_BELOW


def read_scores(scores: SameArray, name: str = "scores") -> SameArray:
    """Return `scores` as a float32 or float64 array with at least one axis."""
    backend = backend_of(scores)
    xp = backend.xp
    scores = backend.asarray(scores)
    if scores.ndim == 0:
        raise ValueError(f"{name} must have the classes on a last axis, got the scalar {scores}")
    if scores.dtype == xp.float32 or scores.dtype == xp.float64:
        return scores
    if not xp.isdtype(scores.dtype, ("integral", "real floating")):
        raise TypeError(f"{name} must be real numbers, got values of type {scores.dtype}")
    narrow = xp.isdtype(scores.dtype, "real floating") and xp.finfo(scores.dtype).bits <= 32
    return cast(scores, xp.float32 if narrow else backend.widest(scores))


def join_axes(array: SameArray, count: int) -> SameArray:
    """Join the first `count` axes into one, which is new if there are none."""
    if count == 1:
        return array
    return array.reshape((math.prod(array.shape[:count]), *array.shape[count:]))
