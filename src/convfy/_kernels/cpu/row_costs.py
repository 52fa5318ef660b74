"""Costs per row on the CPU: as `cost_matrix`, with `Tile.costs` as [class, decision]."""

import math

from convfy._kernels.cpu.active_set.slots import as_settings, slots_of
from convfy._kernels.cpu.active_set.stages import listed_stages, propose_cheapest
from convfy._kernels.cpu.program import Effort, TaskStages
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import any_lane, fma, full, maximum, minimum, where
from convfy._kernels.cpu.runtime.types import Mask, Vector, Vectors
from convfy._kernels.cpu.tile import BAD_LABEL, Tile, uniform_mask
from convfy._kernels.cpu.two_by_two import with_closed_form
from convfy._problem import Problem
from convfy.tasks._row_costs import RowTables


def stages_for(problem: Problem[RowTables], effort: Effort) -> TaskStages:
    count = problem.task.n_decisions
    stages = listed_stages(
        problem,
        effort,
        n_decisions=count,
        task_scratch=count,
        prepare=prepare,
        oracle=oracle,
        load_column=load_column,
        decisions_for=lambda codes: codes[..., 0],
        cost_width=count * problem.size,
    )
    return with_closed_form(stages, problem) if problem.size == count == 2 else stages


def prepare(tile: Tile) -> None:
    """Do what `read_row_costs` does, and add each class's least cost to its score."""
    costs, size, count = tile.costs, tile.size, int(as_settings(tile.settings).n_decisions)
    least, is_useful = tile.scratch, advance(tile.scratch, size)
    check = spread = full(costs, 0.0)
    for place in range(size * count):
        check = fma(costs[place], 0.0, check)
    tile.row.status = where(check == 0.0, tile.row.status, BAD_LABEL)
    lowest = spread + math.inf
    for j in range(size):
        least[j] = spread + math.inf
        for place in range(j * count, (j + 1) * count):
            costs[place] = where(check == 0.0, costs[place], 0.0)
            least[j] = minimum(costs[place], least[j])
        lowest = minimum(least[j], lowest)
    for decision in range(count):
        is_dominated = _is_dominated(tile, decision, count)
        is_useful[decision] = where(is_dominated, 0.0, 1.0)
        for j in range(size):
            spread = maximum(
                where(is_dominated, 0.0, costs[j * count + decision] - least[j]), spread
            )
    inverse = where(spread > 0.0, 1.0 / spread, 0.0)
    for j in range(size):
        tile.scores[j] = fma((least[j] - lowest) * inverse, tile.plan.strength, tile.scores[j])
        for decision in range(count):
            # Two spreads above the least cost, a decision is never taken.
            regret = (costs[j * count + decision] - least[j]) * inverse
            costs[j * count + decision] = where(is_useful[decision] > 0.0, regret, 2.0)
    tile.row.weight *= spread


@inlined
def _is_dominated(tile: Tile, decision: int, count: int) -> Mask:
    found = uniform_mask(tile.costs, False)
    for rival in range(count):
        never_better = uniform_mask(tile.costs, rival != decision)
        ever_worse = uniform_mask(tile.costs, rival < decision)
        for start in range(0, tile.size * count, count):
            if not any_lane(never_better):
                break
            own, other = tile.costs[start + decision], tile.costs[start + rival]
            never_better, ever_worse = never_better & (own >= other), ever_worse | (own > other)
        found = found | (never_better & ever_worse)
    return found


def oracle(tile: Tile, n_used: int) -> None:
    work, count = slots_of(tile), int(as_settings(tile.settings).n_decisions)
    for decision in range(count):
        price = full(tile.mean, 0.0)
        for j in range(tile.size):
            price = fma(tile.mean[j], tile.costs[j * count + decision], price)
        work.task[decision] = price
    propose_cheapest(tile, work, n_used, work.task, count)


def load_column(tile: Tile, code: Vectors, column: Vectors, among: Vector) -> None:
    work, count = slots_of(tile), int(as_settings(tile.settings).n_decisions)
    for decision in range(count):
        takes = (among > 0.0) & (code[0] == decision)
        for j in range(tile.size if any_lane(takes) else 0):
            column[j] = where(takes, tile.costs[j * count + decision] - work.first[j], column[j])
