"""Top-k error and precision at k, by a projection on the capped simplex.

    min over shares from 0 to 1 that sum to k of  base(scores - strength * shares)

An item's share is the probability that the mixture chooses it. For every entropy the optimum is

    shares = clip((scores - level) / strength, 0, 1),  at the level where they sum to k

The level is found by sorting or, where a sort is slow, by Michelot's algorithm.
"""

from abc import abstractmethod
from typing import NamedTuple

from convfy._arrays import (
    argsort_descending,
    as_integers,
    at_least,
    at_most,
    average,
    backend_of,
    cast,
    dot,
    multi_hot,
    namespace,
    pick,
    positions,
    row_max,
    row_sum,
    scatter,
    sum_and_count,
    take,
    top_k_indices,
    top_k_values,
    widen,
)
from convfy._arrays.roots import binary_search, projection_threshold, raise_until_fixed
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.base import Solver, used_columns
from convfy._solvers.permutations import items_at
from convfy._solvers.subsets import draw_subset, subset_mixture
from convfy._solvers.ties import nudge_for, tilt
from convfy.tasks import PrecisionAtK, TopK


class AnchoredLevel(NamedTuple):
    """The level in two parts, each (rows, 1), so that a small strength is not rounded away."""

    anchor: Array
    """A score near the level, or -inf if fewer than k items are not masked."""
    offset: Array


class TopKSharesSolver(Solver):
    problem: Problem[TopK | PrecisionAtK]
    found_type = AnchoredLevel

    @property
    def k(self) -> int:
        return self.problem.task.k

    @abstractmethod
    def decision(self, chosen: Array) -> Array:
        """Turn k item indices, best first, into a decision."""

    def search(self, scores: Array) -> AnchoredLevel:
        backend = backend_of(scores)
        anchor, offset = (self._by_passes if backend.sorts_slowly else self._by_sorting)(scores)
        # With fewer than k items that are not masked, each has a full share.
        return AnchoredLevel(anchor, backend.xp.where(anchor == -backend.xp.inf, 0.0, offset))

    def _by_passes(self, scores: Array) -> tuple[Array, Array]:
        """Use Michelot's algorithm, from one strength below the k-th score, which is the anchor."""
        xp, strength, k = namespace(scores), self.problem.strength, self.k
        leaders = top_k_values(scores, k)
        anchor = leaders[:, -1:]
        # Entry j is what the last j + 1 of the k leaders lack to full shares, at the anchor.
        lacking = xp.flip(at_most(leaders - anchor - strength, 0.0), axis=1)
        lacking = xp.cumulative_sum(lacking, axis=1)
        sharing = cast(positions(k, scores) + 1, scores.dtype)

        # Each possible count of shares that are 1 gives a level. The true count gives the lowest.
        def bound(below: Array, level: Array) -> Array:
            total, count = sum_and_count(below, below >= level)
            return -row_max(-(total + lacking) / (at_least(count - k, 0.0) + sharing))

        below = at_most(scores - anchor, 0.0)
        return anchor, raise_until_fixed(bound, below, xp.zeros_like(anchor) - strength)

    def _by_sorting(self, scores: Array) -> tuple[Array, Array]:
        """Count the full shares, and anchor the level at the best score of the other items."""
        xp, strength, k = namespace(scores), self.problem.strength, self.k
        ranked = top_k_values(scores, scores.shape[1])

        def is_full(place: Array) -> Array:
            lead = ranked - pick(ranked, place)[:, None]
            return xp.sum(xp.clip(lead / strength + 1, 0.0, 1.0), axis=-1) < k

        full = binary_search(is_full, k - 1, scores)[:, None]
        anchor = take(ranked, full)
        rest = xp.where(positions(scores.shape[1], scores) >= full, ranked - anchor, -xp.inf)
        return anchor, projection_threshold(rest, strength * cast(k - full, scores.dtype))

    def shares(self, scores: Array, found: AnchoredLevel) -> Array:
        """Return the chance that the mixture chooses each item that is not masked."""
        xp = namespace(scores)
        shares = xp.clip((scores - found.anchor - found.offset) / self.problem.strength, 0.0, 1.0)
        return xp.where(scores == -xp.inf, 0.0, shares)

    def lowered(self, scores: Array, found: AnchoredLevel) -> Array:
        """Return the scores less the strength times their shares."""
        xp, shares = namespace(scores), self.shares(scores, found)
        levelled = xp.where(shares > 0, found.anchor + found.offset, scores)
        return xp.where(shares == 1, scores - self.problem.strength, levelled)

    def link(self, scores: Array) -> Array:
        return self.decision(top_k_indices(scores, self.k))

    def _filled_shares(self, scores: Array, found: AnchoredLevel) -> Array:
        """Return shares that sum to k also where masked items must fill the decision up."""
        xp = namespace(scores)
        masked = cast(scores == -xp.inf, scores.dtype)
        lacking = self.k - scores.shape[1] + row_sum(masked)
        fillers = masked * cast(xp.cumulative_sum(masked, axis=1) <= lacking, scores.dtype)
        return self.shares(scores, found) + fillers

    def support(self, scores: Array, found: AnchoredLevel) -> tuple[Array, Array]:
        shares = self._filled_shares(scores, found)
        order = top_k_indices(scores, max(self.k + 1, used_columns(shares > 0)))
        places, weights = subset_mixture(widen(take(shares, order)), self.k)
        return self.decision(items_at(order, places)), weights

    def heaviest_weight(self, scores: Array, found: AnchoredLevel) -> Array:
        xp, edge = namespace(scores), top_k_values(scores, self.k + 1)[:, -2:]
        last_in, first_out = xp.unstack(self.shares(edge, found), axis=1)
        return xp.where(found.anchor[:, 0] == -xp.inf, 1.0, xp.minimum(last_in, 1 - first_out))

    def draw(self, scores: Array, found: AnchoredLevel, draws: Array) -> Array:
        chosen = draw_subset(self._filled_shares(scores, found), self.k, draws)
        return self.decision(take(chosen, argsort_descending(take(scores, chosen))))

    def face(self, scores: Array, found: AnchoredLevel, mean: Array) -> tuple[Array, ...]:
        # A share that rounding alone keeps from 0 or 1 does not move with the others.
        xp, shares = namespace(scores), self.shares(scores, found)
        margin = 8 * float(xp.finfo(scores.dtype).eps)
        return ((shares > margin) & (shares < 1 - margin),)

    def face_hvp(self, face: tuple[Array, ...], mean: Array, vector: Array) -> Array:
        (is_partial,) = face
        levelled = namespace(mean).where(is_partial, average(vector, is_partial), vector)
        return self.problem.base_hvp(mean, levelled)


class TopKSolver(TopKSharesSolver):
    def decision(self, chosen: Array) -> Array:
        return chosen

    def shift(self, scores: Array, found: AnchoredLevel) -> tuple[Array, Array | float]:
        return self.lowered(scores, found), self.problem.strength

    def mixture_risk(self, scores: Array, found: AnchoredLevel, mean: Array) -> Array:
        return dot(1 - self.shares(scores, found), mean)

    def break_ties(self, scores: Array, found: AnchoredLevel, mean: Array) -> Array:
        # The k classes are also listed in order, so each of their places has a step of its own.
        heights = 1 - cast(positions(self.k, mean), mean.dtype) / self.k
        steps = scatter(self.link(scores), heights, self.problem.size)
        return tilt(mean, self.shares(scores, found) + steps, nudge_for(scores))


class PrecisionSolver(TopKSharesSolver):
    def decision(self, chosen: Array) -> Array:
        return as_integers(multi_hot(chosen, self.problem.size))

    def shift(self, scores: Array, found: AnchoredLevel) -> tuple[Array, Array | float]:
        return self.lowered(scores, found), 0.0

    def mixture_risk(self, scores: Array, found: AnchoredLevel, mean: Array) -> Array:
        return -dot(self.shares(scores, found), mean) / self.k

    def break_ties(self, scores: Array, found: AnchoredLevel, mean: Array) -> Array:
        priority = self.shares(scores, found) + cast(self.link(scores), mean.dtype)
        return mean - nudge_for(scores) * (1 - priority / 2) * mean
