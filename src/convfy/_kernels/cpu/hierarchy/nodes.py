"""Where a tree's numbers and vectors lie, and the pass from weights to the mean."""

from typing import Any, NamedTuple

from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.fields import length_of, same_as, view_as
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import any_lane, fma, full
from convfy._kernels.cpu.runtime.types import Vector
from convfy._kernels.cpu.tile import Tile


class TreeSettings(NamedTuple):
    """The first numbers of `Tile.settings`. Each `Node` follows, and then each `Leaf`."""

    n_nodes: float
    n_leaves: float
    scale: float
    gap: float
    tie: float
    spread: float
    least_amount: float
    """Leaves with less than this move no risk by more than the gap, even all together."""


class Node(NamedTuple):
    first_child: float
    n_children: float
    label: float
    """The class of a leaf, or -1."""
    length: float
    half_detour: float
    """See `TreeLevel.detours`."""
    growth: float
    """With back-off, the factor by which the edge above raises the odds."""


class Leaf(NamedTuple):
    node: float
    decision: float
    # Its three anchors follow; see `Hierarchy._anchors`.


class NodeState:
    """A node's vectors. Fields that no pass needs together share memory, to stay in the cache."""

    amount: Vector
    """The weight below the node, times twice the scale."""
    old_amount: Vector
    mass: Vector
    gain: Vector
    by_fall: Vector
    coupling: Vector
    curvature: Vector
    """These five are a `Response`."""
    best: Vector
    worst: Vector
    """On the way up: the gain of the best leaf below, and of the worst that has weight."""
    true_mass: Vector
    """The probability below the node now."""
    limit: Vector = same_as("best")
    inverse: Vector = same_as("worst")
    """While the parent divides its amount: the level at which it gets nothing; 1 / curvature."""
    fall: Vector = same_as("mass")
    """On the way down: the fall of its shifted scores."""
    shift: Vector = same_as("best")
    outside: Vector = same_as("worst")
    """With back-off: the odds of all classes that are not below it."""
    # The interior-point method's own.
    slack: Vector = same_as("old_amount")
    inverse_curvature: Vector = same_as("curvature")
    change: Vector = same_as("by_fall")
    slack_change: Vector = same_as("true_mass")


as_settings, _as_node, _as_leaf = view_as(TreeSettings), view_as(Node), view_as(Leaf)
_as_state = view_as(NodeState)
_HEAD, _PER_NODE, ANCHORS, VECTORS = map(length_of, (TreeSettings, Node, Leaf, NodeState))


@inlined
def count_nodes(tile: Tile) -> int:
    return int(as_settings(tile.settings).n_nodes)


@inlined
def node_at(tile: Tile, node: int) -> Node:
    return _as_node(advance(tile.settings, _HEAD + _PER_NODE * node))


@inlined
def leaf_at(tile: Tile, leaf: int) -> Any:
    return _as_leaf(advance(node_at(tile, count_nodes(tile)), (ANCHORS + 3) * leaf))


@inlined
def state_of(tile: Tile, node: int) -> NodeState:
    return _as_state(advance(tile.scratch, VECTORS * node))


@inlined
def children_of(tile: Tile, node: int) -> tuple[int, int]:
    own = node_at(tile, node)
    return int(own.first_child), int(own.first_child + own.n_children)


@inlined
def evaluate(tile: Tile) -> None:
    """Set the mean and the conjugate for the amounts; see `Tree.distances`."""
    scale, zero = as_settings(tile.settings).scale, full(tile.row, 0.0)
    state_of(tile, 0).shift = from_root = zero
    for node in range(count_nodes(tile)):
        first, end = children_of(tile, node)
        if first == end:
            continue
        above, part = state_of(tile, node).shift, zero
        has_weight = any_lane(state_of(tile, node).amount > 0.0) != 0
        for child in range(first, end):
            own, at = node_at(tile, child), state_of(tile, child)
            amount = at.amount if has_weight else zero
            shift, part = fma(scale - amount, own.length, above), fma(amount, own.length, part)
            if own.label >= 0:
                tile.mean[int(own.label)] = tile.scores[int(own.label)] + shift
            else:
                at.shift = shift
        from_root += part
    call(tile.plan.normalize, (tile, tile.mean))
    tile.row.conjugate += 0.5 * from_root
