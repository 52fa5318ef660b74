"""0-1 loss in Triton, by Michelot's algorithm. `_solvers.zero_one` derives the problem:

find the level with  sum(max(scores - level, 0)) = strength
"""

import triton
import triton.language as tl

from convfy._arrays.types import SameArray
from convfy._kernels.triton.levels import best_class, projection_threshold
from convfy._kernels.triton.stages import Stages
from convfy._kernels.triton.tile import INF, Rows, Tile
from convfy._problem import Problem
from convfy._solvers.zero_one import Level


def stages_for(problem: Problem) -> Stages:
    def solution(scores: SameArray, level: SameArray, *_: SameArray) -> Level:
        return Level(level)

    return Stages(search, shifted, solution, decide, priority=priority, has_level=True)


@triton.jit
def search(tile: Tile) -> tuple[tl.tuple, tl.tensor]:
    zeros = tl.zeros_like(tile.top)
    level = projection_threshold(tile, zeros, tile.rows.strength, zeros - INF)
    return (level, zeros, zeros), level + tile.rows.strength


@triton.jit
def shifted(rows: Rows, scores: tl.tensor, columns: tl.tensor, found: tl.tuple) -> tl.tensor:
    return tl.minimum(scores - found[0], 0.0)


@triton.jit
def decide(tile: Tile, decisions: tl.tensor) -> None:
    tl.store(decisions + tile.rows.indices, best_class(tile), tile.rows.live)


@triton.jit
def priority(
    rows: Rows, scores: tl.tensor, found: tl.tuple, top_probability: tl.tensor
) -> tl.tensor:
    weight = tl.maximum(scores - found[0], 0.0) / rows.strength
    return tl.where(scores == 0, weight + 1, weight) - 2 * top_probability
