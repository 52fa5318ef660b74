"""Finding where an increasing function crosses 0, in a number of steps that is known ahead."""

from collections.abc import Callable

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


def half_the_bits(like: Array) -> int:
    """Return the steps after which the straight line is exact to rounding, for a smooth curve."""
    return 28 if like.dtype.itemsize == 8 else 14


def count_while(holds: Callable[[Array], Array], most: int, like: Array) -> Array:
    """Return, for each row of `like`, the first index at which `holds` is false; at most `most`."""
    xp = namespace(like)
    low = xp.zeros_like(xp.argmax(like, axis=-1))
    high = low + most
    for _ in range(most.bit_length()):
        middle = (low + high) // 2
        further = holds(middle) & (low < high)
        low, high = xp.where(further, middle + 1, low), xp.where(further, high, middle)
    return low
