"""Finding a level from the scores that lie above it, with no sort.

Any subset of a row's scores gives a lower bound on the level, and the scores above the level attain
it. So the bound from the scores above the last bound rises until it is the level (Michelot's
method). These loops need `Backend.can_stop_early`.
"""

from collections.abc import Callable
from typing import NamedTuple

from convfy._core.arrays import (
    at_most,
    cast,
    group_maxima,
    largest,
    positions,
    row_max,
    sum_and_count,
    widen,
)
from convfy._core.backends import Array, backend_of

_LONG_ROW, _GROUP = 64, 8
"""A long row starts from the level of the best score in each group, which saves most steps."""


class _Rising(NamedTuple):
    level: Array
    rose: Array


def rise(bound: Callable[[Array, Array], Array], scores: Array, start: Array) -> Array:
    """Replace the level by `bound(scores, level)` for as long as that raises it."""
    if scores.shape[-1] > _LONG_ROW:
        start = _rise(bound, group_maxima(scores, _GROUP), start)
    return _rise(bound, scores, start)


def _rise(bound: Callable[[Array, Array], Array], scores: Array, start: Array) -> Array:
    backend = backend_of(scores)
    xp = backend.xp

    def step(old: _Rising) -> _Rising:
        level = bound(scores, old.level)
        rose = level > old.level
        return _Rising(xp.where(rose, level, old.level), rose)

    return backend.repeat_while(lambda it: it.rose, step, _Rising(start, start == start)).level


def level_of_excess(scores: Array, excess: Array, floor: Array = None) -> Array:
    """Return the level that solves sum(max(scores - level, 0)) = excess, or a higher `floor`.

    Each row's largest score is 0. The last axis is kept, with length 1.
    """
    backend = backend_of(scores)
    xp = backend.xp
    lowest = xp.zeros_like(scores[..., :1]) - excess
    lowest = lowest if floor is None else xp.maximum(lowest, floor)

    def bound(total: Array, count: Array) -> Array:
        return (total - excess) / count

    def next_level(scores: Array, level: Array) -> Array:
        return at_most(bound(*sum_and_count(scores, scores >= level)), 0.0)

    if backend.sorts_slowly:
        return rise(next_level, scores, lowest)
    # A running sum of thousands of equal scores would drift in float32.
    totals = xp.cumulative_sum(widen(largest(scores, scores.shape[-1])), axis=-1)
    counts = cast(positions(scores.shape[-1], scores) + 1, totals.dtype)
    return xp.maximum(cast(row_max(bound(totals, counts)), scores.dtype), lowest)
