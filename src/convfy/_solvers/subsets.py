"""Mixtures of sets of k items with given chances for each item, by Madow's systematic sampling.

The chances, each from 0 to 1, are laid end to end on a line of length k. A point u from 0 to 1
chooses the items that lie at u, u + 1, ..., u + k - 1. The set changes only where u passes the end
of an item, which then gives way to the next. So the sets are affinely independent.
"""

from convfy._arrays import (
    argsort_descending,
    as_integers,
    at_least,
    cast,
    namespace,
    one_hot,
    positions,
    row_sum,
    take,
    top_k_indices,
    widen,
)
from convfy._arrays.types import Array
from convfy._solvers.base import heaviest_first


def _ends(chances: Array, k: int) -> Array:
    """Return where each item ends on the line."""
    xp = namespace(chances)
    totals = xp.cumulative_sum(chances, axis=1)
    return k * (totals / at_least(totals[:, -1:], float(xp.finfo(totals.dtype).eps)))


def draw_subset(chances: Array, k: int, draws: Array) -> Array:
    """Return the rising items of a random set, for one uniform number in each row."""
    xp = namespace(chances)
    passed = xp.floor(_ends(widen(chances), k) + draws)
    hits = passed - xp.concat([xp.zeros_like(passed[:, :1]), passed[:, :-1]], axis=1)
    # Rounding may hit an item twice. The likeliest of the others then fills the set up.
    return xp.sort(top_k_indices(2 * cast(hits, chances.dtype) + chances, k), axis=-1)


def subset_mixture(chances: Array, k: int) -> tuple[Array, Array]:
    """Return (sets, weights) for falling chances. The first k items get all the weight they can."""
    xp, width = namespace(chances), chances.shape[1]
    first = xp.minimum(chances[:, k - 1 : k], 1 - chances[:, k : k + 1])
    rest = chances - first * cast(positions(width, chances) < k, chances.dtype)
    ends = _ends(rest, k)[:, :-1]
    order = xp.argsort(ends - xp.floor(ends), axis=-1, stable=True)
    ends = take(ends, order)
    zeros = xp.zeros_like(first)
    edges = xp.concat([zeros, ends - xp.floor(ends), zeros + 1], axis=1)
    weights = (1 - first) * (edges[:, 1:] - edges[:, :-1])

    # The j-th item of a set is the number of ends that u + j has passed.
    moves = as_integers(one_hot(as_integers(xp.floor(ends)), k))
    passed = xp.cumulative_sum(moves, axis=1, include_initial=True)
    sets = passed + xp.cumulative_sum(passed[:, -1:, :-1], axis=2, include_initial=True)

    # The chances are only as exact as the scores, and that leaves slivers that are no true sets.
    noise = 2 * xp.abs(row_sum(chances) - k) + 8 * width * float(xp.finfo(chances.dtype).eps)
    is_set = (weights > noise) & xp.all(sets[:, :, 1:] > sets[:, :, :-1], axis=-1)
    weights = xp.where(is_set, weights, 0.0)
    best = xp.broadcast_to(positions(k, chances), sets[:, :1].shape)
    # The best set comes first even at a tie, and takes the slivers' weight.
    slots = argsort_descending(xp.concat([zeros + xp.inf, weights], axis=1))[:, :width]
    weights = xp.concat([1 - row_sum(weights), weights], axis=1)
    return heaviest_first(xp.concat([best, sets], axis=1), weights, slots)
