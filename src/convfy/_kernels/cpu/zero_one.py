"""0-1 loss on the CPU, by Michelot's algorithm. `_solvers.zero_one` derives the problem:

find the level with  sum(max(scores - level, 0)) = strength
"""

from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.elementary import log
from convfy._kernels.cpu.runtime.simd import fma, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.types import Mask, Vector
from convfy._kernels.cpu.thresholds import top_level
from convfy._kernels.cpu.ties import tilt
from convfy._kernels.cpu.tile import Tile, report_level_and_share, row_argmax, set_result
from convfy._problem import Problem


def stages_for(problem: Problem, effort: Effort) -> TaskStages:
    return TaskStages(
        solve,
        decide,
        break_ties,
        write_logits=write_logits,
        decides_by_scores=True,
        report_mixture=report_level_and_share,
        mixture_width=2,
        read_mixture=lambda found, dtype: [found[:, :1].astype(dtype)],
    )


def solve(tile: Tile) -> None:
    _lower_the_top(tile)


@inlined
def _lower_the_top(tile: Tile) -> None:
    strength = tile.plan.strength
    level = top_level(tile.scores, tile.length, tile.wide, strength, tile.scratch)
    lower_to(tile, level, level + strength)


@inlined
def lower_to(tile: Tile, level: Vector, offset: Vector) -> None:
    """Set the mean of the scores lowered to `level`. `offset` is the rest of the conjugate."""
    call(tile.plan.simplex, (tile.scores, tile.mean, tile.length, tile.wide, level, tile.row))
    tile.row.conjugate += offset
    tile.row.level = level


def decide(tile: Tile) -> None:
    set_result(tile, 0, row_argmax(tile.scores, tile.length, tile.wide))


def break_ties(tile: Tile) -> None:
    tilt_to_top(tile, tile.row.level <= 0.0)


@inlined
def tilt_to_top(tile: Tile, among: Mask) -> None:
    """Tilt the mean by each class's weight, and by 1 more at the top score, in some rows."""
    level, priority, inverse = tile.row.level, tile.scratch, 1 / tile.plan.strength
    for index in range(tile.length):
        priority[index] = where(among, _priority(tile.scores[index], level, inverse), 0.0)
    tilt(tile, priority, tile.length, tile.plan.nudge)


@inlined
def _priority(score: Vector, level: Vector, inverse_strength: float) -> Vector:
    weight = maximum(score - level, 0.0) * inverse_strength
    return where(score == 0.0, weight + 1.0, weight)


def write_logits(tile: Tile) -> None:
    """Tilt as `break_ties` does, to first order. The mean priority is twice the top probability."""
    _lower_the_top(tile)
    level, top, nudge = tile.row.level, tile.row.factor, tile.plan.nudge
    origin, inverse = log(top) - 2 * nudge * top, 1 / tile.plan.strength
    for index in range(tile.length):
        score = tile.scores[index]
        tilted = fma(_priority(score, level, inverse), nudge, origin)
        tile.mean[index] = minimum(score - level, 0.0) + tilted
    tile.row.factor = full(top, 1.0)
