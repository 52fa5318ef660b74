"""The closed form with back-off: walk down towards the child that has most of the odds.

    share of an edge = clip(log(odds below it / all other odds) / (2 * scale * length), 0, 1)

A node's `mass` is the odds below it, as seen from its parent.
"""

from convfy._kernels.cpu.hierarchy.nodes import (
    as_settings,
    children_of,
    count_nodes,
    evaluate,
    node_at,
    state_of,
)
from convfy._kernels.cpu.runtime.compiling import call
from convfy._kernels.cpu.runtime.elementary import log
from convfy._kernels.cpu.runtime.simd import any_lane, full, maximum, minimum, where
from convfy._kernels.cpu.tile import Tile


def solve_with_back_off(tile: Tile) -> None:
    zero = full(tile.row, 0.0)
    count = count_nodes(tile)
    whole = 2 * as_settings(tile.settings).scale
    call(tile.plan.normalize, (tile, tile.scores))
    for node in range(count - 1, -1, -1):
        own, (first, end) = node_at(tile, node), children_of(tile, node)
        odds = tile.mean[int(own.label)] if own.label >= 0 else zero
        for child in range(first, end):
            odds += state_of(tile, child).mass
        state_of(tile, node).mass, state_of(tile, node).amount = odds * own.growth, zero
    state_of(tile, 0).amount, state_of(tile, 0).outside = zero + whole, zero
    for node in range(count):
        (first, end), at = children_of(tile, node), state_of(tile, node)
        if first == end or not any_lane(at.amount > 0.0):
            continue
        top, others, left, own_leaf = zero, at.outside, at.amount, first
        for child in range(first, end):
            odds = state_of(tile, child).mass
            top, others = maximum(odds, top), others + minimum(odds, top)
        goes_on = (at.amount == whole) & (top > others)
        for child in range(first, end):
            own, below = node_at(tile, child), state_of(tile, child)
            is_open = goes_on & (below.mass == top)
            if own.length == 0:
                own_leaf = child
            elif any_lane(is_open):
                is_past = top >= others * own.growth**2
                amount = where(is_past, whole, minimum(log(top / others) / own.length, whole))
                below.amount, below.outside = where(is_open, amount, 0.0), others * own.growth
                left -= below.amount
        state_of(tile, own_leaf).amount = left
    evaluate(tile)
