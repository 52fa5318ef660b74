"""Finding, for each row, where an increasing function crosses 0."""

from collections.abc import Callable
from typing import NamedTuple

from convfy._core.arrays import as_integers, at_least, at_most
from convfy._core.backends import Array, backend_of, namespace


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
    start = _Bracket(zeros, zeros - 1, zeros + 2, zeros + 2, zeros + 8 * half_the_bits(zeros))
    return backend_of(zeros).repeat_while(lambda it: it.steps_left > 0, step, start).point


def half_the_bits(like: Array) -> int:
    """Return the steps after which the straight line is exact to rounding, for a smooth curve."""
    return 28 if like.dtype.itemsize == 8 else 14


def count_while(holds: Callable[[Array], Array], most: int, like: Array) -> Array:
    """Return, for each row of `like`, the first index at which `holds` is false; at most `most`."""
    xp = namespace(like)

    def halve(ends: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = ends
        middle = (low + high) >> 1
        further = holds(middle) & (low < high)
        return xp.where(further, middle + 1, low), xp.where(further, high, middle)

    zeros = as_integers(xp.zeros_like(like[:, 0]))
    return backend_of(like).repeat(most.bit_length(), halve, (zeros, zeros + most))[0]
