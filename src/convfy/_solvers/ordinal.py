"""Ordinal error, by a binary search and then Newton's method in one variable.

    min over lower, and weight from 0 to 1, of
        base(scores + scale * ((1 - weight) * loss(lower, .) + weight * loss(lower + 1, .)))

The optimal mixture holds two neighbouring levels. The objective is convex along the path through
the levels, so the sign of its slope leads to the minimum. Where a loop must take a fixed number of
steps, bisection replaces Newton's method.
"""

import math
from typing import NamedTuple

from convfy._arrays import (
    at_least,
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
from convfy._arrays.roots import binary_search, bisect, bisection_steps, newton
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.base import Solver, heaviest_first
from convfy._solvers.slots import encode, tolerances_for
from convfy._solvers.ties import margin_share, move_past_boundary, nudge_for
from convfy.tasks import Ordinal


class Neighbours(NamedTuple):
    lower: Array
    weight: Array
    """The weight of the level above `lower`."""


class OrdinalSolver(Solver):
    problem: Problem[Ordinal]
    found_type = Neighbours

    def line(self, scores: Array, lower: Array) -> tuple[Array, Array]:
        """Return the shifted scores for the level `lower`, and their change up to the next."""
        task, size, scale = self.problem.task, self.problem.size, self.problem.scale
        here, above = (task.loss_encoding(level, size) for level in (lower, lower + 1))
        return scores + cast(scale * here, scores.dtype), cast(scale * (above - here), scores.dtype)

    def search(self, scores: Array) -> Neighbours:
        backend, problem = backend_of(scores), self.problem
        xp = backend.xp

        def slope(start: Array, change: Array, weight: Array) -> Array:
            return row_sum(problem.conjugate(start + weight * change)[1] * change)[:, 0]

        def falls_past(level: Array) -> Array:
            start, change = self.line(scores, level)
            end = start + change
            return row_sum(problem.entropy.odds(end - row_max(end)) * change)[:, 0] < 0

        lower = binary_search(falls_past, problem.size - 2, scores)
        start, change = self.line(scores, lower)
        if not backend.can_stop_early(scores):
            zeros = xp.zeros_like(scores[:, 0])
            steps = bisection_steps(scores) + math.ceil(math.log2(1 + problem.strength))
            ends = zeros, zeros + 1
            low, high, share = bisect(lambda at: slope(start, change, at[:, None]), *ends, steps)
            return Neighbours(lower, low + share * (high - low))

        # The change falls from the first class to the last. In this unit no square underflows.
        width = change[:, :1] - change[:, -1:]
        unit = change / width

        def slope_and_curvature(weight: Array) -> tuple[Array, Array]:
            mean = problem.conjugate(start + weight * change)[1]
            curvature = problem.entropy.curvature(mean)
            centred = unit - row_sum(curvature * unit) / row_sum(curvature)
            return row_sum(mean * unit), width * row_sum(curvature * centred * centred)

        weight = newton(slope_and_curvature, 2.0 ** -bisection_steps(scores) / width)
        return Neighbours(lower, weight[:, 0])

    def shift(self, scores: Array, found: Neighbours) -> tuple[Array, Array | float]:
        start, change = self.line(scores, found.lower)
        return start + found.weight[:, None] * change, 0.0

    def heaviest(self, scores: Array, found: Neighbours) -> Array:
        # A tie, to within what the search resolves, goes to the lower level.
        xp, (lower, weight) = namespace(scores), found
        return xp.where(weight > 0.5 + 64 * float(xp.finfo(weight.dtype).eps), lower + 1, lower)

    def break_ties(self, scores: Array, found: Neighbours, mean: Array) -> Array:
        xp, problem, (lower, weight) = namespace(scores), self.problem, found
        chosen, mean = self.heaviest(scores, found), widen(mean)
        rival, nudge = 2 * lower + 1 - chosen, nudge_for(scores)
        if problem.task.error != "squared":
            # A level is the quantile over a range as wide as its probability, and the step from
            # one end of that range, of up to half the nudge, must not pass the other.
            lacking = at_least(0.6 * nudge - pick(mean, chosen), 0.0)[:, None]
            mean = mean + lacking * (cast(one_hot(chosen, problem.size), mean.dtype) - mean)
        edge = encode(problem, rival, mean)[0] - encode(problem, chosen, mean)[0]
        share = margin_share(xp.maximum(weight, 1 - weight), xp.minimum(weight, 1 - weight))
        return move_past_boundary(problem.domain, mean, edge, dot(edge, mean), share, nudge)

    def face(self, scores: Array, found: Neighbours, mean: Array) -> tuple[Array, ...]:
        # More levels tie only across classes without probability, and then add no direction.
        xp, problem, mean = namespace(mean), self.problem, self._snap_to_bounds(widen(mean))
        edge = encode(problem, found.lower + 1, mean)[0] - encode(problem, found.lower, mean)[0]
        is_tied = xp.abs(dot(edge, mean)) <= tolerances_for(problem, scores).noise
        is_held = is_tied | ((found.weight > 0) & (found.weight < 1))
        is_held &= dot(edge, problem.base_hvp(mean, edge)) > float(xp.finfo(mean.dtype).eps) ** 2
        return fill_rows(~is_held, 0.0, edge)[:, None], mean

    def support(self, scores: Array, found: Neighbours) -> tuple[Array, Array]:
        xp, (lower, weight) = namespace(scores), found
        first = self.heaviest(scores, found) - lower
        pairs = ((lower, lower + 1), (1 - weight, weight), (first, 1 - first))
        return heaviest_first(*(xp.stack(pair, axis=1) for pair in pairs))
