"""Writing a point as a mixture of permutations of a profile, such as the discounts of NDCG.

    find weights in the simplex with  sum(weights * permutations of the profile) = point

This is Carathéodory's decomposition on the permutahedron. Items are in falling order of the point.
Each step gives the permutation that sorts the remainder as much weight as keeps that remainder in
the polytope, which Dinkelbach's method finds. The first permutation, the identity, is the heaviest.
Each step moves to a smaller face, so the permutations are affinely independent.
"""

from functools import partial
from typing import NamedTuple

from convfy._arrays import (
    argsort_descending,
    at_least,
    backend_of,
    fill_rows,
    namespace,
    one_hot,
    pad_slots,
    pick,
    positions,
    take,
    widen,
)
from convfy._arrays.types import Array
from convfy._solvers.base import heaviest_first, used_columns

# Dinkelbach's method ends in a few steps.
_MAX_CUTS = 64


class _Peeling(NamedTuple):
    rest: Array
    """The point, less the weighted permutations so far."""
    mass: Array
    tolerance: Array
    orders: Array
    """For each slot, the items from the first place down."""
    weights: Array
    used: Array


class _Cut(NamedTuple):
    rest: Array
    vertex: Array
    mass: Array
    tolerance: Array
    weight: Array
    cuts_left: Array


def decompose(point: Array, profile: Array) -> tuple[Array, Array]:
    """Return (orders, weights): for each slot, the items from the first place down, and its weight.

    Items that have nothing, in every row, keep their places and are left out of the orders.
    """
    backend = backend_of(point)
    xp = backend.xp
    width = used_columns((point > 0) | (profile > 0))
    point, profile = widen(point[:, :width]), widen(profile[:width])
    tolerance = _tolerance(point, profile)
    used = xp.zeros_like(xp.argmax(point, axis=-1))
    identity = xp.broadcast_to(positions(width, point), point.shape)[:, None]
    mass = xp.ones_like(tolerance)
    state = _Peeling(point, mass, tolerance, identity, xp.zeros_like(mass[:, None]), used)
    state = state._replace(
        orders=pad_slots(identity, width), weights=pad_slots(state.weights, width)
    )
    step = partial(_peel, profile)
    state = backend.iterate(step, state, lambda it: it.mass > 0, max(1, 2**22 // width**2))
    later = xp.where(one_hot(used, width), -2.0, -state.weights)
    return heaviest_first(state.orders, state.weights, xp.argsort(later, axis=-1, stable=True))


def first_weight(point: Array, profile: Array) -> Array:
    """Return the weight that `decompose` gives the identity."""
    xp, point, profile = namespace(point), widen(point), widen(profile)
    tolerance = _tolerance(point, profile)
    vertex = xp.broadcast_to(profile, point.shape)
    return _largest_weight(profile, point, vertex, xp.ones_like(tolerance), tolerance)


def items_at(order: Array, places: Array) -> Array:
    """Return `order[row, places[row, slot, j]]`."""
    rows, slots, width = places.shape
    return take(order, places.reshape((rows, slots * width))).reshape(places.shape)


def _tolerance(point: Array, profile: Array) -> Array:
    # The point is only as exact as the scores that it came from.
    xp = namespace(point)
    outside = xp.max(xp.cumulative_sum(point - profile, axis=-1), axis=-1)
    outside = xp.maximum(outside, xp.sum(profile - point, axis=-1))
    return 2 * at_least(outside, 0.0) + 8 * point.shape[1] * float(xp.finfo(point.dtype).eps)


def _largest_weight(
    profile: Array, rest: Array, vertex: Array, mass: Array, tolerance: Array
) -> Array:
    """Return the most weight on `vertex` that leaves of `rest` a mixture of permutations."""
    backend = backend_of(rest)
    cut = _Cut(rest, vertex, mass, tolerance, mass, backend.xp.full_like(mass, _MAX_CUTS))
    weight = backend.iterate(partial(_cut, profile), cut, lambda it: it.cuts_left > 0, 2**22).weight
    return backend.xp.where(mass - weight <= tolerance, mass, weight)


def _peel(profile: Array, state: _Peeling) -> _Peeling:
    xp, width = namespace(state.rest), state.rest.shape[1]
    order = fill_rows(state.used == 0, positions(width, profile), argsort_descending(state.rest))
    vertex = profile[xp.argsort(order, axis=-1)]
    weight = _largest_weight(profile, state.rest, vertex, state.mass, state.tolerance)
    weight = xp.where(state.used == width - 1, state.mass, weight)
    slot = one_hot(state.used, width)
    return _Peeling(
        state.rest - weight[:, None] * vertex,
        state.mass - weight,
        state.tolerance,
        fill_rows(slot, order[:, None], state.orders),
        xp.where(slot, weight[:, None], state.weights),
        state.used + 1,
    )


def _cut(profile: Array, cut: _Cut) -> _Cut:
    """Lower the weight until the most violated constraint of the permutahedron holds."""
    xp = namespace(cut.rest)
    remainder = cut.rest - cut.weight[:, None] * cut.vertex
    order = argsort_descending(remainder)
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
