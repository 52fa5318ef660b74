"""Rejection on the CPU, by water-filling. `_solvers.reject` derives the problem:

find the level at which the top probability is 1 - cost, but at least that of 0-1 loss
"""

import math
from typing import NamedTuple

import numpy as np

from convfy._kernels.cpu import zero_one
from convfy._kernels.cpu.entropies import threshold_of
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.fields import view_as
from convfy._kernels.cpu.runtime.simd import absolute, any_lane, fma, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.types import Vector
from convfy._kernels.cpu.thresholds import split, top_level
from convfy._kernels.cpu.ties import margin_share
from convfy._kernels.cpu.tile import Tile, report_level_and_share, row_argmax, row_sum, set_result
from convfy._kernels.cpu.zero_one import lower_to, tilt_to_top
from convfy._problem import Problem
from convfy.tasks import Reject


class _Settings(NamedTuple):
    cap: float
    """The probability below which rejecting is best."""
    slope_at_cap: float
    max_held: float
    """How many classes can be at the cap."""
    left_over: float
    """The probability that those leave. It can be tiny, and float32 must not round it to 0."""


_as_settings = view_as(_Settings)


def stages_for(problem: Problem[Reject], effort: Effort) -> TaskStages:
    cap = 1 - problem.task.cost
    if problem.size * cap < 1:  # even equal scores stay above the cap, so nothing is rejected
        # The mixture of 0-1 loss has no weight for rejecting, so the array code finds that.
        return zero_one.stages_for(problem, effort)._replace(report_mixture=None)
    max_held = math.ceil(1 / cap)
    if cap * max_held >= 1:
        max_held -= 1
    slope = float(problem.entropy.slope(np.array(cap)))
    settings = _Settings(cap, slope, max_held, 1 - cap * max_held)
    return TaskStages(
        solve,
        decide,
        break_ties,
        settings,
        nanoseconds_per_score=1.5,
        report_mixture=report_level_and_share,
        mixture_width=2,
        read_mixture=lambda found, dtype: np.hsplit(found.astype(dtype), 2),
    )


def solve(tile: Tile) -> None:
    """Leave the weight of rejection in `row.share`."""
    settings, strength = _as_settings(tile.settings), tile.plan.strength
    cap = settings.cap
    floor = top_level(tile.scores, tile.length, tile.wide, strength, tile.scratch)
    # Each pass gives `cap` to the scores that the level has reached, and shares out the remainder.
    level = reached = full(floor, 0.0)
    while True:
        count, excess, runner_up = split(tile.scores, tile.length, tile.wide, level)
        mass = cap * (settings.max_held - count) + settings.left_over
        may_fall = (count > reached) & (mass > 0.0) & (level > floor)
        if not any_lane(may_fall):
            break
        lowered = threshold_of(tile, mass, runner_up) + settings.slope_at_cap
        lowered = maximum(where(runner_up > -math.inf, lowered, floor), floor)
        level, reached = where(may_fall, minimum(lowered, level), level), count
    # Weight that moves from a class to rejection costs 1 - cap in place of 1.
    rejects = level > floor
    rejection = where(rejects, maximum(1.0 - excess / strength, 0.0), 0.0)
    tile.row.share = rejection
    lower_to(tile, level, level + where(rejects, (1 - cap) * strength + cap * excess, strength))


@inlined
def _lead_of_answering(tile: Tile) -> Vector:
    return -tile.row.level / tile.plan.strength - tile.row.share


def decide(tile: Tile) -> None:
    top = row_argmax(tile.scores, tile.length, tile.wide)
    set_result(tile, 0, where(_lead_of_answering(tile) >= 0.0, top, tile.size))


def break_ties(tile: Tile) -> None:
    mean, level, answers = tile.mean, tile.row.level, _lead_of_answering(tile) >= 0.0
    tilt_to_top(tile, answers)
    count = mass = rest = full(mean, 0.0)
    for index in range(tile.length):
        is_lowered = tile.scores[index] >= level
        count = where(is_lowered, count + 1.0, count)
        mass = where(is_lowered, mass + mean[index], mass)
        rest = where(is_lowered, rest, rest + mean[index])
    mass = row_sum(mass, tile.wide) * tile.row.factor
    rest = row_sum(rest, tile.wide) * tile.row.factor
    cap = row_sum(count, tile.wide) * _as_settings(tile.settings).cap
    lead = cap * (tile.plan.nudge / 2) * margin_share(absolute(_lead_of_answering(tile)), 0.0)
    gain = minimum(maximum(cap + lead - mass, 0.0), 0.5 * rest)
    gain = where(answers, gain, minimum(cap - lead - mass, 0.0))
    if not any_lane(absolute(gain) > 0.0):
        return
    up, down = gain / mass, gain / where(rest > 0.0, -rest, 1.0)
    for index in range(tile.length):
        mean[index] = fma(mean[index], where(tile.scores[index] >= level, up, down), mean[index])
