"""Rejection, by the projection of 0-1 loss with a floor under its threshold.

    min over weights of the classes, and r = 1 - sum(weights) >= 0 of rejecting, of
        base(scores - strength * weights) + strength * (1 - r * (1 - cost))

As for 0-1 loss, the top scores are lowered to a level. That stops at the higher of two levels:
where the weights sum to 1, and where the top probability has fallen to the cap 1 - cost, at which
rejecting is as good as answering. The weight that is left then rejects.
"""

import math
from typing import NamedTuple

from convfy._arrays import (
    argmax,
    at_least,
    at_most,
    backend_of,
    namespace,
    row_max,
    row_sum,
    sum_and_count,
)
from convfy._arrays.roots import projection_threshold
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.base import ListedSolver
from convfy._solvers.ties import margin_share, nudge_for
from convfy._solvers.zero_one import Level, ZeroOneSolver
from convfy.tasks import Reject


class CappedLevel(NamedTuple):
    level: Array
    """What the top scores are lowered to. Every field is (rows, 1)."""
    rejection: Array
    """The weight of rejecting. If it is above 0, the top probability sets the level."""


class _Capping(NamedTuple):
    level: Array
    fell: Array


class RejectSolver(ListedSolver):
    problem: Problem[Reject]
    found_type = CappedLevel

    @property
    def classes(self) -> ZeroOneSolver:
        """The solver whose formulas hold for the classes' part of the mixture."""
        return ZeroOneSolver(self.problem)

    def search(self, scores: Array) -> CappedLevel:
        capped = self._level_at_cap(scores)
        level = projection_threshold(scores, self.problem.strength, floor=capped)
        rest = 1 - row_sum(self.classes.weights(scores, Level(level)))
        is_capped = (level == capped) & (rest > 0)
        return CappedLevel(level, namespace(scores).where(is_capped, rest, 0.0))

    def _level_at_cap(self, scores: Array) -> Array:
        """Return the level at which the top probability is 1 - cost; -inf if there is none."""
        backend, entropy, cap = backend_of(scores), self.problem.entropy, 1 - self.problem.task.cost
        xp = backend.xp

        # Water-filling: the classes that reach the level get the cap, and others share the rest.
        # That can lift more of them above the cap, which the next round holds too.
        def hold(old: _Capping) -> _Capping:
            is_held = scores >= old.level
            mass = 1 - cap * sum_and_count(scores, is_held)[1]
            rest = xp.where(is_held, -xp.inf, scores)
            runner_up = row_max(rest)
            # The threshold at which the others share `mass`, plus the score that gives the cap.
            level = runner_up + entropy.threshold(rest - runner_up, at_least(mass, 0.0))
            level = level + entropy.slope(xp.full_like(mass, cap))
            level = xp.where(runner_up == -xp.inf, -xp.inf, level)
            fell = (mass > 0) & (level < old.level)
            return _Capping(xp.where(fell, level, old.level), fell)

        zeros = xp.zeros_like(scores[:, :1])
        if self.problem.size * cap < 1:  # even equal scores stay above the cap
            return zeros - xp.inf
        start = _Capping(zeros, zeros == 0)  # the top score is 0, so it is held first
        # Fewer than 1 / cap classes can be held, and each round holds at least one more.
        rounds = math.ceil(1 / cap) - 1
        # For one or two rounds, a test of whether to stop costs more than it saves.
        if rounds > 2 and backend.can_stop_early(scores):
            return backend.repeat_while(lambda it: it.fell, hold, start).level
        return backend.repeat(max(rounds, 1), hold, start).level

    def shift(self, scores: Array, found: CappedLevel) -> tuple[Array, Array | float]:
        shifted, offset = self.classes.shift(scores, Level(found.level))
        # Weight that moves from a class to rejection costs `cost` in place of 1.
        return shifted, offset - (
            1 - self.problem.task.cost
        ) * self.problem.strength * found.rejection[:, 0]

    def _lead_of_answering(self, found: CappedLevel) -> Array:
        """Return the weight of the top class, whose score is 0, less that of rejecting."""
        return -found.level / self.problem.strength - found.rejection

    def heaviest(self, scores: Array, found: CappedLevel) -> Array:
        answers = self._lead_of_answering(found)[:, 0] >= 0
        return namespace(scores).where(answers, argmax(scores), self.problem.size)

    def weights(self, scores: Array, found: CappedLevel) -> Array:
        classes = self.classes.weights(scores, Level(found.level))
        return namespace(scores).concat([classes, found.rejection], axis=-1)

    def break_ties(self, scores: Array, found: CappedLevel, mean: Array) -> Array:
        xp, margin = namespace(scores), self._lead_of_answering(found)
        answers, is_lowered = margin >= 0, scores >= found.level
        mean = xp.where(answers, self.classes.break_ties(scores, Level(found.level), mean), mean)
        # The lowered classes pass the cap together, upwards to answer and downwards to reject.
        mass, count = sum_and_count(mean, is_lowered)
        rest = row_sum(xp.where(is_lowered, 0.0, mean))
        cap = count * (1 - self.problem.task.cost)
        lead = cap * nudge_for(scores) / 2 * margin_share(xp.abs(margin), 0.0)
        gain = xp.minimum(at_least(cap + lead - mass, 0.0), rest / 2)
        gain = xp.where(answers, gain, at_most(cap - lead - mass, 0.0))
        return mean + mean * xp.where(
            is_lowered, gain / mass, -gain / xp.where(rest > 0, rest, 1.0)
        )

    def mixture_risk(self, scores: Array, found: CappedLevel, mean: Array) -> Array:
        answering = self.classes.mixture_risk(scores, Level(found.level), mean)
        return answering + self.problem.task.cost * found.rejection[:, 0]

    def face(self, scores: Array, found: CappedLevel, mean: Array) -> tuple[Array, ...]:
        # A class can sit at the cap with no weight yet, and be held there in both directions.
        at_cap = mean >= 1 - self.problem.task.cost - 8 * float(
            namespace(mean).finfo(mean.dtype).eps
        )
        is_capped = found.rejection > 0
        return (scores > found.level) | (is_capped & at_cap), is_capped

    def face_hvp(self, face: tuple[Array, ...], mean: Array, vector: Array) -> Array:
        # While rejection carries weight, the lowered classes' probabilities are fixed.
        xp, (is_lowered, is_capped) = namespace(mean), face
        others = self.problem.base_hvp(xp.where(is_lowered, 0.0, mean), vector)
        return xp.where(is_capped, others, self.classes.face_hvp((is_lowered,), mean, vector))
