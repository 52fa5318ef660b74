"""Top-k on the CPU, by Michelot's algorithm. `_solvers.top_k` derives the problem:

    find the level with  sum(clip((scores - level) / strength, 0, 1)) = k

Precision at k shares the solve. The settings are k, and a constant to add to the conjugate.
"""

import math
from typing import Any

import numpy as np

from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.simd import (
    any_lane,
    full,
    lanes,
    max_of_lanes,
    maximum,
    minimum,
    where,
)
from convfy._kernels.cpu.runtime.types import Mask, Vector, Vectors
from convfy._kernels.cpu.thresholds import (
    PEAKS,
    is_long,
    set_peaks,
    set_shortlist,
    sparsemax_threshold,
    split,
)
from convfy._kernels.cpu.ties import tilt
from convfy._kernels.cpu.tile import Tile, add_to_entry, row_argmax, row_sum, set_result
from convfy._problem import Problem

# Masked scores must still rank above those that are taken. This is in the range of float32.
_LOWEST = -3e38


def solve(tile: Tile) -> None:
    """Lower each score by the strength times its share."""
    scores, length, strength = tile.scores, tile.length, tile.plan.strength
    has_peaks = is_long(scores, length, tile.wide)
    part, count = (tile.scratch, PEAKS // lanes(scores)) if has_peaks else (scores, length)
    if has_peaks:
        set_peaks(part, count, scores, length)
    while True:
        level, is_bound = _level(part, count, tile.wide, tile.settings[0], strength)
        if not has_peaks:
            break
        floor = where(is_bound, level, -math.inf)
        has_peaks, count = False, set_shortlist(tile.scratch, scores, length, floor)
    for index in range(length):
        tile.mean[index] = maximum(scores[index] - strength, minimum(level, scores[index]))
    call(tile.plan.normalize, (tile, tile.mean))
    tile.row.conjugate += tile.settings[1]
    tile.row.level = level


@inlined
def _level(
    scores: Vectors, length: int, wide: bool, k: float, strength: float
) -> tuple[Vector, Mask]:
    """Return the level at which the shares sum to k, and whether there are scores enough for that.

    Each pass finds the level as if no share beyond the full ones were capped. That level is too
    high, so any score a whole strength above it is certain to have a full share.
    """
    level, known = full(scores, math.inf), full(scores, -1.0)
    while True:
        count, _, runner_up = split(scores, length, wide, level + strength)
        mass = (k - count) * strength
        may_fall = (count > known) & (mass > 0.0) & (runner_up > -math.inf)
        if not any_lane(may_fall):
            return level, (runner_up > -math.inf) | (mass <= 0.0)
        lowered = sparsemax_threshold(scores, length, wide, mass, runner_up, runner_up - mass, True)
        level, known = where(may_fall, minimum(lowered, level), level), count


@inlined
def set_shares(tile: Tile, shares: Vectors) -> None:
    """Write the chance that the mixture chooses each item."""
    level, inverse = tile.row.level, 1 / tile.plan.strength
    for index in range(tile.length):
        shares[index] = minimum(maximum((tile.scores[index] - level) * inverse, 0.0), 1.0)


@inlined
def start_taking(tile: Tile) -> None:
    """Copy the scores for `take_best` to the place of the labels, which such calls lack."""
    for index in range(tile.length):
        tile.labels[index] = maximum(tile.scores[index], _LOWEST)


@inlined
def take_best(tile: Tile) -> Vector:
    """Return the item of the highest score, and set that score to -inf."""
    best = row_argmax(tile.labels, tile.length, tile.wide)
    add_to_entry(tile, tile.labels, best, full(best, -math.inf))
    return best


def report_level(tile: Tile) -> None:
    """Set the two parts of an `AnchoredLevel`, anchored at the lowest score that has a share."""
    level, strength = tile.row.level, tile.plan.strength
    anchor, count = full(level, math.inf), full(level, 0.0)
    for index in range(tile.length):
        score = tile.scores[index]
        anchor = where(score > level, minimum(score, anchor), anchor)
        count = where(score > -math.inf, count + 1.0, count)
    anchor = -max_of_lanes(-anchor) if tile.wide else anchor
    offset = where(level <= anchor - strength, -strength, level - anchor)
    is_short = row_sum(count, tile.wide) < tile.settings[0]
    set_result(tile, 0, where(is_short, -math.inf, anchor))
    set_result(tile, 1, where(is_short, 0.0, offset))


def stages_for(problem: Problem[Any], effort: Effort) -> TaskStages:
    return TaskStages(
        solve,
        decide,
        break_ties,
        settings=(problem.task.k, problem.strength),
        decision_shape=(problem.task.k,),
        decides_by_scores=True,
        nanoseconds_per_score=2,
        slowest_nanoseconds=problem.size * problem.task.k,
        report_mixture=report_level,
        mixture_width=2,
        read_mixture=lambda found, dtype: np.hsplit(found.astype(dtype), 2),
    )


def decide(tile: Tile) -> None:
    start_taking(tile)
    for place in range(int(tile.settings[0])):
        set_result(tile, place, take_best(tile))


def break_ties(tile: Tile) -> None:
    k, priority = tile.settings[0], tile.scratch
    set_shares(tile, priority)
    start_taking(tile)
    for place in range(int(k)):
        add_to_entry(tile, priority, take_best(tile), full(priority, 1 - place / k))
    tilt(tile, priority, tile.length, tile.plan.nudge)
