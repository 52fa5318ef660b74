"""Cost matrices on the CPU, by the active-set method. The oracle computes every decision's risk.

    min over weights in the simplex of  base(scores + strength * weights @ regrets)

The table holds the regrets: each cost above its class's lowest, in spreads, as [decision, class].
"""

from weakref import WeakKeyDictionary

import numpy as np

from convfy._kernels.cpu.active_set.slots import TASK_SETTINGS, as_settings, slots_of
from convfy._kernels.cpu.active_set.stages import listed_stages, propose_cheapest
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.memory import advance, as_scalars, load, transpose
from convfy._kernels.cpu.runtime.simd import fma, full, lanes, where
from convfy._kernels.cpu.runtime.types import Vector, Vectors
from convfy._kernels.cpu.tile import Tile
from convfy._kernels.cpu.two_by_two import with_closed_form
from convfy._problem import Problem
from convfy.tasks import CostMatrix

# A schedule makes a kernel for each strength, and all of them share one copy.
_float32_tables: WeakKeyDictionary[CostMatrix, np.ndarray] = WeakKeyDictionary()


def stages_for(problem: Problem[CostMatrix], effort: Effort) -> TaskStages:
    task = problem.task
    table, count, least = task._useful_regrets, len(task.useful), task._least_losses()
    if effort.dtype == np.float32:
        if task not in _float32_tables:
            _float32_tables[task] = table.astype(np.float32)
        table = _float32_tables[task]
    head_starts = problem.scale * (least - least.min())
    stages = listed_stages(
        problem,
        effort,
        n_decisions=count,
        task_settings=head_starts,
        task_scratch=count + 16,
        table=table,
        prepare=prepare if head_starts.any() else None,
        oracle=oracle,
        load_column=load_column,
        decisions_for=lambda codes: task.useful[codes[..., 0]],
    )
    return with_closed_form(stages, problem) if table.shape == (2, 2) else stages


def prepare(tile: Tile) -> None:
    """Add each class's lowest cost, which shifts its score whatever the mixture is."""
    for j in range(tile.size):
        tile.scores[j] += tile.settings[TASK_SETTINGS + j]


def oracle(tile: Tile, n_used: int) -> None:
    work = slots_of(tile)
    mean = tile.mean
    size = tile.size
    count = int(as_settings(tile.settings).n_decisions)
    prices, zero = work.task, full(mean, 0.0)
    for first in range(0, count, 5):
        r0 = advance(tile.table, first * size)
        r1 = advance(tile.table, min(first + 1, count - 1) * size)
        r2 = advance(tile.table, min(first + 2, count - 1) * size)
        r3 = advance(tile.table, min(first + 3, count - 1) * size)
        r4 = advance(tile.table, min(first + 4, count - 1) * size)
        # Ten sums at once keep the multipliers busy.
        a0 = a1 = a2 = a3 = a4 = b0 = b1 = b2 = b3 = b4 = zero
        for j in range(0, size - 1, 2):
            even, odd = mean[j], mean[j + 1]
            a0, b0 = fma(even, r0[j], a0), fma(odd, r0[j + 1], b0)
            a1, b1 = fma(even, r1[j], a1), fma(odd, r1[j + 1], b1)
            a2, b2 = fma(even, r2[j], a2), fma(odd, r2[j + 1], b2)
            a3, b3 = fma(even, r3[j], a3), fma(odd, r3[j + 1], b3)
            a4, b4 = fma(even, r4[j], a4), fma(odd, r4[j + 1], b4)
        last, j = mean[size - 1] if size % 2 else zero, size - 1
        prices[first], prices[first + 1] = fma(last, r0[j], a0 + b0), fma(last, r1[j], a1 + b1)
        prices[first + 2], prices[first + 3] = fma(last, r2[j], a2 + b2), fma(last, r3[j], a3 + b3)
        prices[first + 4] = fma(last, r4[j], a4 + b4)
    propose_cheapest(tile, work, n_used, prices, count)


def load_column(tile: Tile, code: Vectors, column: Vectors, among: Vector) -> None:
    work, size, width = slots_of(tile), tile.size, lanes(code)
    square = work.task
    end = int(as_settings(tile.settings).n_decisions) * size
    zero = full(code, 0.0)
    for start in range(0, size, width):
        for row in range(width):
            offset = int(as_scalars(code)[row]) * size + start
            square[row] = load(advance(tile.table, offset), end - offset, zero)
        transpose(square)
        for j in range(start, min(start + width, size)):
            column[j] = where(among > 0.0, square[j - start] - work.first[j], column[j])
