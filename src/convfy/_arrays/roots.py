"""Root finding for each row: bisection, safeguarded Newton steps and Michelot's algorithm."""

from collections.abc import Callable
from typing import NamedTuple

from convfy._arrays import (
    as_integers,
    at_least,
    at_most,
    backend_of,
    cast,
    namespace,
    positions,
    row_max,
    sum_and_count,
    top_k_values,
    widen,
)
from convfy._arrays.types import Array


def bisect(
    function: Callable[[Array], Array], low: Array, high: Array, steps: int
) -> tuple[Array, Array, Array]:
    """Narrow each bracket `steps` times.

    Returns the ends, and the share of the way between them at which a straight line crosses 0.
    """
    xp = namespace(low)

    def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        below = function(middle) < 0
        return xp.where(below, middle, ends[0]), xp.where(below, ends[1], middle)

    low, high = backend_of(low).repeat(steps, halve, (low, high))
    under, over = function(low), function(high)
    crosses = (under < 0) & (over > 0)
    share = xp.where(crosses, under / xp.where(crosses, under - over, 1.0), 0.0)
    return low, high, xp.where((under < 0) & ~crosses, 1.0, share)


class _Bracket(NamedTuple):
    point: Array
    low: Array
    high: Array
    """The nearest points tried on each side of the root."""
    last_move: Array
    steps_left: Array


def newton(function: Callable[[Array], tuple[Array, Array]], tolerance: Array) -> Array:
    """Return the root between 0 and 1, or the end that is nearer to it.

    `function` gives its value and its derivative. A row ends with the first Newton step that is
    shorter than its `tolerance`, and bisects whenever those steps do not halve. The loop needs
    `Backend.can_stop_early`.
    """
    xp = namespace(tolerance)
    epsilon = float(xp.finfo(tolerance.dtype).eps)

    def step(old: _Bracket) -> _Bracket:
        value, derivative = function(old.point)
        low = xp.where(value < 0, old.point, old.low)
        high = xp.where(value < 0, old.high, old.point)
        move = xp.where(value == 0, 0.0, -value / xp.abs(derivative))
        point = at_most(at_least(old.point + move, 0.0), 1.0)
        length = xp.abs(point - old.point)
        is_close = (xp.abs(move) <= tolerance) | (length == 0)
        is_trusted = is_close | ((low < point) & (point < high) & (2 * length <= old.last_move))
        point = xp.where(is_trusted, point, (at_least(low, 0.0) + at_most(high, 1.0)) / 2)
        length, is_active = xp.abs(point - old.point), old.steps_left > 0
        goes_on = is_active & ~is_close & (length > epsilon * point)
        point = xp.where(is_active, point, old.point)
        return _Bracket(point, low, high, length, xp.where(goes_on, old.steps_left - 1, 0.0))

    zeros = xp.zeros_like(tolerance)
    start = _Bracket(zeros, zeros - 1, zeros + 2, zeros + 2, zeros + 8 * bisection_steps(zeros))
    return backend_of(zeros).repeat_while(lambda it: it.steps_left > 0, step, start).point


def bisection_steps(like: Array) -> int:
    """Return the halvings after which linear interpolation is exact to rounding: half the bits."""
    return 28 if like.dtype.itemsize == 8 else 14


def binary_search(holds: Callable[[Array], Array], most: int, like: Array) -> Array:
    """Return, for each row of `like`, the first index at which `holds` is false; at most `most`."""
    xp = namespace(like)

    def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = (low + high) >> 1
        further = holds(middle) & (low < high)
        return xp.where(further, middle + 1, low), xp.where(further, high, middle)

    zeros = as_integers(xp.zeros_like(like[:, 0]))
    return backend_of(like).repeat(most.bit_length(), halve, (zeros, zeros + most))[0]


_LONG_ROW, _GROUP = 64, 8
"""A long row starts from the level of the best score in each group, which saves most steps."""


class _Rising(NamedTuple):
    level: Array
    rose: Array


def raise_until_fixed(bound: Callable[[Array, Array], Array], scores: Array, start: Array) -> Array:
    """Replace the level by `bound(scores, level)` for as long as that raises it.

    This is Michelot's algorithm. Any subset of the scores gives a lower bound on the level, and the
    scores above the level attain it. The loop needs `Backend.can_stop_early`.
    """
    if scores.shape[-1] > _LONG_ROW:
        start = _rise(bound, backend_of(scores).strided_maxima(scores, _GROUP), start)
    return _rise(bound, scores, start)


def _rise(bound: Callable[[Array, Array], Array], scores: Array, start: Array) -> Array:
    backend = backend_of(scores)
    xp = backend.xp

    def step(old: _Rising) -> _Rising:
        level = bound(scores, old.level)
        rose = level > old.level
        return _Rising(xp.where(rose, level, old.level), rose)

    return backend.repeat_while(lambda it: it.rose, step, _Rising(start, start == start)).level


def projection_threshold(scores: Array, excess: Array | float, floor: Array | None = None) -> Array:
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
        return raise_until_fixed(next_level, scores, lowest)
    # A running sum of thousands of equal scores would drift in float32.
    totals = xp.cumulative_sum(widen(top_k_values(scores, scores.shape[-1])), axis=-1)
    counts = cast(positions(scores.shape[-1], scores) + 1, totals.dtype)
    return xp.maximum(cast(row_max(bound(totals, counts)), scores.dtype), lowest)
