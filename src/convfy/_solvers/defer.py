"""The solution for deferral: the best classes and experts are lowered to a common worth.

A class is worth its probability, and an expert the chance of being right less the fee. Each one's
weight is how far its score falls, over the strength; bisection makes the weights sum to 1.
"""

from typing import Any

from convfy._core.arrays import at_least, at_most, best_first, cast, dot, one_hot, positions
from convfy._core.backends import Array, namespace
from convfy._core.roots import bisect, half_the_bits
from convfy._solvers.base import Solver, heaviest_first
from convfy._solvers.ties import lead_share, nudge_for, tilt
from convfy.tasks import Defer


class DeferSolver(Solver):
    """`search` finds (the weight of every decision,)."""

    @property
    def n_classes(self) -> int:
        task = self.problem.task
        assert isinstance(task, Defer)
        return self.problem.size - len(task.fees)

    def fees(self, scores: Array) -> Array:
        task = self.problem.task
        assert isinstance(task, Defer)
        return cast(task.fee_by_decision(self.problem.size, scores), scores.dtype)

    def search(self, scores: Array) -> tuple[Array, ...]:
        xp, problem = namespace(scores), self.problem
        entropy, strength, split = problem.entropy, problem.strength, self.n_classes
        classes, experts, fees = scores[:, :split], scores[:, split:], self.fees(scores)[split:]

        def weights(position: Array) -> Array:
            # Below 0 the position is the classes' level, in strengths. Above, no class is
            # lowered, and it is how much more than the best class the experts are worth.
            level = strength * at_most(position[:, None], 0.0)
            top = xp.max(
                entropy.normalize(at_most(classes - level, 0.0))[1], axis=-1, keepdims=True
            )
            chance = top + at_least(position[:, None], 0.0) + fees
            fall = xp.where(chance < 1, experts - entropy.binary_slope(at_most(chance, 1.0)), 0.0)
            return at_least(xp.concat([classes - level, fall], axis=-1), 0.0) / strength

        ones, steps = xp.ones_like(scores[:, 0]), 2 * half_the_bits(scores)
        low, high, _ = bisect(lambda at: 1 - xp.sum(weights(at), axis=-1), -ones, ones, steps)
        # The weights can jump between the ends, by 1 / strength, so those of the light end are
        # filled up to a sum of 1 with what the heavy end has more.
        light = weights(high)
        jump = at_least(weights(low) - light, 0.0)
        total, missing = xp.sum(jump, axis=-1), at_least(1 - xp.sum(light, axis=-1), 0.0)
        filled = light + jump * (missing / xp.where(total > 0, total, 1.0))[:, None]
        return (filled / xp.sum(filled, axis=-1, keepdims=True),)

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        strength = self.problem.strength
        return scores - strength * found[0], strength * dot(found[0], self.fees(scores))

    def heaviest(self, scores: Array, found: Any) -> Array:
        return namespace(scores).argmax(found[0], axis=-1)

    def break_ties(self, scores: Array, found: Any, mean: Array) -> Array:
        xp, (weights,), fees = namespace(scores), found, self.fees(scores)
        split, nudge = self.n_classes, nudge_for(scores)
        is_chosen = one_hot(self.heaviest(scores, found), scores.shape[1])
        favour = weights + cast(is_chosen, weights.dtype)
        classes = tilt(mean[:, :split], favour[:, :split], nudge / 2)
        # A chosen expert rises above the best class, and the others fall below what is chosen.
        experts, fees, is_chosen = mean[:, split:], fees[split:], is_chosen[:, split:]
        best = xp.max(classes, axis=-1, keepdims=True)
        heaviest = xp.max(weights, axis=-1, keepdims=True)
        risen = at_most(xp.maximum(experts, best + fees + nudge * (1 + heaviest) / 4), 1.0)
        best = xp.max(xp.where(is_chosen, risen - fees, best), axis=-1, keepdims=True)
        ceiling = best + fees - nudge / 2 * lead_share(heaviest, weights[:, split:])
        fallen = xp.minimum(experts, at_least(ceiling, 0.0))
        return xp.concat([classes, xp.where(is_chosen, risen, fallen)], axis=-1)

    def support(self, scores: Array, found: Any) -> tuple[Array, Array]:
        decisions = namespace(scores).broadcast_to(positions(scores.shape[1], scores), scores.shape)
        return heaviest_first(decisions, found[0], best_first(found[0]))

    def mixture_risk(self, scores: Array, found: Any, mean: Array) -> Array:
        return dot(found[0], self.fees(scores) - mean)
