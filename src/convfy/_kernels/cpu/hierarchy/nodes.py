"""Where a tree's numbers and vectors lie, and the pass from weights to the mean."""

from typing import Any

from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import any_lane, fma, full
from convfy._kernels.cpu.tile import CONJUGATE, Tile

N_NODES, N_LEAVES, SCALE, GAP, TIE, MAX_STEPS, HEAD = range(7)
"""The first settings. Those of each node follow, and then those of each leaf."""
FIRST_CHILD, N_CHILDREN, CLASS, LENGTH, HALF_DETOUR, GROWTH, PER_NODE = range(7)
NODE, DECISION, ANCHORS, PER_LEAF = 0, 1, 2, 5

AMOUNT, OLD_AMOUNT, MASS, GAIN, BY_FALL, COUPLING, CURVATURE, FIRST, SECOND, TRUE_MASS = range(10)
VECTORS = TRUE_MASS + 1
"""A node's vectors. Each pass has its own use for `FIRST` and `SECOND`. `MASS` is that of a
`Response`, and `TRUE_MASS` the probability below the node now."""


@inlined
def numbers_of(tile: Tile, node: int) -> Any:
    return advance(tile.settings, HEAD + PER_NODE * node)


@inlined
def numbers_of_leaf(tile: Tile, leaf: int) -> Any:
    return advance(numbers_of(tile, int(tile.settings[N_NODES])), PER_LEAF * leaf)


@inlined
def vectors_of(tile: Tile, node: int) -> Any:
    return advance(tile.scratch, VECTORS * node)


@inlined
def children_of(tile: Tile, node: int) -> tuple[int, int]:
    own = numbers_of(tile, node)
    return int(own[FIRST_CHILD]), int(own[FIRST_CHILD] + own[N_CHILDREN])


@inlined
def start_without_weight(tile: Tile) -> None:
    for node in range(int(tile.settings[N_NODES])):
        vectors_of(tile, node)[AMOUNT] = full(tile.row, 0.0)


@inlined
def evaluate(tile: Tile) -> None:
    """Set the mean and the conjugate for the amounts; see `Tree.distances`."""
    scale, zero = tile.settings[SCALE], full(tile.row, 0.0)
    vectors_of(tile, 0)[FIRST] = from_root = zero
    for node in range(int(tile.settings[N_NODES])):
        first, end = children_of(tile, node)
        if first == end:
            continue
        above, part = vectors_of(tile, node)[FIRST], zero
        has_weight = any_lane(vectors_of(tile, node)[AMOUNT] > 0.0) != 0
        for child in range(first, end):
            own, at = numbers_of(tile, child), vectors_of(tile, child)
            amount = at[AMOUNT] if has_weight else zero
            shift, part = fma(scale - amount, own[LENGTH], above), fma(amount, own[LENGTH], part)
            if own[CLASS] >= 0:
                tile.mean[int(own[CLASS])] = tile.scores[int(own[CLASS])] + shift
            else:
                at[FIRST] = shift
        from_root += part
    call(tile.plan.normalize, (tile, tile.mean))
    tile.row[CONJUGATE] += 0.5 * from_root
