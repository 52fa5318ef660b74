"""Costs per row in Triton: one program turns them into regrets, as `read_row_costs` does."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from convfy._arrays import positions
from convfy._arrays.torch import working_dtype
from convfy._arrays.types import SameArray
from convfy._kernels.triton.cost_matrix import search, shifted
from convfy._kernels.triton.launch import launch, rounded_up
from convfy._kernels.triton.stages import Regrets, Stages
from convfy._kernels.triton.tile import INF, Rows, or_nan, row_max, row_min
from convfy._problem import Problem
from convfy._solvers.active_set.solver import Mixture
from convfy.tasks._row_costs import RowTables

# A block holds every decision for some classes.
_NUMBERS_IN_A_BLOCK = 1024


def stages_for(problem: Problem[RowTables]) -> Stages | None:
    if problem.task.n_decisions > _NUMBERS_IN_A_BLOCK:
        return None
    return Stages(search, shifted, _solution, constant=_constant, regrets=_regrets)


def _solution(scores: Tensor, weights: SameArray) -> Mixture:
    decisions: SameArray = positions(weights.shape[1], weights)
    return Mixture(decisions.expand(weights.shape), weights)


def _regrets(scores: Tensor, costs: Tensor) -> Regrets:
    (count, size, n_decisions), dtype = costs.shape, working_dtype(scores)
    shapes = (count, n_decisions, size), (count, size), (count,)
    regrets = Regrets(*(scores.new_empty(shape, dtype=dtype) for shape in shapes))
    width = rounded_up(n_decisions)
    block = min(rounded_up(size), _NUMBERS_IN_A_BLOCK // width)
    height = _NUMBERS_IN_A_BLOCK // (width * block)
    # Differences between costs count, so they are taken before any rounding.
    is_narrow = costs.is_floating_point() and costs.itemsize <= 4 and dtype == torch.float32
    shape = size, n_decisions, height, block, width, tl.float32 if is_narrow else tl.float64
    launch(_normalize, -(-count // height), 8, costs.contiguous(), *regrets, count, *shape)
    return regrets


@triton.jit
def _constant(rows: Rows, shares: tl.tensor, columns: tl.tensor) -> tl.tensor:
    at = rows.table + rows.indices * rows.size + columns
    return -rows.strength * shares * tl.load(at, rows.live & (columns < rows.size), 0)


@triton.jit
def _block(
    costs: tl.tensor,
    classes: tl.tensor,
    decisions: tl.tensor,
    size: tl.constexpr,
    n_decisions: tl.constexpr,
) -> tl.tensor:
    """Return (height, classes, decisions) costs. The padding repeats the last, and so ties."""
    offsets = tl.minimum(classes, size - 1)[:, None] * n_decisions
    offsets += tl.minimum(decisions, n_decisions - 1)[None, :]
    return tl.load(costs[:, :, None] + offsets[None, :, :])


@triton.jit(do_not_specialize=["costs", "count"])
def _normalize(
    costs: tl.tensor,
    regrets: tl.tensor,
    least: tl.tensor,
    row_weights: tl.tensor,
    count: tl.int64,
    size: tl.constexpr,
    n_decisions: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    width: tl.constexpr,
    dtype: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    own = costs + tl.minimum(rows, count - 1) * size * n_decisions
    lanes, decisions = tl.arange(0, block), tl.arange(0, width)

    is_dominated = tl.zeros((height, width), tl.int1)
    for rival in range(n_decisions):
        lowest, highest = tl.zeros((height, width), dtype), tl.zeros((height, width), dtype)
        for start in range(0, size, block):
            lead = _block(own, start + lanes, decisions, size, n_decisions).to(dtype)
            lead -= _block(own, start + lanes, rival + tl.arange(0, 1), size, n_decisions).to(dtype)
            lowest = tl.minimum(lowest, tl.min(lead, 1))
            highest = tl.maximum(highest, tl.max(lead, 1))
        is_dominated |= (lowest == 0) & ((highest > 0) | (decisions[None, :] > rival))

    spread, floor = tl.zeros((height, 1), dtype), tl.full((height, 1), INF, dtype)
    for start in range(0, size, block):
        part = _block(own, start + lanes, decisions, size, n_decisions).to(dtype)
        excess = tl.where(is_dominated[:, None, :], 0.0, part - tl.min(part, 2, keep_dims=True))
        spread = tl.maximum(spread, row_max(tl.max(tl.where(tl.abs(part) < INF, excess, INF), 2)))
        floor = tl.minimum(floor, row_min(tl.min(part, 2)))
    spread = or_nan(spread < INF, spread)
    unit = tl.where(spread == 0, INF, spread)
    tl.store(row_weights + rows, spread.to(row_weights.dtype.element_ty), rows < count)

    for start in range(0, size, block):
        classes = (start + lanes)[None, :]
        part = _block(own, start + lanes, decisions, size, n_decisions).to(dtype)
        best, exists = tl.min(part, 2), (rows < count) & (classes < size)
        head_starts = (best - floor) / unit
        tl.store(least + rows * size + classes, head_starts.to(least.dtype.element_ty), exists)
        excess = (part - best[:, :, None]) / unit[:, :, None]
        # Two spreads above the least cost, a decision is never taken.
        excess = tl.where(is_dominated[:, None, :], 2.0, excess)
        at = (rows * size * n_decisions + classes)[:, :, None] + decisions[None, None, :] * size
        is_cell = exists[:, :, None] & (decisions < n_decisions)[None, None, :]
        tl.store(regrets + at, excess.to(regrets.dtype.element_ty), is_cell)
