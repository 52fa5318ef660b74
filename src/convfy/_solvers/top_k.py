"""The closed form for top-k error, with the shares of `choice`.

conjugate = min over shares from 0 to 1 that sum to k of  base(scores + strength * (1 - shares))
"""

from convfy._core.arrays import cast, dot, positions, scatter
from convfy._core.backends import Array
from convfy._solvers.choice import AnchoredLevel, ChoiceSolver
from convfy._solvers.ties import nudge_for, tilt


class TopKSolver(ChoiceSolver):
    def decision(self, chosen: Array) -> Array:
        return chosen

    def shift(self, scores: Array, found: AnchoredLevel) -> tuple[Array, Array]:
        return self.lowered(scores, found), self.problem.strength

    def mixture_risk(self, scores: Array, found: AnchoredLevel, mean: Array) -> Array:
        return dot(1 - self.shares(scores, found), mean)

    def break_ties(self, scores: Array, found: AnchoredLevel, mean: Array) -> Array:
        # The k classes are also listed in order, so each of their places has a step of its own.
        heights = 1 - cast(positions(self.k, mean), mean.dtype) / self.k
        steps = scatter(self.link(scores), heights, self.problem.size)
        return tilt(mean, self.shares(scores, found) + steps, nudge_for(scores))
