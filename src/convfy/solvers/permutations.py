"""Writing a point as a mixture of permutations of a profile, such as (1, 1, 0, 0) for top-2.

Items are in falling order of the point. Each step gives the permutation that sorts what is left as
much weight as leaves a remainder that can still be written so. No permutation can carry more than
the first step's, the identity; and each step moves to a smaller face, so there are at most as many
steps as items, and they are affinely independent.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from convfy.arrays import (
    at_least,
    best_first,
    fill_rows,
    one_hot,
    pad_slots,
    pick,
    positions,
    take,
    widen,
)
from convfy.backends import Array, backend_of, namespace
from convfy.solvers.base import heaviest_first, used_columns

# Newton's method on a piecewise linear function; it ends in a few steps.
_MOST_CUTS = 64


class _Peeling(NamedTuple):
    rest: Array
    """The point, less the weighted permutations so far."""
    mass: Array
    tolerance: Array
    orders: Array
    """For each slot, the items from the first place down, as far as `keep` places."""
    weights: Array
    used: Array


class _Cut(NamedTuple):
    rest: Array
    vertex: Array
    mass: Array
    tolerance: Array
    weight: Array
    cuts_left: Array


def decompose(
    point: Array, profile: Array, finish: Callable[[Array], Array] = lambda orders: orders
) -> tuple[Array, Array]:
    """Return (orders, weights): for each slot, the items from the first place down, and its weight.

    Items that have nothing, in every row, keep their places and are left out of the orders.
    `finish` can shorten each order before it is stored.
    """
    backend = backend_of(point)
    xp = backend.xp
    width = used_columns((point > 0) | (profile > 0))
    point, profile = widen(point[:, :width]), widen(profile[:width])
    # The point is only as exact as the scores that it came from.
    outside = xp.max(xp.cumulative_sum(point - profile, axis=-1), axis=-1)
    outside = xp.maximum(outside, xp.sum(profile - point, axis=-1))
    tolerance = 2 * at_least(outside, 0.0) + 8 * width * float(xp.finfo(point.dtype).eps)
    used = xp.zeros_like(xp.argmax(point, axis=-1))
    identity = finish(xp.broadcast_to(positions(width, point), point.shape))[:, None]
    mass = xp.ones_like(tolerance)
    state = _Peeling(point, mass, tolerance, identity, xp.zeros_like(mass[:, None]), used)
    state = state._replace(
        orders=pad_slots(identity, width), weights=pad_slots(state.weights, width)
    )
    step = partial(_peel, profile, finish)
    state = backend.iterate(step, state, lambda it: it.mass > 0, max(1, 2**22 // width**2))
    later = xp.where(one_hot(used, width), -2.0, -state.weights)
    return heaviest_first(state.orders, state.weights, xp.argsort(later, axis=-1, stable=True))


def _peel(profile: Array, finish: Callable[[Array], Array], state: _Peeling) -> _Peeling:
    backend = backend_of(state.rest)
    xp, width = backend.xp, state.rest.shape[1]
    order = fill_rows(state.used == 0, positions(width, profile), best_first(state.rest))
    vertex = profile[xp.argsort(order, axis=-1)]
    cut = _Cut(
        state.rest, vertex, state.mass, state.tolerance, state.mass, 0 * state.used + _MOST_CUTS
    )
    cut = backend.iterate(partial(_cut, profile), cut, lambda it: it.cuts_left > 0, 2**22)
    is_last = (state.mass - cut.weight <= state.tolerance) | (state.used == width - 1)
    weight = xp.where(is_last, state.mass, cut.weight)
    slot = one_hot(state.used, width)
    return _Peeling(
        state.rest - weight[:, None] * vertex,
        state.mass - weight,
        state.tolerance,
        fill_rows(slot, finish(order)[:, None], state.orders),
        xp.where(slot, weight[:, None], state.weights),
        state.used + 1,
    )


def _cut(profile: Array, cut: _Cut) -> _Cut:
    """Lower the weight until the set of items that has most above its limit is back at it."""
    xp = namespace(cut.rest)
    remainder = cut.rest - cut.weight[:, None] * cut.vertex
    order = best_first(remainder)
    allowed = (cut.mass - cut.weight)[:, None] * profile
    excess = xp.cumulative_sum(take(remainder, order) - allowed, axis=-1)
    relief = xp.cumulative_sum(profile - take(cut.vertex, order), axis=-1)
    excess = xp.where(relief > cut.tolerance[:, None], excess, 0.0)
    worst = xp.argmax(excess, axis=-1)
    over = pick(excess, worst) > cut.tolerance
    change = pick(excess, worst) / xp.where(over, pick(relief, worst), 1.0)
    return cut._replace(
        weight=xp.where(over, at_least(cut.weight - change, 0.0), cut.weight),
        cuts_left=xp.where(over, cut.cuts_left - 1, 0),
    )
