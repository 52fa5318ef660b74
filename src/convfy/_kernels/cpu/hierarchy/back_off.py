"""The closed form with back-off. A node's `MASS` is the odds below it, seen from its parent."""

from convfy._kernels.cpu.hierarchy.nodes import (
    AMOUNT,
    CLASS,
    GROWTH,
    LENGTH,
    MASS,
    N_NODES,
    SCALE,
    SECOND,
    children_of,
    evaluate,
    numbers_of,
    vectors_of,
)
from convfy._kernels.cpu.runtime.compiling import call
from convfy._kernels.cpu.runtime.elementary import log
from convfy._kernels.cpu.runtime.simd import any_lane, full, maximum, minimum, where
from convfy._kernels.cpu.tile import Tile

_OUTSIDE = SECOND


def solve_with_back_off(tile: Tile) -> None:
    zero, count, whole = full(tile.row, 0.0), int(tile.settings[N_NODES]), 2 * tile.settings[SCALE]
    call(tile.plan.normalize, (tile, tile.scores))
    for node in range(count - 1, -1, -1):
        own, (first, end) = numbers_of(tile, node), children_of(tile, node)
        odds = tile.mean[int(own[CLASS])] if own[CLASS] >= 0 else zero
        for child in range(first, end):
            odds += vectors_of(tile, child)[MASS]
        vectors_of(tile, node)[MASS], vectors_of(tile, node)[AMOUNT] = odds * own[GROWTH], zero
    vectors_of(tile, 0)[AMOUNT], vectors_of(tile, 0)[_OUTSIDE] = zero + whole, zero
    for node in range(count):
        (first, end), at = children_of(tile, node), vectors_of(tile, node)
        if first == end or not any_lane(at[AMOUNT] > 0.0):
            continue
        top, others, left, own_leaf = zero, at[_OUTSIDE], at[AMOUNT], first
        for child in range(first, end):
            odds = vectors_of(tile, child)[MASS]
            top, others = maximum(odds, top), others + minimum(odds, top)
        goes_on = (at[AMOUNT] == whole) & (top > others)
        for child in range(first, end):
            own, below = numbers_of(tile, child), vectors_of(tile, child)
            is_open = goes_on & (below[MASS] == top)
            if own[LENGTH] == 0:
                own_leaf = child
            elif any_lane(is_open):
                is_past = top >= others * own[GROWTH] ** 2
                amount = where(is_past, whole, minimum(log(top / others) / own[LENGTH], whole))
                below[AMOUNT], below[_OUTSIDE] = where(is_open, amount, 0.0), others * own[GROWTH]
                left -= below[AMOUNT]
        vectors_of(tile, own_leaf)[AMOUNT] = left
    evaluate(tile)
