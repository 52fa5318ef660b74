"""Deferral on the CPU, by regula falsi. `_solvers.defer` derives the problem:

find the common gain at which the scores' falls sum to the strength
"""

import math

import numpy as np

from convfy._kernels.cpu.entropies import binary_slope
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.roots import MAX_STEPS, Bracket, narrowed, next_position
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import absolute, any_lane, fma, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.types import Vector, Vectors
from convfy._kernels.cpu.thresholds import top_level
from convfy._kernels.cpu.ties import margin_share, tilt
from convfy._kernels.cpu.tile import BAD_LABEL, Tile, row_argmax, row_max, set_result, uniform_mask
from convfy._problem import Problem
from convfy.tasks import Defer


def stages_for(problem: Problem[Defer], effort: Effort) -> TaskStages:
    fees = problem.task._fee_by_decision(problem.size, np.empty(0))
    return TaskStages(
        solve,
        decide,
        break_ties,
        settings=np.append(fees, np.finfo(effort.dtype).eps),
        scratch=problem.size,
        encode=encode,
        label_width=1 + len(problem.task.fees),
        labels_are_indices=True,
        wide_from=math.inf,
        nanoseconds_per_score=8,
        report_mixture=report_weights,
        mixture_width=problem.size,
        read_mixture=lambda weights, dtype: [weights.astype(dtype)],
    )


@inlined
def _set_falls(tile: Tile, falls: Vectors, position: Vector, top: Vector, first: int) -> Vector:
    """Write how far the scores from `first` on fall at a position, and return the sum.

    `top` is the top class's probability there.
    """
    level, total = tile.plan.strength * minimum(position, 0.0), full(falls, 0.0)
    for index in range(first, tile.plan.width):
        falls[index] = maximum(tile.scores[index] - level, 0.0)
        total += falls[index]
    for index in range(tile.plan.width, tile.size):
        chance = top + maximum(position, 0.0) + tile.settings[index]
        falls[index] = maximum(tile.scores[index] - binary_slope(tile.plan.entropy, chance), 0.0)
        total += falls[index]
    return total


def solve(tile: Tile) -> None:
    strength, epsilon, zero = tile.plan.strength, tile.settings[tile.size], full(tile.row, 0.0)
    weights, heavy, width = tile.scratch, advance(tile.scratch, tile.size), tile.plan.width
    # The classes alone have all the weight at the level of 0-1 loss, and none has any at 1.
    position = top_level(tile.scores, width, False, strength, weights) / strength
    bracket = Bracket(position, zero + 1.0, zero, zero - strength, zero)
    top_low = zero
    top_high = zero + 1.0
    tolerance = min(4 * epsilon * (1 + strength), strength / 1000)
    is_open = uniform_mask(zero, True)
    for step in range(MAX_STEPS):
        # Above 0 no class falls, and the top probability stays what it was at 0.
        top, first, needs_classes = top_low, width, is_open & (position <= 0.0)
        if any_lane(needs_classes):
            level = strength * minimum(position, 0.0)
            call(tile.plan.simplex, (tile.scores, tile.mean, width, False, level, tile.row))
            top, first = where(needs_classes, tile.row.top_probability, top), 0
        excess = _set_falls(tile, weights, position, top, first) - strength
        moves_low = is_open & ((excess >= -tolerance) | uniform_mask(zero, step == 0))
        moves_high = is_open & (excess <= tolerance)
        bracket = narrowed(bracket, position, excess, moves_low, moves_high)
        top_low, top_high = where(moves_low, top, top_low), where(moves_high, top, top_high)
        is_open = bracket.high - bracket.low > epsilon * maximum(absolute(bracket.low), 1 / 64)
        if not any_lane(is_open):
            break
        position = where(
            (bracket.low < 0.0) & (bracket.high > 0.0), 0.0, next_position(bracket, step)
        )

    light = _set_falls(tile, weights, bracket.high, top_high, 0)
    _set_falls(tile, heavy, bracket.low, top_low, 0)
    jumps = offset = zero
    for index in range(tile.size):
        heavy[index] = maximum(heavy[index] - weights[index], 0.0)
        jumps += heavy[index]
    fill = maximum(strength - light, 0.0) / where(jumps > 0.0, jumps, 1.0)
    inverse = 1.0 / fma(fill, jumps, light)
    for index in range(tile.size):
        weights[index] = fma(fill, heavy[index], weights[index]) * inverse
        tile.mean[index] = fma(weights[index], -strength, tile.scores[index])
        offset = fma(weights[index], strength * tile.settings[index], offset)
    call(tile.plan.normalize, (tile, tile.mean))
    tile.row.conjugate += offset


def encode(tile: Tile) -> None:
    row, answers, classes = tile.row, tile.scratch, tile.plan.width
    for index in range(tile.plan.label_width):
        answers[index] = answer = tile.labels[index]
        row.status = where((answer >= 0.0) & (answer < classes), row.status, BAD_LABEL)
    right = full(row, 0.0)
    for index in range(classes):
        tile.labels[index] = where(answers[0] == index, 1.0, 0.0)
    for index in range(classes, tile.size):
        tile.labels[index] = where(answers[1 + index - classes] == answers[0], 1.0, 0.0)
        right += tile.labels[index]
    row.total = full(row, 1.0)
    row.constant = tile.plan.entropy_of_one * right + tile.plan.strength


def decide(tile: Tile) -> None:
    set_result(tile, 0, row_argmax(tile.scratch, tile.size, False))


def report_weights(tile: Tile) -> None:
    for index in range(tile.size):
        set_result(tile, index, tile.scratch[index])


def break_ties(tile: Tile) -> None:
    weights, priority, mean = tile.scratch, advance(tile.scratch, tile.size), tile.mean
    classes, fees, nudge = tile.plan.width, tile.settings, tile.plan.nudge
    chosen, heaviest = row_argmax(weights, tile.size, False), row_max(weights, tile.size, False)
    for index in range(classes):
        priority[index] = weights[index] + where(chosen == index, 1.0, 0.0)
    tilt(tile, priority, classes, nudge / 2)
    for index in range(classes):
        mean[index] *= tile.row.factor
    best = best_class = row_max(mean, classes, False)
    for index in range(classes, tile.size):
        risen = minimum(
            maximum(mean[index], best_class + fees[index] + nudge / 4 * (1.0 + heaviest)), 1.0
        )
        mean[index] = where(chosen == index, risen, mean[index])
        best = where(chosen == index, maximum(risen - fees[index], best), best)
    for index in range(classes, tile.size):
        ceiling = best + fees[index] - nudge / 2 * margin_share(heaviest, weights[index])
        mean[index] = where(
            chosen == index, mean[index], minimum(mean[index], maximum(ceiling, 0.0))
        )
    tile.row.factor = full(mean, 1.0)
