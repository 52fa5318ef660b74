"""Ordinal error in Triton, by a binary search and Newton's method. See `_solvers.ordinal`:

    min over a point x between the levels of  logsumexp(scores + scale * loss interpolated at x)

The point is given as a distance, which is the weight of the upper level times the strength and the
step between the two, so that nothing is divided by the strength.
"""

import math
from functools import lru_cache

import numpy as np
import triton
import triton.language as tl

from convfy._arrays.types import SameArray
from convfy._kernels.triton.stages import Stages
from convfy._kernels.triton.tile import (
    INF,
    Rows,
    Tile,
    any_row,
    by_class,
    epsilon,
    raised_peak,
    read,
    row_sum,
)
from convfy._problem import Problem
from convfy._solvers.ordinal import Neighbours
from convfy.tasks import Ordinal

# The table has three factors, then the levels' values, then the steps between them.
_SQUARE, _TOO_LOW, _TOO_HIGH, _VALUES = map(tl.constexpr, range(4))
# Newton's method takes two to four steps. Bisection follows, in case it goes round in a circle.
_NEWTON_STEPS = tl.constexpr(8)


def stages_for(problem: Problem[Ordinal]) -> Stages:

    def solution(
        scores: SameArray, lower: SameArray, weight: SameArray, _: SameArray
    ) -> Neighbours:
        return Neighbours(lower[:, 0].long(), weight[:, 0])

    table = _table(problem.task, problem.size)
    return Stages(search, shifted, solution, decide, table, is_heavy=True)


@lru_cache(maxsize=32)
def _table(task: Ordinal, size: int) -> np.ndarray:
    values = task._values(np.arange(size))
    # A power of two, so that whole numbers stay exact in float32.
    unit = 2.0 ** math.ceil(math.log2(values[-1] - values[0]))
    factors = (unit, 0, 0) if task.error == "squared" else (0, *task._slopes)
    factors = np.array(factors) * (unit / task.spread(size))
    return np.concatenate([factors, (values - values[0]) / unit, np.diff(values) / unit])


@triton.jit
def _step(rows: Rows, lower: tl.tensor) -> tl.tensor:
    return tl.load(rows.table + _VALUES + rows.size + lower)


@triton.jit
def _line(rows: Rows, columns: tl.tensor, lower: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the shift for the level `lower`, and its slope in the distance to the next."""
    table = rows.table
    excess = tl.load(table + _VALUES + lower) - by_class(rows, table + _VALUES, columns)
    square = tl.load(table + _SQUARE)
    linear = tl.where(columns <= lower, tl.load(table + _TOO_HIGH), -tl.load(table + _TOO_LOW))
    slope = square * (2 * excess + _step(rows, lower)) + linear
    return rows.strength * excess * (square * excess + linear), slope


@triton.jit
def _balance(tile: Tile, lower: tl.tensor, distance: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the best shifted score, whether the conjugate still falls, and Newton's step.

    The step is for the logarithm of what makes it rise over what makes it fall, which is linear
    in the distance unless the error is squared.
    """
    up, down = tl.zeros_like(distance), tl.zeros_like(distance)
    up_slope, down_slope, peak = up, down, up - INF
    for start in range(0, tile.rows.size, tile.peaks.shape[1]):
        shift, slope = _line(tile.rows, start + tile.rows.lanes, lower)
        peak, factor, odds = raised_peak(peak, read(tile, start) + (shift + distance * slope))
        rising, falling = odds * tl.maximum(slope, 0.0), odds * tl.minimum(slope, 0.0)
        up, down = up * factor + row_sum(rising), down * factor - row_sum(falling)
        up_slope = up_slope * factor + row_sum(rising * slope)
        down_slope = down_slope * factor + row_sum(falling * slope)
    return peak, up < down, tl.log(down / up) / (up_slope / up + down_slope / down)


@triton.jit
def _lower_level(tile: Tile) -> tl.tensor:
    low = tl.zeros(tile.top.shape, tl.int32)
    high = low + (tile.rows.size - 2)
    while any_row(low < high):
        middle = (low + high) >> 1
        end = tile.rows.strength * _step(tile.rows, middle)
        further = _balance(tile, middle, end)[1] & (low < high)
        low, high = tl.where(further, middle + 1, low), tl.where(further, high, middle)
    return low


@triton.jit
def search(tile: Tile) -> tuple[tl.tuple, tl.tensor]:
    """Find the lower level, the weight of the upper one, and the best shifted score."""
    lower = _lower_level(tile)
    end = tile.rows.strength * _step(tile.rows, lower)
    point, low, high = tl.zeros_like(end), tl.zeros_like(end), end
    goes_on, steps, least = (end > 0) & (tile.top == tile.top), 0, epsilon(end)
    while any_row(goes_on):
        _, falls, move = _balance(tile, lower, point)
        low, high = tl.where(falls, point, low), tl.where(falls, high, point)
        is_newton = (tl.abs(move) < INF) & (steps < _NEWTON_STEPS)
        goal = tl.minimum(tl.maximum(point + move, low), high)
        goal = tl.where(is_newton, goal, (low + high) / 2)
        is_far = tl.abs(goal - point) > tl.where(is_newton, tl.sqrt(least) / 8, least * end)
        point = tl.where(goes_on, goal, point)
        goes_on &= is_far
        steps += 1
    weight = tl.where(point > 0, point / end, 0.0)
    peak = _balance(tile, lower, weight * end)[0]
    return (lower.to(end.dtype), weight, peak), peak


@triton.jit
def shifted(rows: Rows, scores: tl.tensor, columns: tl.tensor, found: tl.tuple) -> tl.tensor:
    lower = found[0].to(tl.int32)
    shift, slope = _line(rows, columns, lower)
    return scores + (shift + found[1] * (rows.strength * _step(rows, lower)) * slope) - found[2]


@triton.jit
def decide(tile: Tile, decisions: tl.tensor) -> None:
    found, _ = search(tile)
    # A tie goes to the lower level, as in `OrdinalSolver.heaviest`.
    level = found[0].to(tl.int32) + (found[1] > 0.5 + 64 * epsilon(tile.top)).to(tl.int32)
    level = tl.where(tile.top == tile.top, level, -1)
    tl.store(decisions + tile.rows.indices, level, tile.rows.live)
