"""Gaussian elimination, for the back ends that have no linear solver to call."""

from collections.abc import Callable
from typing import Any

from convfy._arrays import namespace, positions
from convfy._arrays.types import Array, SameArray


def eliminate(matrices: Array, sides: Array, for_each: Callable[..., SameArray]) -> Array:
    """Solve positive definite systems, as far as the last column that is not diagonal.

    `for_each(count, step, state)` must apply `step(place, state)` for each place below `count`.
    """
    xp, size = namespace(matrices), matrices.shape[1]
    places = positions(size, matrices)
    is_diagonal = places[:, None] == places

    def clear_below(place: SameArray, system: Array) -> Array:
        row = system[:, place]
        factors = xp.where(places <= place, 0, system[:, :, place] / row[:, place, None])
        return system - factors[:, :, None] * row[:, None]

    count: Any = size
    if size > 4:  # a smaller system is solved sooner than it is searched
        is_coupled = xp.any((matrices != 0) & ~is_diagonal, axis=(0, 1))
        count = xp.max(xp.where(is_coupled, places + 1, 0))
    system = for_each(count, clear_below, xp.concat([matrices, sides], axis=2))
    upper = system[:, :, :size]
    diagonal = xp.sum(xp.where(is_diagonal, upper, 0), axis=2, keepdims=True)
    above = xp.where(places[:, None] < places, upper, 0) / diagonal

    # Clearing both sides in one pass would leave residuals that stall a nearly singular solve.
    def substitute(turn: SameArray, solution: Array) -> Array:
        place = count - 1 - turn
        return solution - above[:, :, place, None] * solution[:, place, None]

    solution: Array = for_each(count, substitute, system[:, :, size:] / diagonal)
    return solution
