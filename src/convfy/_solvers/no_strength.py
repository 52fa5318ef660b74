"""Strength 0, where the loss is the ordinary Fenchel-Young loss and there is nothing to solve.

conjugate = base(scores)
"""

from typing import NamedTuple

from convfy._core.backends import Array, namespace
from convfy._solvers.base import Solver


class Nothing(NamedTuple):
    """What the search finds."""


class NoStrengthSolver(Solver[Nothing]):
    """Puts all the weight on the Bayes decision for the mean."""

    found_type = Nothing

    def search(self, scores: Array) -> Nothing:
        return Nothing()

    def shift(self, scores: Array, found: Nothing) -> tuple[Array, Array]:
        return scores, 0.0

    def support(self, scores: Array, found: Nothing) -> tuple[Array, Array]:
        _, mean = self.problem.conjugate(scores)
        decisions = self.problem.task.best_decision_by_scores(mean, scores)
        return decisions[:, None], namespace(scores).ones_like(scores[:, :1])

    def break_ties(self, scores: Array, found: Nothing, mean: Array) -> Array:
        return mean

    def face(self, scores: Array, found: Nothing, mean: Array) -> tuple[Array, ...]:
        return ()

    def face_hvp(self, face: tuple[Array, ...], mean: Array, vector: Array) -> Array:
        return self.problem.base_hvp(mean, vector)
