"""Hamming loss on the CPU, by soft thresholding. `_solvers.hamming` derives, for each label:

shifted = clip(centre, score - strength * threshold, score + strength * (1 - threshold))
"""

import numpy as np

from convfy._kernels.cpu.label_step import count_ones
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import absolute, fma, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.types import Mask, Vector
from convfy._kernels.cpu.tile import Tile, by_class, row_sum
from convfy._problem import Problem
from convfy.tasks import Hamming

_THRESHOLD, _CENTRE, _STRENGTH, _MIDDLE = range(4)
"""The table's rows. A label's chance is above 1/2, so it is predicted, above its middle score."""


def stages_for(problem: Problem[Hamming], effort: Effort) -> TaskStages:
    ones = np.ones(problem.size)
    costs = problem.task._label_costs(ones)
    threshold, strength = ones * costs.threshold, ones * costs.relative_cost * problem.strength
    centre = problem.entropy.binary_slope(threshold)
    return TaskStages(
        solve,
        decide,
        break_ties,
        table=np.stack([threshold, centre, strength, centre + strength * (threshold - 0.5)]),
        write_logits=write_logits,
        encode=encode,
        label_width=problem.size,
        decision_shape=(problem.size,),
        decides_by_scores=True,
        wide_from=96,  # it has few sums over lanes
        nanoseconds_per_score=1.5,
    )


@inlined
def _own(tile: Tile, kind: int, index: int) -> Vector:
    return by_class(tile, advance(tile.table, kind * tile.size), index)


@inlined
def _shifted(tile: Tile, index: int) -> tuple[Vector, Vector]:
    """Return a vector of shifted scores, and what they add to the conjugate."""
    threshold, centre = _own(tile, _THRESHOLD, index), _own(tile, _CENTRE, index)
    strength = _own(tile, _STRENGTH, index)
    lowered = fma(-strength, threshold, tile.scores[index])
    raised = fma(strength, 1.0 - threshold, tile.scores[index])
    moved = minimum(maximum(raised - centre, 0.0), strength)
    return maximum(lowered, minimum(centre, raised)), threshold * moved


def solve(tile: Tile) -> None:
    offset = full(tile.row, 0.0)
    for index in range(tile.length):
        tile.mean[index], part = _shifted(tile, index)
        offset += part
    call(tile.plan.normalize, (tile, tile.mean))
    tile.row.conjugate += row_sum(offset, tile.wide)


def encode(tile: Tile) -> None:
    tile.row.constant = tile.plan.entropy_of_one * count_ones(tile, tile.labels, tile.length)


def decide(tile: Tile) -> None:
    for index in range(tile.length):
        tile.mean[index] = where(tile.scores[index] > _own(tile, _MIDDLE, index), 1.0, 0.0)
    tile.row.factor = full(tile.row, 1.0)


@inlined
def _lead(tile: Tile, index: int) -> tuple[Mask, Vector]:
    """Return whether each label is predicted, and by what share it must clear its threshold."""
    excess = tile.scores[index] - _own(tile, _MIDDLE, index)
    share = minimum(0.5 + absolute(excess) / _own(tile, _STRENGTH, index), 1.0)
    return excess > 0.0, tile.plan.nudge * share


def break_ties(tile: Tile) -> None:
    for index in range(tile.length):
        is_in, lead = _lead(tile, index)
        threshold, mean = _own(tile, _THRESHOLD, index), tile.mean[index]
        above = maximum(mean, minimum(fma(threshold, lead, threshold), 1.0))
        tile.mean[index] = where(is_in, above, minimum(mean, fma(threshold, -lead, threshold)))


def write_logits(tile: Tile) -> None:
    for index in range(tile.length):
        is_in, lead = _lead(tile, index)
        logit, centre = _shifted(tile, index)[0], _own(tile, _CENTRE, index)
        # The same move as in `break_ties`, to first order.
        lead = lead / (1.0 - _own(tile, _THRESHOLD, index))
        above, below = maximum(logit, centre + lead), minimum(logit, centre - lead)
        tile.mean[index] = where(is_in, above, below)
    tile.row.factor = full(tile.row, 1.0)
