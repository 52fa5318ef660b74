"""0-1 loss, by a Euclidean projection on the simplex, as in sparsemax.

    min over weights in the simplex of  base(scores + strength * (1 - weights))

For every entropy the optimum lowers the top scores to a common level, the projection's threshold:

    sum(max(scores - level, 0)) = strength,    weights = max(scores - level, 0) / strength
"""

from typing import NamedTuple

from convfy._arrays import argmax, at_least, at_most, average, cast, dot, namespace
from convfy._arrays.roots import projection_threshold
from convfy._arrays.types import Array
from convfy._solvers.base import ListedSolver
from convfy._solvers.ties import nudge_for, tilt


class Level(NamedTuple):
    level: Array
    """What the top scores are lowered to, as (rows, 1)."""


class ZeroOneSolver(ListedSolver):
    found_type = Level

    def search(self, scores: Array) -> Level:
        return Level(projection_threshold(scores, self.problem.strength))

    def shift(self, scores: Array, found: Level) -> tuple[Array, Array | float]:
        # The constant stays out of the scores, where a large strength would round them away.
        return at_most(scores - found.level, 0.0), found.level[:, 0] + self.problem.strength

    def link(self, scores: Array) -> Array:
        return argmax(scores)

    def weights(self, scores: Array, found: Level) -> Array:
        return at_least(scores - found.level, 0.0) / self.problem.strength

    def break_ties(self, scores: Array, found: Level, mean: Array) -> Array:
        priority = self.weights(scores, found) + cast(scores == 0, mean.dtype)
        return tilt(mean, priority, nudge_for(scores))

    def mixture_risk(self, scores: Array, found: Level, mean: Array) -> Array:
        return dot(self.weights(scores, found), 1 - mean)

    def face(self, scores: Array, found: Level, mean: Array) -> tuple[Array, ...]:
        return (scores > found.level,)

    def face_hvp(self, face: tuple[Array, ...], mean: Array, vector: Array) -> Array:
        # The lowered scores move together, by their average. Measuring from that average makes
        # the product exactly 0 where all scores are lowered.
        (is_lowered,) = face
        relative = namespace(mean).where(is_lowered, 0.0, vector - average(vector, is_lowered))
        return self.problem.base_hvp(mean, relative)
