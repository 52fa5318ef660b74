"""Hamming loss on the CPU: each score moves towards that of the threshold probability."""

import numpy as np

from convfy._core.problem import Problem
from convfy._kernels.cpu.label_step import count_ones
from convfy._kernels.cpu.runtime.simd import absolute, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.stages import call
from convfy._kernels.cpu.task_stages import Effort, TaskStages
from convfy._kernels.cpu.tile import CONJUGATE, CONSTANT, FACTOR, Tile, row_sum
from convfy.tasks import Hamming


def stages_for(problem: Problem, effort: Effort) -> TaskStages:
    assert isinstance(problem.task, Hamming)
    threshold = problem.task.threshold
    centre = float(problem.entropy.binary_slope(np.float64(threshold)))
    return TaskStages(
        solve,
        decide,
        break_ties,
        # A label is predicted when its chance is above 1/2, which is above this score.
        settings=(threshold, centre, centre + problem.strength * (threshold - 0.5)),
        encode=encode,
        label_width=problem.size,
        decision_shape=(problem.size,),
        decides_by_scores=True,
        wide_from=96,  # it has few sums over lanes
        nanoseconds_per_score=1.5,
    )


def solve(tile: Tile) -> None:
    threshold, centre, strength = tile.settings[0], tile.settings[1], tile.plan.strength
    down, up, moves = strength * threshold, strength * (1 - threshold), full(tile.row, 0.0)
    for index in range(tile.length):
        raised = tile.scores[index] + up
        moves += minimum(maximum(raised - centre, 0.0), strength)
        tile.mean[index] = maximum(tile.scores[index] - down, minimum(centre, raised))
    call(tile.plan.normalize, (tile, tile.mean))
    tile.row[CONJUGATE] += threshold * row_sum(moves, tile.wide)


def encode(tile: Tile) -> None:
    tile.row[CONSTANT] = tile.plan.entropy_of_one * count_ones(tile, tile.labels, tile.length)


def decide(tile: Tile) -> None:
    middle = tile.settings[2]
    for index in range(tile.length):
        tile.mean[index] = where(tile.scores[index] > middle, 1.0, 0.0)
    tile.row[FACTOR] = full(tile.row, 1.0)


def break_ties(tile: Tile) -> None:
    threshold, middle, inverse = tile.settings[0], tile.settings[2], 1 / tile.plan.strength
    most = tile.plan.nudge * threshold
    for index in range(tile.length):
        score, mean = tile.scores[index], tile.mean[index]
        lead = most * minimum(0.5 + absolute(score - middle) * inverse, 1.0)
        above = maximum(mean, minimum(threshold + lead, 1.0))
        tile.mean[index] = where(score > middle, above, minimum(mean, threshold - lead))
