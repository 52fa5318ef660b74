"""A tree with lengths on its edges, laid out for passes over one level at a time."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from convfy._arrays import backend_of, cast, namespace, row_sum
from convfy._arrays.types import Array


class TreeLevel(NamedTuple):
    """The nodes at one depth, with those of one parent side by side. Values are (rows, nodes)."""

    parents: np.ndarray
    """Each node's parent, counted among the branches of the level above."""
    branches: np.ndarray
    """The places of the branches, which are the nodes that have children."""
    leaves: np.ndarray
    """The numbers of this level's leaves."""
    order: np.ndarray
    """Each node's place in a list of the branches and then the leaves."""
    lengths: np.ndarray
    detours: np.ndarray
    """How much further the nearest leaf is through each node than through its best sibling."""

    def joined(self, by_branch: Array | None, by_leaf: Array) -> Array:
        """Return this level's values, from those of any branches and those of all leaves."""
        own = by_leaf[:, self.leaves]
        return (
            own
            if by_branch is None
            else namespace(own).concat([by_branch, own], axis=1)[:, self.order]
        )

    def total(self, values: Array) -> Array:
        """Return the sum over the children of each branch above."""
        return backend_of(values).group_sums(values, self.parents)

    def largest(self, values: Array) -> Array:
        """Return the largest value among the children of each branch above."""
        return backend_of(values).group_maxima(values, self.parents)

    def numbers(self, like: Array) -> tuple[Array, Array]:
        """Return `lengths` and `detours` in the type of `like`, and on its device."""
        constant = backend_of(like).constant
        return cast(constant(self.lengths, like), like.dtype), cast(
            constant(self.detours, like), like.dtype
        )


class Tree:
    """Node 0 is the root, and the others follow level by level.

    Args:
        children: for each node, those below it.
        lengths: for each node, the length of the edge above it.
        leaves: the nodes without children, in the order in which leaves are numbered.
        root: the top node.
    """

    def __init__(
        self, children: Sequence[list[int]], lengths: Sequence[int], leaves: list[int], root: int
    ) -> None:
        rows = [[root]]
        while below := [child for node in rows[-1] for child in children[node]]:
            rows.append(below)
        nodes = [node for row in rows for node in row]
        numbers, nearest = {node: number for number, node in enumerate(leaves)}, dict[int, int]()
        for node in reversed(nodes):
            nearest[node] = min((nearest[it] + lengths[it] for it in children[node]), default=0)
        detours = {
            it: nearest[it] + lengths[it] - nearest[node] for node in nodes for it in children[node]
        }
        self.child_counts = np.array([len(children[node]) for node in nodes])
        self.leaf_numbers = np.array([numbers.get(node, -1) for node in nodes])
        self.lengths = np.array([0, *(lengths[node] for node in nodes[1:])], float)
        self.detours = np.array([0, *(detours[node] for node in nodes[1:])], float)
        self._edges, self.n_leaves = np.cumsum([0, *map(len, rows)]), len(leaves)

    @cached_property
    def levels(self) -> list[TreeLevel]:
        """From the root's children down."""
        levels = []
        for above, start, end in zip(self._edges, self._edges[1:], self._edges[2:], strict=False):
            counts, numbers = self.child_counts[above:start], self.leaf_numbers[start:end]
            parents = np.repeat(np.arange(np.count_nonzero(counts)), counts[counts > 0])
            order = np.argsort(np.argsort(numbers >= 0, kind="stable"))
            own = self.lengths[start:end].copy(), self.detours[start:end].copy()
            levels.append(
                TreeLevel(parents, np.flatnonzero(numbers < 0), numbers[numbers >= 0], order, *own)
            )
        return levels

    def by_leaf(self, by_level: list[Array]) -> Array:
        """Pick the leaves' values from those of each level."""
        return namespace(by_level[0]).concat(by_level, axis=1)[:, self._leaf_places]

    @cached_property
    def _leaf_places(self) -> np.ndarray:
        return np.argsort(self.leaf_numbers[1:])[-self.n_leaves :]

    def padded(self, values: Array) -> Array:
        """Lengthen rows with zeros, for the leaves that come after them."""
        backend, shape = backend_of(values), (values.shape[0], self.n_leaves - values.shape[1])
        zeros = backend.xp.zeros(shape, dtype=values.dtype, device=backend.device(values))
        return backend.xp.concat([values, zeros], axis=1)

    def masses(self, by_leaf: Array) -> list[Array]:
        """Return the sum below each node, by level."""
        masses, below = [], None
        for level in reversed(self.levels):
            masses.append(level.joined(below, by_leaf))
            below = level.total(masses[-1])
        return masses[::-1]

    def distances(self, by_leaf: Array) -> Array:
        """Return each leaf's mean distance from a distribution over the leaves.

        An edge with the share m below it adds 1 - m for the leaves below it, and m for the others.
        """
        towards = []
        from_root: Array | float = 0.0
        for level, mass in zip(self.levels, self.masses(by_leaf), strict=True):
            lengths = level.numbers(mass)[0]
            towards.append(lengths * (1 - 2 * mass))
            from_root = from_root + row_sum(lengths * mass)
        return self.path_sums(towards) + from_root

    def shared_lengths(self, by_leaf: Array) -> Array:
        """Return, for each leaf, the sum of all values times the length that their paths share."""
        below = zip(self.levels, self.masses(by_leaf), strict=True)
        return self.path_sums([level.numbers(mass)[0] * mass for level, mass in below])

    def path_sums(self, by_level: list[Array]) -> Array:
        """Return, for each leaf, the sum of the nodes' values on the path from the root."""
        sums, above = [], None
        for level, values in zip(self.levels, by_level, strict=True):
            sums.append(values if above is None else values + above[:, level.parents])
            above = sums[-1][:, level.branches]
        return self.by_leaf(sums)
