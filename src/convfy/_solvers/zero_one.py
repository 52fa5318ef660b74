"""Closed forms for the tasks whose solution lowers the top scores to a common level.

Class j carries the weight max(score_j - level, 0) / strength. For 0-1 loss the level makes these
weights sum to 1. With a reject option it stops early, where the top probability has fallen to
1 - cost, and the weight that is left rejects.
"""

import math
from typing import Any

from convfy._core.arrays import at_least, at_most, best_first, cast, dot, pick, positions
from convfy._core.backends import Array, namespace
from convfy._core.roots import count_while
from convfy._solvers.base import Solver, heaviest_first
from convfy._solvers.ties import lead_share, nudge_for, tilt
from convfy.entropies import Squared
from convfy.tasks import Reject


def average(values: Array, among: Array) -> Array:
    """Return each row's average over a mask, or 0 over none, on a last axis of length 1."""
    chosen = cast(among, values.dtype)
    count = namespace(values).sum(chosen, axis=-1)
    return (dot(chosen, values) / at_least(count, 1.0))[:, None]


class ZeroOneSolver(Solver):
    """`search` finds (level,), with a last axis of length 1."""

    def search(self, scores: Array) -> tuple[Array, ...]:
        return (Squared().threshold(scores, self.problem.strength),)

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        # The constant stays out of the scores, where a large strength would round them away.
        level = found[0]
        return at_most(scores - level, 0.0), level[:, 0] + self.problem.strength

    def link(self, scores: Array) -> Array:
        return namespace(scores).argmax(scores, axis=-1)

    def weights(self, scores: Array, found: Any) -> Array:
        """Return the weight of every decision."""
        return at_least(scores - found[0], 0.0) / self.problem.strength

    def support(self, scores: Array, found: Any) -> tuple[Array, Array]:
        xp = namespace(scores)
        weights = self.weights(scores, found)
        decisions = xp.broadcast_to(positions(weights.shape[1], scores), weights.shape)
        return heaviest_first(decisions, weights, self.order(scores, weights))

    def order(self, scores: Array, weights: Array) -> Array:
        """Return the decisions from heaviest to lightest."""
        return best_first(scores)

    def break_ties(self, scores: Array, found: Any, mean: Array) -> Array:
        weights = self.weights(scores, found)[:, : scores.shape[1]]
        return tilt(mean, weights + cast(scores == 0, mean.dtype), nudge_for(scores))

    def mixture_risk(self, scores: Array, found: Any, mean: Array) -> Array:
        return dot(self.weights(scores, found), 1 - mean)

    def face(self, scores: Array, found: Any, mean: Array) -> tuple[Array, ...]:
        return (scores > found[0],)

    def face_hvp(self, face: Any, mean: Array, vector: Array) -> Array:
        # The lowered scores move together, by their average. Measuring from that average makes
        # the product exactly 0 where all scores are lowered.
        relative = namespace(mean).where(face[0], 0.0, vector - average(vector, face[0]))
        return self.problem.base_hvp(mean, relative)


class RejectSolver(ZeroOneSolver):
    """`search` finds (level, whether rejection carries weight), with last axes of length 1."""

    @property
    def cost(self) -> float:
        task = self.problem.task
        assert isinstance(task, Reject)
        return task.cost

    def search(self, scores: Array) -> tuple[Array, ...]:
        xp = namespace(scores)
        (floor,) = super().search(scores)
        capped = at_most(self._capped_level(scores), 0.0)
        rejects = capped > floor
        return xp.where(rejects, capped, floor), rejects

    def _capped_level(self, scores: Array) -> Array:
        """Return the level at which the top probability is 1 - cost; -inf if there is none."""
        xp, entropy = namespace(scores), self.problem.entropy
        size, cap = self.problem.size, 1 - self.cost
        ranked = -xp.sort(-scores, axis=-1, stable=False)

        def is_above_cap(place: Array) -> Array:
            _, mean = entropy.normalize(at_most(scores - pick(ranked, place)[:, None], 0.0))
            return xp.max(mean, axis=-1) > cap

        # The number of lowered scores. Fewer than 1 / cap of them can have probability cap.
        low = count_while(is_above_cap, min(math.ceil(1 / cap) - 1, size - 1), scores)
        # The other classes share what the lowered ones leave.
        runner_up = pick(ranked, low)[:, None]
        rest = xp.where(positions(size, scores) >= low[:, None], ranked - runner_up, -xp.inf)
        mass = at_least(1 - cap * cast(low[:, None], scores.dtype), 0.0)
        level = runner_up + entropy.threshold(rest, mass) + entropy.slope(xp.full_like(mass, cap))
        # A level below the runner-up means that even equal scores stay above the cap.
        too_few = (low[:, None] == size - 1) & (size * cap < 1)
        return xp.where(too_few | (runner_up == -xp.inf), -xp.inf, level)

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        shifted, offset = super().shift(scores, found)
        # Weight that moves from a class to rejection costs `cost` in place of 1.
        saved = (1 - self.cost) * self.problem.strength * self.weights(scores, found)[:, -1]
        return shifted, offset - saved

    def link(self, scores: Array) -> Array:
        return None

    def heaviest(self, scores: Array, found: Any) -> Array:
        xp = namespace(scores)
        weights = self.weights(scores, found)
        answers = xp.max(weights[:, :-1], axis=-1) >= weights[:, -1]
        return xp.where(answers, xp.argmax(scores, axis=-1), self.problem.size)

    def weights(self, scores: Array, found: Any) -> Array:
        xp = namespace(scores)
        classes = super().weights(scores, found)
        rest = at_least(1 - xp.sum(classes, axis=-1, keepdims=True), 0.0)
        return xp.concat([classes, xp.where(found[1], rest, 0.0)], axis=-1)

    def order(self, scores: Array, weights: Array) -> Array:
        return best_first(weights)

    def break_ties(self, scores: Array, found: Any, mean: Array) -> Array:
        xp, weights = namespace(scores), self.weights(scores, found)
        top, rejection = xp.max(weights[:, :-1], axis=-1, keepdims=True), weights[:, -1:]
        answers, is_lowered = top >= rejection, scores >= found[0]
        mean = xp.where(answers, super().break_ties(scores, found, mean), mean)
        # The lowered classes pass the cap together, upwards to answer and downwards to reject.
        count, mass, rest = (
            xp.sum(xp.where(among, part, 0.0), axis=-1, keepdims=True)
            for among, part in ((is_lowered, 1 + 0 * mean), (is_lowered, mean), (~is_lowered, mean))
        )
        cap = count * (1 - self.cost)
        lead = cap * nudge_for(scores) / 2 * lead_share(xp.abs(top - rejection), 0.0)
        gain = xp.minimum(at_least(cap + lead - mass, 0.0), rest / 2)
        gain = xp.where(answers, gain, at_most(cap - lead - mass, 0.0))
        return mean + gain * mean / xp.where(is_lowered, mass, xp.where(rest > 0, -rest, 1.0))

    def mixture_risk(self, scores: Array, found: Any, mean: Array) -> Array:
        weights = self.weights(scores, found)
        return dot(weights[:, :-1], 1 - mean) + self.cost * weights[:, -1]

    def face(self, scores: Array, found: Any, mean: Array) -> tuple[Array, ...]:
        # A class can sit at the cap with no weight yet, and be held there in both directions.
        level, rejects = found
        at_cap = mean >= 1 - self.cost - 8 * float(namespace(mean).finfo(mean.dtype).eps)
        return (scores > level) | (rejects & at_cap), rejects

    def face_hvp(self, face: Any, mean: Array, vector: Array) -> Array:
        # While rejection carries weight, the lowered classes' probabilities are fixed.
        xp = namespace(mean)
        lowered, rejects = face
        others = self.problem.base_hvp(xp.where(lowered, 0.0, mean), vector)
        return xp.where(rejects, others, super().face_hvp(face, mean, vector))
