"""Ordinal error on the CPU. `_solvers.ordinal` derives the problem:

    min over a point x between the levels of  base(scores + scale * loss interpolated at x)

With Shannon's entropy, the pinball loss has a closed form, and squared error takes safeguarded
Newton steps. Other entropies, and very high strengths, take bisection and regula falsi.

The table has rows of one number for each level: the level on a scale from 0 to 1, its distance from
the lowest, and the three factors of `solve_pinball`. A cell is the range between two neighbours.
"""

import math
from typing import NamedTuple

import numpy as np

from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.roots import MAX_STEPS, Bracket, narrowed, next_position
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.elementary import exp, log
from convfy._kernels.cpu.runtime.fields import view_as
from convfy._kernels.cpu.runtime.memory import advance, as_scalars
from convfy._kernels.cpu.runtime.simd import (
    VECTOR_BYTES,
    absolute,
    any_lane,
    floor,
    fma,
    full,
    lane,
    lanes,
    maximum,
    minimum,
    where,
)
from convfy._kernels.cpu.runtime.types import Mask, Scalars, Vector, Vectors
from convfy._kernels.cpu.ties import move_past_boundary
from convfy._kernels.cpu.tile import Tile, entry, report_level_and_share, set_result, uniform_mask
from convfy._problem import Problem
from convfy.entropies import Shannon
from convfy.tasks import Ordinal

# Two factors of up to exp(strength) are multiplied. Float32 ends near exp(88), float64 exp(709).
_MAX_STRENGTH_IN_FLOAT32, _MAX_STRENGTH = 30, 300
# The steps halve at least every other time, and are down to the last bit of a float64 by then.
_MAX_NEWTON_STEPS = 128


class _Settings(NamedTuple):
    low: float
    high: float
    """The shift for a decision that is too low, or too high, by the whole range of the levels."""
    is_squared: float
    epsilon: float


_as_settings = view_as(_Settings)


def stages_for(problem: Problem[Ordinal], effort: Effort) -> TaskStages:
    task, strength = problem.task, problem.strength
    values = task._values(np.arange(problem.size))
    levels = (values - values[0]) / (values[-1] - values[0])
    low, high = (strength * slope / max(task._slopes) for slope in task._slopes)
    is_squared, needs_float64 = task.error == "squared", strength > _MAX_STRENGTH_IN_FLOAT32
    settings = _Settings(low, high, is_squared, float(np.finfo(effort.dtype).eps))
    if strength > _MAX_STRENGTH or problem.entropy != Shannon():
        # A sparse mean has many mixtures, so decisions must come from the code that writes one out.
        return TaskStages(
            solve_by_search,
            None,
            None,
            settings,
            levels,
            problem.size + 2,
            wide_from=math.inf,
            nanoseconds_per_score=20,
        )
    factors = np.exp(np.outer([low, -high, low + high], levels))
    return TaskStages(
        solve_squared if is_squared else solve_pinball,
        decide,
        break_ties,
        settings=settings,
        table=np.vstack([levels, values - values[0], factors]),
        scratch=2,
        wide_from=math.inf,
        needs_float64=needs_float64,
        nanoseconds_per_score=2,
        report_mixture=report_level_and_share,
        mixture_width=2,
        read_mixture=lambda found, dtype: [found[:, 0].astype(np.int64), found[:, 1].astype(dtype)],
    )


@inlined
def _finish(tile: Tile, lower: Vector, upper_weight: Vector) -> None:
    call(tile.plan.normalize, (tile, tile.mean))
    tile.row.level, tile.row.share = lower, upper_weight


@inlined
def _cell(levels: Scalars, lower: Vector, scratch: Vectors) -> tuple[Vector, Vector]:
    """Return the levels at each lane's index `lower`, and the next ones."""
    for index in range(lanes(scratch)):
        place = int(lane(lower, index))
        as_scalars(scratch)[index] = levels[place]
        as_scalars(scratch)[lanes(scratch) + index] = levels[place + 1]
    return scratch[0], scratch[1]


def solve_pinball(tile: Tile) -> None:
    """Shift for a loss of `low` for each unit too low and `high` for each unit too high.

    With the mixture's mean level x in a cell, the classes up to it have the odds exp(high * x)
    times a sum that x does not change, and those above exp(-low * x) times another. The mixture
    is optimal where these, times `high` and `low`, balance.
    """
    settings, zero = _as_settings(tile.settings), full(tile.row, 0.0)
    size, low, high = tile.size, settings.low, settings.high
    levels, scratch, scores = tile.table, tile.scratch, tile.scores
    rising = advance(levels, 2 * size)
    falling = advance(levels, 3 * size)
    both = advance(levels, 4 * size)
    odds, above = tile.mean, advance(scratch, 2)
    total = zero
    for j in range(size - 1, -1, -1):
        odds[j], above[j] = exp(scores[j]), total
        total = fma(odds[j], rising[j], total)
    below = lower = pull_down = pull_up = zero
    reached = uniform_mask(zero, True)
    for j in range(size - 1):
        below = fma(odds[j], falling[j], below)
        lower = where(reached, j, lower)
        pull_down, pull_up = where(reached, below, pull_down), where(reached, above[j], pull_up)
        reached = reached & (low * above[j] > high * both[j + 1] * below)
    start, end = _cell(levels, lower, scratch)
    balance = (log(pull_up) - log(pull_down) + math.log(low / high)) / (low + high)
    balance = where(pull_up > 0.0, where(pull_down > 0.0, balance, end), start)
    mean_level = minimum(maximum(balance, start), end)
    for j in range(size):
        distance = mean_level - levels[j]
        tile.mean[j] = scores[j] + where(lower >= j, high * distance, -low * distance)
    _finish(tile, lower, (mean_level - start) / (end - start))


@inlined
def _match_mean(
    shifted: Vectors,
    levels: Scalars,
    size: int,
    strength: float,
    ends: tuple[Vector, Vector],
    follows: float,
    target: Vector,
) -> Vector:
    """Find the mixture's mean level x, between `ends`, at which that of the classes is on target.

    The target is `follows * x + target`. This is Newton's method, kept inside a bracket.
    """
    low, high = ends
    x, done = 0.5 * (low + high), low > high
    last_move = earlier_move = full(x, math.inf)
    # The error after a step is about the strength times the step's square.
    small = (3e-5 if 4 * lanes(shifted) == VECTOR_BYTES else 1e-9) / (1 + strength)
    for _ in range(_MAX_NEWTON_STEPS):
        tilt, top = -2 * strength * x, full(shifted, -math.inf)
        for j in range(size):
            top = maximum(fma(tilt, levels[j], shifted[j]), top)
        total = first = second = full(shifted, 0.0)
        for j in range(size):
            odds = exp(fma(tilt, levels[j], shifted[j]) - top)
            total, first = total + odds, fma(odds, levels[j], first)
            second = fma(odds, levels[j] * levels[j], second)
        mean = first / total
        excess = mean - fma(x, follows, target)
        step = excess / (2 * strength * maximum(second / total - mean * mean, 1e-30) + follows)
        # A step may land on an end that has not been tried, where the solution often is.
        moved = minimum(maximum(x + step, ends[0]), ends[1])
        low, high = where(excess > 0.0, x, low), where(excess > 0.0, high, x)
        inside = ((moved > low) | (low == ends[0])) & ((moved < high) | (high == ends[1]))
        # Between two peaks Newton's steps can swing back and forth, and hardly shrink.
        move = absolute(moved - x)
        shrinks = (move < ends[1] - ends[0]) & (2.0 * move <= earlier_move)
        settled = move <= small
        moved = where(settled | (inside & shrinks), moved, 0.5 * (low + high))
        last_move, earlier_move = absolute(moved - x), last_move
        x, done = where(done, x, moved), done | settled
        if not any_lane(~done & (excess == excess)):
            break
    return x


def solve_squared(tile: Tile) -> None:
    """Shift for squared error.

    Inside a cell the classes' mean level must be the cell's middle. The solution lies in the same
    cell as the point where the two mean levels are equal, which is smooth and quick to find.
    """
    size, levels, strength, shifted = tile.size, tile.table, tile.plan.strength, tile.mean
    zero = lower = full(shifted, 0.0)
    for j in range(size):
        shifted[j] = tile.scores[j] + strength * levels[j] * levels[j]
    x = _match_mean(shifted, levels, size, strength, (zero, zero + 1.0), 1.0, zero)
    for j in range(1, size - 1):
        lower = where(x >= levels[j], j, lower)
    start, end = _cell(levels, lower, tile.scratch)
    x = _match_mean(shifted, levels, size, strength, (start, end), 0.0, 0.5 * (start + end))
    mean_square = x * (start + end) - start * end
    for j in range(size):
        shifted[j] += strength * (mean_square - 2 * levels[j] * x)
    _finish(tile, lower, (x - start) / (end - start))


def solve_by_search(tile: Tile) -> None:
    """For any entropy: bisect for the cell in which the objective turns, then search inside it."""
    zero = lower = full(tile.row, 0.0)
    last = zero + (tile.size - 2)
    while any_lane(lower < last):
        middle = floor(0.5 * (lower + last))
        falls = (_fall(tile, middle, zero + 1.0) > 0.0) & (lower < last)
        lower, last = where(falls, middle + 1.0, lower), where(falls, last, middle)
    epsilon, weight = _as_settings(tile.settings).epsilon, zero
    bracket, is_open = Bracket(zero, zero + 1.0, zero, zero, zero), uniform_mask(zero, True)
    for step in range(MAX_STEPS):
        fall = _fall(tile, lower, weight)
        is_flat = absolute(fall) <= epsilon * tile.plan.strength / tile.size
        rises, sinks = (fall >= 0.0) | is_flat, (fall <= 0.0) | is_flat
        bracket = narrowed(bracket, weight, fall, is_open & rises, is_open & sinks)
        is_open = bracket.high - bracket.low > epsilon
        if not any_lane(is_open):
            return
        weight = where(is_open, next_position(bracket, step) if step else zero + 1.0, weight)


@inlined
def _fall(tile: Tile, lower: Vector, weight: Vector) -> Vector:
    """Set the mean of a mixture in a cell, and return how fast `weight` lowers the conjugate."""
    (start, end), change = _cell(tile.table, lower, tile.scratch), advance(tile.scratch, 2)
    for j in range(tile.size):
        here = _penalty(tile, start - tile.table[j])
        change[j] = _penalty(tile, end - tile.table[j]) - here
        tile.mean[j] = fma(weight, change[j], tile.scores[j] + here)
    call(tile.plan.normalize, (tile, tile.mean))
    slope = full(weight, 0.0)
    for j in range(tile.size):
        slope = fma(tile.mean[j], change[j], slope)
    return -slope * tile.row.factor


@inlined
def _penalty(tile: Tile, excess: Vector) -> Vector:
    settings = _as_settings(tile.settings)
    if settings.is_squared:
        return tile.plan.strength * excess * excess
    return maximum(settings.high * excess, -settings.low * excess)


@inlined
def _takes_upper(tile: Tile) -> Mask:
    # A tie, to within what the search resolves, goes to the lower level.
    return tile.row.share > 0.5 + 64 * _as_settings(tile.settings).epsilon


def decide(tile: Tile) -> None:
    set_result(tile, 0, tile.row.level + where(_takes_upper(tile), 1.0, 0.0))


def break_ties(tile: Tile) -> None:
    size, mean, nudge, lower = tile.size, tile.mean, tile.plan.nudge, tile.row.level
    settings, distances = _as_settings(tile.settings), advance(tile.table, size)
    is_squared = settings.is_squared != 0
    sign, factor = where(_takes_upper(tile), -1.0, 1.0), tile.row.factor
    chosen, edge = lower + 0.5 * (1.0 - sign), advance(tile.scratch, 2)
    lacking = full(mean, 0.0)
    if not is_squared:
        lacking = maximum(0.6 * nudge - entry(tile, mean, chosen) * factor, 0.0)
    start, end = _cell(distances, lower, tile.scratch)
    middle, factor = 0.5 * (start + end), factor * (1.0 - lacking)
    low, high = settings.low / tile.plan.strength, settings.high / tile.plan.strength
    for j in range(size):
        mean[j] = fma(mean[j], factor, where(chosen == j, lacking, 0.0))
        edge[j] = sign * (middle - distances[j] if is_squared else where(lower >= j, high, -low))
    move_past_boundary(tile, edge, 0.5 + absolute(tile.row.share - 0.5))
