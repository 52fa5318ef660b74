"""The interface of a solver, and the terms that all solvers use.

    conjugate(scores) = min over mixtures of  base(scores + scale * E[loss encoding])
                                              + scale * E[decision offset]

`base` is the entropy's convex conjugate, such as logsumexp, and scale = strength / spread. A
mixture is a probability distribution over decisions, and its support those with weight above 0.
The argument of `base` is the shifted scores. Its gradient there is the mean, the estimate of the
probabilities. A mixture is optimal if all of its support has the least risk under that mean. The
link, which `predict` returns, is the heaviest decision.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

from convfy._arrays import (
    argmax,
    argsort_descending,
    backend_of,
    cast,
    dot,
    fill_rows,
    namespace,
    pick,
    positions,
    row_max,
    take,
)
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.hessian import face_basis, face_hvp
from convfy._solvers.slots import tolerances_for
from convfy.domains import Simplex

Found: TypeAlias = Any
"""The `found_type` of a solver."""


class Weights(NamedTuple):
    """What most searches find: a weight for each decision, label or leaf."""

    weights: Array


@dataclass(frozen=True)
class Solver(ABC):
    """Finds the optimal mixture of each row.

    A subclass writes `search`, and the methods that read what it found. They see (rows, size)
    scores that are centred and valid, and are never differentiated.
    """

    problem: Problem
    found_type: ClassVar[type[Any]] = Weights
    """The named tuple that `search` returns. Its arrays have the rows on their first axis."""

    @abstractmethod
    def search(self, scores: Array) -> Found:
        """Solve each row, and describe its solution in whatever way suits the other methods."""

    @abstractmethod
    def shift(self, scores: Array, found: Found) -> tuple[Array, Array | float]:
        """Return the shifted scores, and what to add to their base conjugate."""

    @abstractmethod
    def support(self, scores: Array, found: Found) -> tuple[Array, Array]:
        """Return an optimal mixture as (decisions, weights), heaviest first along axis 1."""

    def link(self, scores: Array) -> Array | None:
        """Return the heaviest decision if that takes no search, and otherwise None."""
        return None

    def heaviest(self, scores: Array, found: Found) -> Array:
        """Return the heaviest decision."""
        decision = self.link(scores)
        return self.support(scores, found)[0][:, 0] if decision is None else decision

    def heaviest_weight(self, scores: Array, found: Found) -> Array:
        """Return the weight of the heaviest decision."""
        return self.support(scores, found)[1][:, 0]

    @property
    def draws_per_row(self) -> int:
        """How many uniform numbers `draw` needs for a row."""
        return 1

    def scores_for_draw(self, scores: Array, draws: Array) -> Array:
        """Return the scores whose solution `draw` reads."""
        return scores

    def draw(self, scores: Array, found: Found, draws: Array) -> Array:
        """Return a random decision of an optimal mixture, from (rows, `draws_per_row`) numbers."""
        decisions, weights = self.support(scores, found)
        return pick(decisions, _drawn_place(weights, draws))

    @abstractmethod
    def break_ties(self, scores: Array, found: Found, mean: Array) -> Array:
        """Move `mean` so that its one Bayes decision is the heaviest; see `_solvers.ties`."""

    def logits(self, scores: Array, found: Found) -> Array:
        """Return scores whose softmax or sigmoid is the tie-broken mean, for Shannon's entropy."""
        xp, domain, shifted = namespace(scores), self.problem.domain, self.shift(scores, found)[0]
        conjugate, mean = self.problem.conjugate(shifted)
        tie_broken = cast(self.break_ties(scores, found, mean), mean.dtype)
        # The shifted scores keep what a probability near 0 or 1 has lost to rounding.
        exact = shifted - conjugate[:, None] if domain == Simplex() else shifted
        has_moved = (tie_broken != mean) & (
            tie_broken >= float(xp.finfo(mean.dtype).smallest_normal)
        )
        return xp.where(has_moved, domain.scores(self.problem.entropy, tie_broken), exact)

    def mixture_risk(self, scores: Array, found: Found, mean: Array) -> Array:
        """Return the risk under `mean` of a decision drawn from the mixture."""
        decisions, weights = self.support(scores, found)
        return dot(weights, self.problem.task.risk(decisions, mean[:, None]))

    def face(self, scores: Array, found: Found, mean: Array) -> tuple[Array, ...]:
        """Describe the decisions that can carry weight, for `face_hvp`."""
        mean = self._snap_to_bounds(mean)
        return face_basis(self.problem, *self.support(scores, found), mean), mean

    def _snap_to_bounds(self, mean: Array) -> Array:
        # A sparse mean can be left a hair above 0, where its curvature would count in full.
        return self.problem.domain._snapped(mean, 4 * tolerances_for(self.problem, mean).gap)

    def face_hvp(self, face: tuple[Array, ...], mean: Array, vector: Array) -> Array:
        """Multiply `vector` by the Hessian, in code that is differentiable in `mean`."""
        basis, exact = face
        return face_hvp(self.problem, basis, with_value(mean, exact), cast(vector, exact.dtype))

    def evaluate(self, scores: Array, found: Found) -> tuple[Array, Array]:
        """Return the convolved conjugate and the mean."""
        shifted, offset = self.shift(scores, found)
        conjugate, mean = self.problem.conjugate(shifted)
        return conjugate + offset, mean

    def for_rows(self, table: Array) -> Self:
        """Return the solver for rows with these costs; see `Problem.for_rows`."""
        problem = self.problem.for_rows(table)
        return self if problem is self.problem else replace(self, problem=problem)


class ListedSolver(Solver):
    """For a task whose decisions are 0, 1, ..., and few enough for each to have a weight."""

    def weights(self, scores: Array, found: Found) -> Array:
        """Return the weight of every decision."""
        weights: Array = found.weights
        return weights

    def support(self, scores: Array, found: Found) -> tuple[Array, Array]:
        weights = self.weights(scores, found)
        return listed_mixture(weights, argsort_descending(weights))

    def heaviest_weight(self, scores: Array, found: Found) -> Array:
        return row_max(self.weights(scores, found))[:, 0]

    def draw(self, scores: Array, found: Found, draws: Array) -> Array:
        return _drawn_place(self.weights(scores, found), draws)


def _drawn_place(weights: Array, draws: Array) -> Array:
    """Return a place by its weight. Rounding cannot lead to one without weight."""
    totals = namespace(weights).cumulative_sum(weights, axis=1)
    is_reached = (totals > draws * totals[:, -1:]) & (weights > 0)
    return argmax(cast(is_reached, weights.dtype))


def with_value(mean: Array, exact: Array) -> Array:
    """Return the value of `exact`, with the derivatives of `mean`."""
    return exact + cast(mean - backend_of(mean).detach(mean), exact.dtype)


def heaviest_first(decisions: Array, weights: Array, order: Array) -> tuple[Array, Array]:
    """Put the slots of a mixture in `order`, and cut the slots that no row uses.

    Slots of weight 0 repeat the heaviest decision, so that every slot is a valid decision.
    """
    order = order[:, : used_columns(weights > 0)]
    decisions, weights = take(decisions, order), take(weights, order)
    return fill_rows(weights == 0, decisions[:, :1], decisions), weights


def listed_mixture(weights: Array, order: Array) -> tuple[Array, Array]:
    """Like `heaviest_first`, from the weight of each of the decisions 0, 1, ..."""
    decisions = namespace(weights).broadcast_to(positions(weights.shape[1], weights), weights.shape)
    return heaviest_first(decisions, weights, order)


def used_columns(used: Array) -> int:
    """Return the most entries that a row of the mask sets, or its width where shapes are static."""
    backend = backend_of(used)
    if backend.static_shapes or not used.shape[0]:
        return int(used.shape[1])
    return max(1, int(backend.xp.max(backend.xp.sum(used, axis=1))))


class Nothing(NamedTuple):
    """What the search finds."""


class NoStrengthSolver(Solver):
    """Puts all the weight on the Bayes decision for the mean."""

    found_type = Nothing

    def search(self, scores: Array) -> Nothing:
        return Nothing()

    def shift(self, scores: Array, found: Nothing) -> tuple[Array, Array | float]:
        return scores, 0.0

    def support(self, scores: Array, found: Nothing) -> tuple[Array, Array]:
        _, mean = self.problem.conjugate(scores)
        decisions = self.problem.task._best_decision_by_scores(mean, scores)
        return decisions[:, None], namespace(scores).ones_like(scores[:, :1])

    def break_ties(self, scores: Array, found: Nothing, mean: Array) -> Array:
        return mean

    def face(self, scores: Array, found: Nothing, mean: Array) -> tuple[Array, ...]:
        return ()

    def face_hvp(self, face: tuple[Array, ...], mean: Array, vector: Array) -> Array:
        return self.problem.base_hvp(mean, vector)
