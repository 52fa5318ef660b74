"""Cost matrices in Triton. `pairwise` has left the shifted scores behind each row's record."""

from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from convfy._arrays.torch import TORCH, working_dtype
from convfy._arrays.types import SameArray
from convfy._kernels.triton.stages import Regrets, Stages
from convfy._kernels.triton.tile import INF, RECORD, Rows, Tile, by_class, row_max
from convfy._problem import Problem
from convfy._solvers.active_set.solver import Mixture
from convfy.tasks import CostMatrix

# A schedule makes a kernel for each strength, and all of them share one copy on the device.
_tables: WeakKeyDictionary[CostMatrix, tuple[np.ndarray, np.ndarray]] = WeakKeyDictionary()


def stages_for(problem: Problem[CostMatrix]) -> Stages:
    task = problem.task
    if task not in _tables:
        least = task._least_losses()
        _tables[task] = task._useful_regrets, (least - least.min()) / task.spread()
    tables = _tables[task]

    def regrets(scores: Tensor, costs: None) -> Regrets:
        return Regrets(*(TORCH.constant(it, scores, working_dtype(scores)) for it in tables))

    def solution(scores: SameArray, weights: SameArray) -> Mixture:
        useful = TORCH.constant(task.useful, scores, torch.int64)
        return Mixture(useful.expand(weights.shape), weights)

    return Stages(search, shifted, solution, constant=_constant, regrets=regrets)


@triton.jit
def _solved(rows: Rows, columns: tl.tensor) -> tl.tensor:
    return tl.load(rows.record + RECORD + columns, rows.live & (columns < rows.size), -INF)


@triton.jit
def search(tile: Tile) -> tuple[tl.tuple, tl.tensor]:
    zeros = tl.zeros_like(tile.top)
    peak = zeros - INF
    for start in range(0, tile.rows.size, tile.peaks.shape[1]):
        peak = tl.maximum(peak, row_max(_solved(tile.rows, start + tile.rows.lanes)))
    return (peak, zeros, zeros), peak


@triton.jit
def shifted(rows: Rows, scores: tl.tensor, columns: tl.tensor, found: tl.tuple) -> tl.tensor:
    return _solved(rows, columns) - found[0]


@triton.jit
def _constant(rows: Rows, shares: tl.tensor, columns: tl.tensor) -> tl.tensor:
    return -rows.strength * shares * by_class(rows, rows.table, columns)
