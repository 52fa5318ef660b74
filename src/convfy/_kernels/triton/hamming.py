"""Hamming loss in Triton, by soft thresholding. `_solvers.hamming` derives, for each label:

shifted = clip(centre, score - strength * threshold, score + strength * (1 - threshold))
"""

from functools import lru_cache

import numpy as np
import triton
import triton.language as tl

from convfy._arrays.types import SameArray
from convfy._kernels.triton.stages import Stages
from convfy._kernels.triton.tile import Rows, Tile, by_class, put, read, row_sum
from convfy._problem import Problem
from convfy._solvers.base import Weights
from convfy._solvers.hamming import HammingSolver
from convfy.entropies import Shannon
from convfy.tasks import Hamming


def stages_for(problem: Problem[Hamming]) -> Stages:

    def solution(scores: SameArray, *_: SameArray) -> Weights:
        return HammingSolver(problem).search(scores)

    table = _table(problem.task, problem.size)
    return Stages(search, shifted, solution, decide, table, constant, is_heavy=True)


@lru_cache(maxsize=32)
def _table(task: Hamming, size: int) -> np.ndarray:
    ones = np.ones(size)
    _, _, threshold, relative_cost = task._label_costs(ones)
    return np.stack(
        [ones * threshold, Shannon().binary_slope(ones * threshold), ones * relative_cost]
    )


@triton.jit
def _moves(rows: Rows, columns: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return each label's threshold, its score, and how far a score can move down and up."""
    threshold = by_class(rows, rows.table, columns)
    centre = by_class(rows, rows.table + rows.size, columns)
    strength = rows.strength * by_class(rows, rows.table + 2 * rows.size, columns)
    return threshold, centre, strength * threshold, strength * (1 - threshold)


@triton.jit
def search(tile: Tile) -> tuple[tl.tuple, tl.tensor]:
    spent, zeros = tl.zeros_like(tile.peaks), tl.zeros_like(tile.top)
    for start in range(0, tile.rows.size, tile.peaks.shape[1]):
        threshold, centre, down, up = _moves(tile.rows, start + tile.rows.lanes)
        spent += threshold * tl.minimum(tl.maximum(read(tile, start) + up - centre, 0.0), down + up)
    return (zeros, zeros, zeros), row_sum(spent)


@triton.jit
def shifted(rows: Rows, scores: tl.tensor, columns: tl.tensor, found: tl.tuple) -> tl.tensor:
    _, centre, down, up = _moves(rows, columns)
    return tl.maximum(scores - down, tl.minimum(scores + up, centre))


@triton.jit
def constant(rows: Rows, shares: tl.tensor, columns: tl.tensor) -> tl.tensor:
    _, _, down, up = _moves(rows, columns)
    rest = 1 - shares
    entropy = shares * tl.log(tl.where(shares > 0, shares, 1.0))
    entropy += rest * tl.log(tl.where(rest > 0, rest, 1.0))
    return entropy - tl.minimum(shares * up, rest * down)


@triton.jit
def decide(tile: Tile, decisions: tl.tensor) -> None:
    for start in range(0, tile.rows.size, tile.peaks.shape[1]):
        columns = start + tile.rows.lanes
        _, centre, down, up = _moves(tile.rows, columns)
        is_in = (read(tile, start) - centre > (down - up) / 2).to(tl.int32)
        put(tile.rows, decisions, columns, tl.where(tile.top == 0, is_in, -1))
