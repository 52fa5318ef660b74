"""Top-k in Triton, by Michelot's algorithm. `_solvers.top_k` derives the problem:

find the level with  sum(clip((scores - level) / strength, 0, 1)) = k
"""

import math
from functools import lru_cache

import numpy as np
import triton
import triton.language as tl

from convfy._arrays.types import SameArray
from convfy._kernels.triton.levels import next_best, projection_threshold
from convfy._kernels.triton.stages import Stages
from convfy._kernels.triton.tile import INF, Rows, Tile, any_row, read, row_max, row_sum
from convfy._problem import Problem
from convfy._solvers.top_k import AnchoredLevel
from convfy.tasks import TopK


def stages_for(problem: Problem[TopK]) -> Stages:
    task = problem.task

    def solution(
        scores: SameArray, level: SameArray, anchor: SameArray, offset: SameArray
    ) -> AnchoredLevel:
        too_few = offset < -problem.strength
        return AnchoredLevel(anchor.masked_fill(too_few, -math.inf), offset.masked_fill(too_few, 0))

    table, shape = _table(task), (task.k,)
    return Stages(search, shifted, solution, decide, table, decision_shape=shape, has_level=True)


@lru_cache(maxsize=32)
def _table(task: TopK) -> np.ndarray:
    return np.array([float(task.k)])


@triton.jit
def search(tile: Tile) -> tuple[tl.tuple, tl.tensor]:
    """Find the level, and the same more precisely as an anchor and an offset.

    The scores above the anchor have full shares, and the others share what is left as for 0-1
    loss. Where that would give some more than a full share, the anchor moves below them.
    """
    strength, k, zeros = tile.rows.strength, tl.load(tile.rows.table), tl.zeros_like(tile.top)
    anchor = zeros
    offset = projection_threshold(tile, anchor, strength * k, zeros - INF)
    goes_on = (offset < -strength) & (tile.top == tile.top)
    while any_row(goes_on):
        full, below = _past_full_shares(tile, anchor, offset + strength)
        # With fewer than k classes that are not masked, each has a full share.
        goes_on &= below > -INF
        anchor = tl.where(goes_on, below, anchor)
        lower = projection_threshold(
            tile, anchor, strength * tl.maximum(k - full, 0.0), zeros - INF
        )
        offset = tl.where(goes_on, lower, offset)
        goes_on &= offset < -strength
    level = anchor + offset
    return (level, anchor, offset), tl.maximum(level, -strength) + strength


@triton.jit
def _past_full_shares(
    tile: Tile, anchor: tl.tensor, bound: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Count the scores that pass the anchor by more than `bound`, and find the best other one."""
    count = tl.zeros_like(anchor)
    below = count - INF
    for start in range(0, tile.rows.size, tile.peaks.shape[1]):
        scores = read(tile, start)
        count += row_sum((scores - anchor > bound).to(count.dtype))
        below = tl.maximum(below, row_max(tl.where(scores - anchor <= bound, scores, -INF)))
    return count, below


@triton.jit
def shifted(rows: Rows, scores: tl.tensor, columns: tl.tensor, found: tl.tuple) -> tl.tensor:
    level, peak = found[0], tl.maximum(found[0], -rows.strength)
    # In this order a large strength does not round the scores away.
    return tl.maximum(scores - (rows.strength + peak), tl.minimum(scores, level) - peak)


@triton.jit
def decide(tile: Tile, decisions: tl.tensor) -> None:
    k = tl.load(tile.rows.table).to(tl.int32)
    score, column = tl.zeros_like(tile.top), tl.full(tile.top.shape, -1, tl.int32)
    place = tl.zeros_like(k)
    while place < k:
        score, column = next_best(tile, score, column)
        tl.store(decisions + tile.rows.indices * k + place, column, tile.rows.live)
        place += 1
