"""Costs per row on the CPU.

`Tile.costs` has a row's regrets in spreads, as [decision, class], and then each class's least cost.
"""

import math
from functools import cache
from typing import Any

import numpy as np
from numba import types

from convfy._core.problem import Problem
from convfy._kernels.cpu.active_set.prices import offer_cheapest, offers_for
from convfy._kernels.cpu.active_set.slots import TASK_SETTINGS, lay_out
from convfy._kernels.cpu.active_set.stages import active_set_stages
from convfy._kernels.cpu.runtime.compiling import compiled, writes
from convfy._kernels.cpu.runtime.memory import skip
from convfy._kernels.cpu.runtime.simd import bits, fma, full, where
from convfy._kernels.cpu.task_stages import Effort, TaskStages
from convfy._kernels.cpu.tile import Tile
from convfy.tasks.row_costs import RowTables

_N_DECISIONS = TASK_SETTINGS


def stages_for(problem: Problem, effort: Effort) -> TaskStages:
    assert isinstance(problem.task, RowTables)
    count = problem.task.n_decisions
    return active_set_stages(
        problem,
        effort,
        n_decisions=count,
        offers=offers_for(count),
        slots=max(24, 6 * offers_for(count)),
        code_length=1,
        task_settings=[count],
        task_spare=count,
        products_per_offer=count * problem.size,
        prepare=prepare,
        offer=offer,
        fetch=fetch,
        decisions_for=lambda codes: codes[..., 0],
        pack_costs=pack_costs,
        cost_width=(count + 1) * problem.size,
    )


def prepare(tile: Tile) -> None:
    """Add each class's lowest cost, which shifts its score whatever the mixture is."""
    least = skip(tile.costs, int(tile.settings[_N_DECISIONS]) * tile.size)
    for j in range(tile.size):
        tile.scores[j] = fma(least[j], tile.plan.strength, tile.scores[j])


def offer(tile: Tile, height: int) -> None:
    at, size, count = lay_out(tile), tile.size, int(tile.settings[_N_DECISIONS])
    for decision in range(count):
        price = full(tile.mean, 0.0)
        for j in range(size):
            price = fma(tile.mean[j], tile.costs[decision * size + j], price)
        at.task[decision] = price
    offer_cheapest(tile, at, height, at.task, count)


def fetch(tile: Tile, code: Any, column: Any, among: Any) -> None:
    at, size = lay_out(tile), tile.size
    for decision in range(int(tile.settings[_N_DECISIONS])):
        takes = (among > 0.0) & (code[0] == decision)
        for j in range(size if bits(takes) else 0):
            column[j] = where(takes, tile.costs[decision * size + j] - at.first[j], column[j])


def pack_costs(costs: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray] | None:
    """Do what `read_row_costs` does. Return the tile's costs and the spreads, or None if bad."""
    rows, size, count = costs.shape
    packed, spreads = np.empty((rows, count + 1, size), dtype), np.empty(rows, dtype)
    costs = costs if costs.dtype in (np.float32, np.float64) else costs.astype(np.float64)
    is_finite = _compiled_pack(costs.dtype, dtype)(costs, packed, spreads, np.empty(size + count))
    return (packed, spreads) if is_finite else None


@cache
def _compiled_pack(given: np.dtype, dtype: np.dtype) -> Any:
    costs = types.Array(writes(given, 3).dtype, 3, "A", readonly=True, aligned=False)
    return compiled(_pack, (costs, writes(dtype, 3), writes(dtype, 1), writes(float, 1)), _pack)


def _pack(costs: Any, packed: Any, spreads: Any, spare: Any) -> bool:
    rows, size, count = costs.shape
    least, is_useful, check = spare[:size], spare[size:], 0.0
    for row in range(rows):
        lowest, spread = math.inf, 0.0
        for j in range(size):
            low = math.inf
            for decision in range(count):
                low, check = (
                    min(low, costs[row, j, decision]),
                    check + 0.0 * costs[row, j, decision],
                )
            least[j], lowest = low, min(lowest, low)
        for decision in range(count):
            is_dominated, regret = False, 0.0
            for rival in range(count):
                never_better, ever_worse = True, rival < decision
                for j in range(size if rival != decision else 0):
                    never_better &= costs[row, j, decision] >= costs[row, j, rival]
                    ever_worse |= costs[row, j, decision] > costs[row, j, rival]
                is_dominated |= never_better & ever_worse
            for j in range(size):
                regret = max(regret, costs[row, j, decision] - least[j])
            is_useful[decision], spread = (
                not is_dominated,
                spread if is_dominated else max(spread, regret),
            )
        spreads[row], inverse = spread, 1 / spread if spread > 0 else 0.0
        for j in range(size):
            for decision in range(count):
                # Two spreads above the least cost, a decision is never taken.
                regret = (costs[row, j, decision] - least[j]) * inverse
                packed[row, decision, j] = regret if is_useful[decision] else 2.0
            packed[row, count, j] = (least[j] - lowest) * inverse
    return bool(check == 0)
