"""The closed form for precision at k, with the shares of `choice`.

conjugate = min over shares from 0 to 1 that sum to k of  base(scores - strength * shares)
"""

from convfy._core.arrays import as_integers, cast, dot, marks
from convfy._core.backends import Array
from convfy._solvers.choice import AnchoredLevel, ChoiceSolver
from convfy._solvers.ties import nudge_for


class PrecisionSolver(ChoiceSolver):
    def decision(self, chosen: Array) -> Array:
        return as_integers(marks(chosen, self.problem.size))

    def shift(self, scores: Array, found: AnchoredLevel) -> tuple[Array, Array]:
        return self.lowered(scores, found), 0.0

    def mixture_risk(self, scores: Array, found: AnchoredLevel, mean: Array) -> Array:
        return -dot(self.shares(scores, found), mean) / self.k

    def break_ties(self, scores: Array, found: AnchoredLevel, mean: Array) -> Array:
        favour = self.shares(scores, found) + cast(self.link(scores), mean.dtype)
        return mean - nudge_for(scores) * (1 - favour / 2) * mean
