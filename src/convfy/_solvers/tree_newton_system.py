"""Newton's system on a tree, by Gaussian elimination from the leaves up and substitution back down.

A leaf's amount is its weight times twice the scale. Let x be the change of a subtree's amount, and
u the fall in its shifted scores that changes elsewhere cause. To first order the subtree then has

    probability  mass - by_fall * u - coupling * x
    gain         gain - coupling * u - curvature * x

where its gain is half the risk that its decisions save. A branch, which is a node with children,
divides its own change so that their gains are equal. So each pass is linear in the nodes.
"""

from typing import NamedTuple

from convfy._arrays import at_least, cast, namespace
from convfy._arrays.tree import Tree, TreeLevel
from convfy._arrays.types import Array
from convfy._solvers.limits import MIN_CURVATURE


class Response(NamedTuple):
    """The coefficients of the two formulas above, each as (rows, nodes)."""

    mass: Array
    gain: Array
    by_fall: Array
    coupling: Array
    curvature: Array

    def above_edge(self, lengths: Array) -> "Response":
        """Return the response from the upper end of each node's edge."""
        coupling = self.coupling + lengths * self.by_fall
        curvature = self.curvature + lengths * (self.coupling + coupling) + MIN_CURVATURE
        gain = self.gain + lengths * self.mass
        return Response(self.mass, gain, self.by_fall, coupling, curvature)


def solve_system(tree: Tree, leaves: Response, is_free: Array | None = None) -> tuple[Array, Array]:
    """Return each leaf's change and fall, such that all free leaves have the same gain.

    The changes sum to 0, and so do the probabilities. All leaves are free unless a mask is given.
    """
    xp, divisions, branches = namespace(leaves.mass), [], None
    free_below = None if is_free is None else tree.masses(cast(is_free, leaves.mass.dtype))
    for depth, level in reversed(list(enumerate(tree.levels))):
        nodes = Response(*map(level.joined, branches or [None] * 5, leaves))
        nodes = nodes.above_edge(level.numbers(leaves.mass)[0])
        inverse = 1 / nodes.curvature
        if free_below is not None:
            inverse = xp.where(free_below[depth] > 0, inverse, 0.0)
        branches, division = _eliminate(level, nodes, inverse)
        divisions.append(division)
    assert branches is not None
    fall = branches.mass / xp.where(branches.by_fall > 0, branches.by_fall, 1.0)
    change, changes, falls = xp.zeros_like(fall), [], []
    for level, (own, by_fall, share) in zip(tree.levels, reversed(divisions), strict=True):
        fall = fall[:, level.parents]
        changes.append(own - by_fall * fall + share * change[:, level.parents])
        falls.append(fall + level.numbers(fall)[0] * changes[-1])
        fall, change = falls[-1][:, level.branches], changes[-1][:, level.branches]
    return tree.by_leaf(changes), tree.by_leaf(falls)


class _Division(NamedTuple):
    """A child's change is `own - by_fall * u + share * x`, for its parent's u and x."""

    own: Array
    by_fall: Array
    share: Array


def _eliminate(level: TreeLevel, nodes: Response, inverse: Array) -> tuple[Response, _Division]:
    """Solve each branch for its children. `inverse` is 1 / curvature, or 0 for a fixed child."""
    total = at_least(level.total(inverse), MIN_CURVATURE)
    share = inverse / total[:, level.parents]
    gain, coupling = level.total(share * nodes.gain), level.total(share * nodes.coupling)
    own = inverse * (nodes.gain - gain[:, level.parents])
    by_fall = inverse * (nodes.coupling - coupling[:, level.parents])
    mass = level.total(nodes.mass - nodes.coupling * own)
    response = at_least(level.total(nodes.by_fall - nodes.coupling * by_fall), 0.0)
    return Response(mass, gain, response, coupling, 1 / total), _Division(own, by_fall, share)


def slacks(tree: Tree, mean: Array) -> Array:
    """Return half of what each leaf's risk is above the least, in edges.

    Siblings are compared with each other, so a small probability is not lost in a long sum.
    """
    zeros, best, behind_best_sibling = namespace(mean).zeros_like(mean), None, []
    for level, mass in zip(tree.levels[::-1], tree.masses(mean)[::-1], strict=True):
        lengths, detours = level.numbers(mean)
        gain = level.joined(best, zeros) + (lengths * mass - detours / 2)
        best = level.largest(gain)
        behind_best_sibling.append(best[:, level.parents] - gain)
    return tree.path_sums(behind_best_sibling[::-1])
