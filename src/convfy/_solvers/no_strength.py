"""Strength 0, where the loss is the ordinary Fenchel-Young loss and there is nothing to solve."""

from typing import Any

from convfy._core.backends import Array, namespace
from convfy._solvers.base import Solver


class NoStrengthSolver(Solver):
    """Puts all the weight on the Bayes decision for the mean."""

    def search(self, scores: Array) -> tuple[Array, ...]:
        return ()

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        return scores, 0.0

    def support(self, scores: Array, found: Any) -> tuple[Array, Array]:
        _, mean = self.problem.conjugate(scores)
        decisions = self.problem.task.best_decision_by_scores(mean, scores)
        return decisions[:, None], namespace(scores).ones_like(scores[:, :1])

    def face(self, scores: Array, found: Any, mean: Array) -> tuple[Array, ...]:
        return ()

    def face_hvp(self, face: Any, mean: Array, vector: Array) -> Array:
        return self.problem.base_hvp(mean, vector)
