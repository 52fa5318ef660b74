"""Distances in a tree, by an interior-point method or, with back-off, in closed form.

    min over weights of  base(scores + scale * weights @ distances)

Each decision is a leaf of `Hierarchy._decision_tree`, so a solve is passes up and down that tree.
"""

from convfy._arrays import (
    argmax,
    argsort_descending,
    as_integers,
    at_least,
    at_most,
    backend_of,
    cast,
    dot,
    fill_rows,
    namespace,
    one_hot,
    pick,
    row_max,
    row_sum,
    widen,
)
from convfy._arrays.scores import is_masked
from convfy._arrays.tree import Tree, TreeLevel
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.active_set.solver import GeneralSolver, ties_with_heaviest
from convfy._solvers.base import ListedSolver, Solver, Weights, listed_mixture, with_value
from convfy._solvers.slots import tolerances_for
from convfy._solvers.ties import margin_share, nudge_for
from convfy._solvers.tree_interior_point import optimal_weights
from convfy._solvers.tree_newton_system import Response, solve_system
from convfy.entropies import Shannon
from convfy.tasks import NO_DECISION, Hierarchy


def solver_for(problem: Problem[Hierarchy]) -> Solver:
    """Return the tree's solver. Back-off has small supports, which suit the general one too."""
    if not problem.task.back_off:
        return HierarchySolver(problem)
    return BackOffSolver(problem) if problem.entropy == Shannon() else GeneralSolver(problem)


class HierarchySolver(ListedSolver):
    problem: Problem[Hierarchy]

    @property
    def tree(self) -> Tree:
        return self.problem.task._decision_tree[0]

    def search(self, scores: Array) -> Weights:
        return Weights(optimal_weights(self.problem, self.tree, widen(scores)))

    def shift(self, scores: Array, found: Weights) -> tuple[Array, Array | float]:
        distances = self.tree.distances(found.weights)[:, : self.problem.size]
        return widen(scores) + self.problem.scale * distances, 0.0

    def _precedence(self, weights: Array) -> Array:
        """Make weights that differ by less than the search resolves equal, so the first wins."""
        is_tied = ties_with_heaviest(self.problem, weights)
        return namespace(weights).where(is_tied, row_max(weights), weights)

    def _decisions_at(self, leaves: Array, found: Weights) -> Array:
        has_failed = namespace(leaves).isnan(found.weights[:, 0])
        return fill_rows(has_failed, NO_DECISION, self.problem.task._decisions_at(leaves))

    def heaviest(self, scores: Array, found: Weights) -> Array:
        return self._decisions_at(argmax(self._precedence(found.weights)), found)

    def support(self, scores: Array, found: Weights) -> tuple[Array, Array]:
        order = argsort_descending(self._precedence(found.weights))
        leaves, weights = listed_mixture(found.weights, order)
        return self._decisions_at(leaves, found), weights

    def draw(self, scores: Array, found: Weights, draws: Array) -> Array:
        return self._decisions_at(super().draw(scores, found, draws), found)

    def mixture_risk(self, scores: Array, found: Weights, mean: Array) -> Array:
        return dot(self.tree.distances(found.weights)[:, : self.problem.size], mean)

    def break_ties(self, scores: Array, found: Weights, mean: Array) -> Array:
        # Mixing in a little of a mean whose one best decision it is puts every rival behind.
        xp, weights, leaf = namespace(mean), found.weights, argmax(self._precedence(found.weights))
        rival = row_max(xp.where(one_hot(leaf, weights.shape[1]), 0.0, weights))
        share = nudge_for(scores) * margin_share(pick(weights, leaf)[:, None], rival)
        anchors = as_integers(backend_of(mean).constant(self.problem.task._anchors, mean)[leaf])
        mix = sum(cast(one_hot(anchors[:, it], mean.shape[1]), mean.dtype) for it in range(3))
        added = xp.where(is_masked(scores), 0.0, share / 3 * mix)
        return mean + (added - mean * row_sum(added))

    def face(self, scores: Array, found: Weights, mean: Array) -> tuple[Array, ...]:
        return found.weights > 0, self._snap_to_bounds(mean)

    def face_hvp(self, face: tuple[Array, ...], mean: Array, vector: Array) -> Array:
        (is_used, exact), tree = face, self.tree
        curvature = tree.padded(self.problem.entropy.curvature(with_value(mean, exact)))
        vector = tree.padded(cast(vector, exact.dtype))
        # The decisions that have weight stay tied while the scores change by `vector`.
        zeros = namespace(vector).zeros_like(vector)
        # Leaves without probability can make the system singular.
        ridge = zeros + tolerances_for(self.problem, exact).noise
        leaves = Response(curvature * vector, zeros, curvature, zeros, ridge)
        falls = solve_system(tree, leaves, is_used)[1]
        return (curvature * (vector - falls))[:, : self.problem.size]


class BackOffSolver(HierarchySolver):
    """The mixture is one point on an edge: where the classes on its two sides have equal odds.

    Each edge has a share of the mixture below it, which follows from those odds alone.
    """

    def search(self, scores: Array) -> Weights:
        xp, tree, scale = namespace(scores), self.tree, self.problem.scale
        scores = widen(scores)
        by_leaf = xp.where(tree.padded(xp.ones_like(scores)) > 0, tree.padded(scores), -xp.inf)
        inside, below = [], None
        for level in reversed(tree.levels):
            inside.append(level.joined(below, by_leaf) + scale * level.numbers(scores)[0])
            below = _log_total(level, inside[-1])
        outside = xp.zeros_like(scores[:, :1]) - xp.inf
        reached = xp.ones_like(scores[:, :1])
        weights = []
        for level, odds in zip(tree.levels, reversed(inside), strict=True):
            # Only a child with more odds than all its siblings can get a share.
            is_top = odds == level.largest(odds)[:, level.parents]
            is_top &= (level.total(cast(is_top, odds.dtype)) == 1)[:, level.parents]
            others = xp.logaddexp(outside, _log_total(level, xp.where(is_top, -xp.inf, odds)))
            lengths, others = level.numbers(scores)[0], others[:, level.parents]
            share = (odds - others) / (2 * scale * at_least(lengths, 1.0))
            is_open = is_top & (lengths > 0) & (reached == 1)[:, level.parents] & (share > 0)
            share = xp.where(is_open, at_most(share, 1.0), 0.0)
            weights.append(
                xp.where(lengths > 0, share, (reached - level.total(share))[:, level.parents])
            )
            outside = (others + scale * lengths)[:, level.branches]
            reached = share[:, level.branches]
        return Weights(tree.by_leaf(weights))


def _log_total(level: TreeLevel, logs: Array) -> Array:
    xp, top = namespace(logs), level.largest(logs)
    top = xp.where(top == -xp.inf, 0.0, top)
    return top + xp.log(level.total(xp.exp(logs - top[:, level.parents])))
