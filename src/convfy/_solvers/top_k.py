"""Closed forms for choosing k items: top-k and precision at k.

Item j is chosen with the share clip((score_j - level) / strength, 0, 1), and its score is lowered
by the strength times that share. The level makes the shares sum to k.
"""

from abc import abstractmethod
from typing import Any

from convfy._core.arrays import (
    as_integers,
    at_least,
    best_first,
    cast,
    dot,
    fill_rows,
    marks,
    pick,
    positions,
    take,
)
from convfy._core.backends import Array, namespace
from convfy._core.roots import count_while
from convfy._solvers.base import Solver
from convfy._solvers.permutations import decompose, items_at
from convfy._solvers.shuffling import shuffled_ranking
from convfy._solvers.ties import nudge_for, tilt
from convfy._solvers.zero_one import average
from convfy.entropies import Squared
from convfy.tasks import PrecisionAtK, TopK


class _CappedSolver(Solver):
    """`search` finds (a score, the level less that score), with last axes of length 1."""

    @property
    def k(self) -> int:
        task = self.problem.task
        assert isinstance(task, TopK | PrecisionAtK)
        return task.k

    @abstractmethod
    def decision(self, chosen: Array) -> Array:
        """Turn k item indices, best first, into a decision."""

    def search(self, scores: Array) -> tuple[Array, ...]:
        xp, strength, k = namespace(scores), self.problem.strength, self.k
        ranked = -xp.sort(-scores, axis=-1, stable=False)

        def is_full(place: Array) -> Array:
            lead = ranked - pick(ranked, place)[:, None]
            return xp.sum(xp.clip(lead / strength + 1, 0.0, 1.0), axis=-1) < k

        full = count_while(is_full, k - 1, scores)[:, None]
        anchor = take(ranked, full)
        rest = xp.where(positions(scores.shape[1], scores) >= full, ranked - anchor, -xp.inf)
        level = Squared().threshold(rest, strength * cast(k - full, scores.dtype))
        # With fewer than k items that are not masked, each has a full share.
        return anchor, xp.where(anchor == -xp.inf, 0.0, level)

    def shares(self, scores: Array, found: Any) -> Array:
        """Return the chance that the mixture chooses each item that is not masked."""
        xp = namespace(scores)
        shares = xp.clip((scores - found[0] - found[1]) / self.problem.strength, 0.0, 1.0)
        return xp.where(scores == -xp.inf, 0.0, shares)

    def lowered(self, scores: Array, found: Any) -> Array:
        """Return the scores less the strength times their shares."""
        xp, shares = namespace(scores), self.shares(scores, found)
        levelled = xp.where(shares > 0, found[0] + found[1], scores)
        return xp.where(shares == 1, scores - self.problem.strength, levelled)

    def link(self, scores: Array) -> Array:
        return self.decision(best_first(scores)[:, : self.k])

    def support(self, scores: Array, found: Any) -> tuple[Array, Array]:
        xp, order = namespace(scores), best_first(scores)
        profile = cast(positions(scores.shape[1], scores) < self.k, scores.dtype)
        shares = fill_rows(
            found[0][:, 0] == -xp.inf, profile, take(self.shares(scores, found), order)
        )
        places, weights = decompose(shares, profile, lambda it: xp.sort(it[:, : self.k], axis=-1))
        return self.decision(items_at(order, places)), weights

    def heaviest_weight(self, scores: Array, found: Any) -> Array:
        xp, order = namespace(scores), best_first(scores)
        last_in, first_out = xp.unstack(
            take(self.shares(scores, found), order[:, self.k - 1 : self.k + 1]), axis=1
        )
        return xp.where(found[0][:, 0] == -xp.inf, 1.0, xp.minimum(last_in, 1 - first_out))

    @property
    def draws_per_row(self) -> int:
        return 1 + self.problem.size

    def draw(self, scores: Array, found: Any, draws: Array) -> Array:
        ranking = shuffled_ranking(lambda it: self.lowered(it, self.search(it)), scores, draws)
        chosen = namespace(scores).sort(ranking[:, : self.k], axis=-1)
        return self.decision(take(chosen, best_first(take(scores, chosen))))

    def face(self, scores: Array, found: Any, mean: Array) -> tuple[Array, ...]:
        # A share that rounding alone keeps from 0 or 1 does not move with the others.
        xp, shares = namespace(scores), self.shares(scores, found)
        margin = 8 * float(xp.finfo(scores.dtype).eps)
        return ((shares > margin) & (shares < 1 - margin),)

    def face_hvp(self, face: Any, mean: Array, vector: Array) -> Array:
        levelled = namespace(mean).where(face[0], average(vector, face[0]), vector)
        return self.problem.base_hvp(mean, levelled)


class TopKSolver(_CappedSolver):
    def decision(self, chosen: Array) -> Array:
        return chosen

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        return self.lowered(scores, found), self.problem.strength

    def mixture_risk(self, scores: Array, found: Any, mean: Array) -> Array:
        return dot(1 - self.shares(scores, found), mean)

    def break_ties(self, scores: Array, found: Any, mean: Array) -> Array:
        # The k classes are also listed in order, so each of their places has a step of its own.
        places = cast(namespace(scores).argsort(best_first(scores), axis=-1), mean.dtype)
        steps = at_least(1 - places / self.k, 0.0)
        return tilt(mean, self.shares(scores, found) + steps, nudge_for(scores))


class PrecisionSolver(_CappedSolver):
    def decision(self, chosen: Array) -> Array:
        return as_integers(marks(chosen, self.problem.size))

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        return self.lowered(scores, found), 0.0

    def mixture_risk(self, scores: Array, found: Any, mean: Array) -> Array:
        return -dot(self.shares(scores, found), mean) / self.k

    def break_ties(self, scores: Array, found: Any, mean: Array) -> Array:
        favour = self.shares(scores, found) + cast(self.link(scores), mean.dtype)
        return mean - nudge_for(scores) * (1 - favour / 2) * mean
