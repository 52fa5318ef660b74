"""Deferral, by bisection on the multiplier of the constraint that the weights sum to 1.

    min over a mixture's weights of  base(scores - strength * weights) + strength * <weights, fees>

A decision's gain is a class's probability, or an expert's chance of being right less the fee. At
the optimum the best decisions are lowered to a common gain, and each one's weight is how far its
score falls, over the strength.
"""

from convfy._arrays import (
    argmax,
    at_least,
    at_most,
    cast,
    dot,
    namespace,
    one_hot,
    row_max,
    row_sum,
)
from convfy._arrays.roots import bisect, bisection_steps
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.base import ListedSolver, Weights
from convfy._solvers.ties import margin_share, nudge_for, tilt
from convfy.tasks import Defer


class DeferSolver(ListedSolver):
    problem: Problem[Defer]

    def fees(self, scores: Array) -> Array:
        return cast(self.problem.task._fee_by_decision(self.problem.size, scores), scores.dtype)

    def search(self, scores: Array) -> Weights:
        xp, problem = namespace(scores), self.problem
        entropy, strength, split = problem.entropy, problem.strength, -len(problem.task.fees)
        classes, experts, fees = scores[:, :split], scores[:, split:], self.fees(scores)[split:]

        def falls(position: Array) -> list[Array]:
            # Below 0 the position is the classes' level, in strengths. Above, no class is
            # lowered, and it is how far the experts' gain is above the best class's.
            excess = classes - strength * at_most(position, 0.0)
            top = entropy.probability(-entropy.threshold(at_most(excess, 0.0), 1.0))
            chance = top + at_least(position, 0.0) + fees
            fall = xp.where(chance < 1, experts - entropy.binary_slope(at_most(chance, 1.0)), 0.0)
            return [at_least(excess, 0.0), at_least(fall, 0.0)]

        def unspent(position: Array) -> Array:
            classes, experts = map(row_sum, falls(position))
            return strength - (classes + experts)

        def weights(position: Array) -> Array:
            return xp.concat(falls(position), axis=-1) / strength

        ones, steps = xp.ones_like(scores[:, :1]), 2 * bisection_steps(scores)
        low, high, _ = bisect(unspent, -ones, ones, steps)
        # The weights can jump between the ends, by 1 / strength, so they are interpolated
        # between those of the two ends, to a sum of 1.
        light = weights(high)
        jump = at_least(weights(low) - light, 0.0)
        total, missing = row_sum(jump), at_least(1 - row_sum(light), 0.0)
        filled = light + jump * (missing / xp.where(total > 0, total, 1.0))
        return Weights(filled / row_sum(filled))

    def shift(self, scores: Array, found: Weights) -> tuple[Array, Array | float]:
        strength = self.problem.strength
        return scores - strength * found.weights, strength * dot(found.weights, self.fees(scores))

    def heaviest(self, scores: Array, found: Weights) -> Array:
        return argmax(found.weights)

    def break_ties(self, scores: Array, found: Weights, mean: Array) -> Array:
        xp, (weights,), fees = namespace(scores), found, self.fees(scores)
        split, nudge = -len(self.problem.task.fees), nudge_for(scores)
        is_chosen = one_hot(self.heaviest(scores, found), scores.shape[1])
        priority = weights + cast(is_chosen, weights.dtype)
        classes = tilt(mean[:, :split], priority[:, :split], nudge / 2)
        # A chosen expert rises above the best class, and the others fall below what is chosen.
        experts, fees, is_chosen = mean[:, split:], fees[split:], is_chosen[:, split:]
        best = row_max(classes)
        heaviest = row_max(weights)
        risen = at_most(xp.maximum(experts, best + fees + nudge * (1 + heaviest) / 4), 1.0)
        best = row_max(xp.where(is_chosen, risen - fees, best))
        ceiling = best + fees - nudge / 2 * margin_share(heaviest, weights[:, split:])
        fallen = xp.minimum(experts, at_least(ceiling, 0.0))
        return xp.concat([classes, xp.where(is_chosen, risen, fallen)], axis=-1)

    def mixture_risk(self, scores: Array, found: Weights, mean: Array) -> Array:
        return dot(found.weights, self.fees(scores) - mean)
