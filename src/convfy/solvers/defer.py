"""The solution for deferral: the best classes and experts are lowered to a common worth.

A class is worth its probability, and an expert the chance of being right less the fee. Each one's
weight is how far its score falls, over the strength; bisection makes the weights sum to 1.
"""

from typing import Any

from convfy.arrays import at_least, at_most, best_first, cast, dot, positions
from convfy.backends import Array, namespace
from convfy.roots import bisect, half_the_bits
from convfy.solvers.base import Solver, heaviest_first
from convfy.tasks import Defer


class DeferSolver(Solver):
    """`search` finds (the weight of every decision,)."""

    def fees(self, scores: Array) -> Array:
        task = self.problem.task
        assert isinstance(task, Defer)
        return cast(task.fee_by_decision(self.problem.size, scores), scores.dtype)

    def search(self, scores: Array) -> tuple[Array, ...]:
        xp, problem = namespace(scores), self.problem
        task, entropy, strength = problem.task, problem.entropy, problem.strength
        assert isinstance(task, Defer)
        split = problem.size - len(task.fees)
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
        low, high, share = bisect(lambda at: 1 - xp.sum(weights(at), axis=-1), -ones, ones, steps)
        # The weights can jump where an expert's chance reaches 1, so the ends are blended.
        return ((1 - share[:, None]) * weights(low) + share[:, None] * weights(high),)

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        strength = self.problem.strength
        return scores - strength * found[0], strength * dot(found[0], self.fees(scores))

    def heaviest(self, scores: Array, found: Any) -> Array:
        return namespace(scores).argmax(found[0], axis=-1)

    def support(self, scores: Array, found: Any) -> tuple[Array, Array]:
        decisions = namespace(scores).broadcast_to(positions(scores.shape[1], scores), scores.shape)
        return heaviest_first(decisions, found[0], best_first(found[0]))

    def mixture_risk(self, scores: Array, found: Any, mean: Array) -> Array:
        return dot(found[0], self.fees(scores) - mean)
