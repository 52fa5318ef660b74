"""Rejection in Triton, by water-filling. `_solvers.reject` derives the problem:

find the level at which the top probability is 1 - cost, but at least that of 0-1 loss
"""

from functools import lru_cache

import numpy as np
import triton
import triton.language as tl

from convfy._arrays.types import SameArray
from convfy._kernels.triton.levels import (
    best_class,
    hidden_reaches,
    projection_threshold,
    sum_and_count,
)
from convfy._kernels.triton.stages import Stages
from convfy._kernels.triton.tile import INF, Tile, any_row, raised_peak, read, row_sum
from convfy._kernels.triton.zero_one import shifted
from convfy._problem import Problem
from convfy._solvers.reject import CappedLevel
from convfy.tasks import Reject


def stages_for(problem: Problem[Reject]) -> Stages:

    def solution(
        scores: SameArray, level: SameArray, unspent: SameArray, _: SameArray
    ) -> CappedLevel:
        return CappedLevel(level, unspent / problem.strength)

    return Stages(search, shifted, solution, decide, _table(problem.task), has_level=True)


@lru_cache(maxsize=32)
def _table(task: Reject) -> np.ndarray:
    return np.array([1 - task.cost])


@triton.jit
def search(tile: Tile) -> tuple[tl.tuple, tl.tensor]:
    """Find the level, and the strength that is left for rejecting."""
    cap, strength, zeros = tl.load(tile.rows.table), tile.rows.strength, tl.zeros_like(tile.top)
    capped = _level_at_cap(tile, cap)
    level = projection_threshold(tile, zeros, strength, capped)
    total, count = sum_and_count(tile, zeros, level)
    unspent = tl.where(level == capped, tl.maximum(strength - (total - count * level), 0.0), 0.0)
    return (level, unspent, zeros), level + strength - cap * unspent


@triton.jit
def _level_at_cap(tile: Tile, cap: tl.tensor) -> tl.tensor:
    """Do what `RejectSolver._level_at_cap` does, but stop below the reach of the strength."""
    level, goes_on = tl.zeros_like(tile.top), tile.top == tile.top
    while any_row(goes_on):
        held = tl.zeros_like(level)
        if hidden_reaches(tile, 0.0, level):
            runner_up, odds = held - INF, held
            for start in range(0, tile.rows.size, tile.peaks.shape[1]):
                held, runner_up, odds = _add_block(read(tile, start), level, held, runner_up, odds)
        else:
            held, runner_up, odds = _add_block(
                tile.peaks, level, held, tile.hidden, tile.hidden_odds
            )
        mass = 1 - cap * held
        lower = runner_up + tl.log(odds * cap / mass)
        fell = goes_on & (mass > 0) & (lower < level)
        level = tl.where(fell, lower, level)
        goes_on = fell & (level < runner_up) & (level >= -tile.rows.strength)
    return level


@triton.jit
def _add_block(
    scores: tl.tensor, level: tl.tensor, held: tl.tensor, runner_up: tl.tensor, odds: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Update the count of scores that reach the level, the best other one, and the others' odds."""
    runner_up, factor, more = raised_peak(runner_up, tl.where(scores < level, scores, -INF))
    held += row_sum((scores >= level).to(level.dtype))
    return held, runner_up, odds * factor + row_sum(more)


@triton.jit
def decide(tile: Tile, decisions: tl.tensor) -> None:
    found, _ = search(tile)
    best = best_class(tile)
    decision = tl.where((-found[0] >= found[1]) | (best < 0), best, tile.rows.size)
    tl.store(decisions + tile.rows.indices, decision, tile.rows.live)
