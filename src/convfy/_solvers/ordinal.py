"""The solution for ordinal loss: a mixture of two neighbouring levels, found by bisection."""

import math
from typing import Any

from convfy._core.arrays import at_least, cast, dot, one_hot, pick, widen
from convfy._core.backends import Array, namespace
from convfy._core.roots import bisect, count_while, half_the_bits
from convfy._solvers.active_set.newton_step import encode
from convfy._solvers.base import Solver, heaviest_first
from convfy._solvers.ties import lead_share, nudge_for, overtake
from convfy.tasks import Ordinal


class OrdinalSolver(Solver):
    """`search` finds (the lower level, the weight of the upper one)."""

    @property
    def is_quantile(self) -> bool:
        """Whether the Bayes decision is a quantile, as the median is for absolute error."""
        task = self.problem.task
        assert isinstance(task, Ordinal)
        return task.error != "squared"

    def line(self, scores: Array, lower: Array) -> tuple[Array, Array]:
        """Return the shifted scores for the level `lower`, and their change up to the next."""
        task, size, scale = self.problem.task, self.problem.size, self.problem.scale
        here, above = (task.loss_encoding(level, size) for level in (lower, lower + 1))
        return scores + cast(scale * here, scores.dtype), cast(scale * (above - here), scores.dtype)

    def search(self, scores: Array) -> tuple[Array, ...]:
        xp, problem = namespace(scores), self.problem

        def slope(start: Array, change: Array, weight: Array) -> Array:
            return dot(problem.conjugate(start + weight * change)[1], change)

        # The objective is convex along the path through the levels.
        lower = count_while(
            lambda at: slope(*self.line(scores, at), 1.0) < 0, problem.size - 2, scores
        )
        line, zeros = self.line(scores, lower), xp.zeros_like(scores[:, 0])
        steps = half_the_bits(scores) + math.ceil(math.log2(1 + problem.strength))
        low, high, share = bisect(lambda w: slope(*line, w[:, None]), zeros, zeros + 1, steps)
        return lower, low + share * (high - low)

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        start, change = self.line(scores, found[0])
        return start + found[1][:, None] * change, 0.0

    def heaviest(self, scores: Array, found: Any) -> Array:
        # A tie, to within what the search resolves, goes to the lower level.
        xp, (lower, weight) = namespace(scores), found
        return xp.where(weight > 0.5 + 64 * float(xp.finfo(weight.dtype).eps), lower + 1, lower)

    def break_ties(self, scores: Array, found: Any, mean: Array) -> Array:
        xp, problem, (lower, weight) = namespace(scores), self.problem, found
        chosen, mean = self.heaviest(scores, found), widen(mean)
        rival, nudge = 2 * lower + 1 - chosen, nudge_for(scores)
        if self.is_quantile:
            # A level is the quantile over a range as wide as its probability, and the step from
            # one end of that range, of up to half the nudge, must not pass the other.
            lacking = at_least(0.6 * nudge - pick(mean, chosen), 0.0)[:, None]
            mean = mean + lacking * (cast(one_hot(chosen, problem.size), mean.dtype) - mean)
        edge = encode(problem, rival, mean)[0] - encode(problem, chosen, mean)[0]
        share = lead_share(xp.maximum(weight, 1 - weight), xp.minimum(weight, 1 - weight))
        return overtake(problem.domain, mean, edge, dot(edge, mean), share, nudge)

    def support(self, scores: Array, found: Any) -> tuple[Array, Array]:
        xp, (lower, weight) = namespace(scores), found
        first = self.heaviest(scores, found) - lower
        pairs = ((lower, lower + 1), (1 - weight, weight), (first, 1 - first))
        return heaviest_first(*(xp.stack(pair, axis=1) for pair in pairs))
