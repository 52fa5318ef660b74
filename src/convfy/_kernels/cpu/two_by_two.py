"""Two classes and two decisions, whose mixture has a closed form.

    min over w from 0 to 1 of  base(scores + strength * ((1 - w) * regrets[0] + w * regrets[1]))

The second decision's weight is the one that puts the probabilities where both have the same risk,
clipped to the range from 0 to 1. The regrets are in `Tile.costs`, as [class, decision], or else in
the table, as [decision, class].
"""

import numpy as np

from convfy._kernels.cpu.active_set.slots import ActiveSetSettings, as_settings
from convfy._kernels.cpu.entropies import SHANNON, SQUARED
from convfy._kernels.cpu.program import TaskStages
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.elementary import log
from convfy._kernels.cpu.runtime.fields import offsets_of
from convfy._kernels.cpu.runtime.simd import absolute, fma, full, maximum, minimum, sqrt, where
from convfy._kernels.cpu.runtime.types import Vector
from convfy._kernels.cpu.ties import move_past_boundary
from convfy._kernels.cpu.tile import Tile, set_result
from convfy._problem import Problem
from convfy._solvers import limits


def with_closed_form(stages: TaskStages, problem: Problem) -> TaskStages:
    """Replace the active-set method among `stages`, and keep the rest."""
    # Weights that differ by less than the general solver resolves tie, as they do there.
    gap = limits.tolerances(problem.strength, float(np.finfo(float).eps)).gap
    settings = np.array(stages.settings)
    settings[offsets_of(ActiveSetSettings)["tie"]] = 256 * gap
    return stages._replace(
        solve=solve,
        decide=decide,
        break_ties=break_ties,
        report_mixture=report_mixture,
        settings=settings,
        mixture_width=4,
        slots=2,
        oracle=None,
        load_column=None,
        nanoseconds_per_score=2,
        slowest_nanoseconds=0,
    )


@inlined
def _regrets(tile: Tile, decision: int) -> tuple[Vector, Vector]:
    if tile.plan.cost_width:
        return tile.costs[decision], tile.costs[2 + decision]
    return full(tile.row, tile.table[2 * decision]), full(tile.row, tile.table[2 * decision + 1])


def solve(tile: Tile) -> None:
    (a0, a1), (b0, b1), strength = _regrets(tile, 0), _regrets(tile, 1), tile.plan.strength
    edge0, edge1 = b0 - a0, b1 - a1
    first, second = fma(a0, strength, tile.scores[0]), fma(a1, strength, tile.scores[1])
    # The probabilities at which the risks are equal, and the lead in scores that gives them.
    even0, even1 = edge1 / (edge1 - edge0), edge0 / (edge0 - edge1)
    if tile.plan.entropy == SHANNON:
        lead = log(-edge0 / edge1)
    elif tile.plan.entropy == SQUARED:
        lead = even1 - even0
    else:
        lead = 2.0 * (sqrt(even1) - sqrt(even0))
    weight = minimum(maximum((lead - (second - first)) / (strength * (edge1 - edge0)), 0.0), 1.0)
    is_dominated = ((edge0 > 0.0) & (edge1 > 0.0)) | ((edge0 < 0.0) & (edge1 < 0.0))
    tile.row.share = weight = where(is_dominated, where(edge0 < 0.0, 1.0, 0.0), weight)
    tile.mean[0] = fma(strength * weight, edge0, first)
    tile.mean[1] = fma(strength * weight, edge1, second)
    call(tile.plan.normalize, (tile, tile.mean))


def decide(tile: Tile) -> None:
    set_result(tile, 0, where(tile.row.share > 0.5 + as_settings(tile.settings).tie, 1.0, 0.0))


def break_ties(tile: Tile) -> None:
    (a0, a1), (b0, b1), weight = _regrets(tile, 0), _regrets(tile, 1), tile.row.share
    sign = where(weight > 0.5 + as_settings(tile.settings).tie, -1.0, 1.0)
    tile.scratch[0], tile.scratch[1] = sign * (b0 - a0), sign * (b1 - a1)
    tile.mean[0], tile.mean[1] = tile.mean[0] * tile.row.factor, tile.mean[1] * tile.row.factor
    move_past_boundary(tile, tile.scratch, 0.5 + absolute(weight - 0.5))


def report_mixture(tile: Tile) -> None:
    weight = tile.row.share
    for place, value in enumerate((1.0 - weight, weight, full(weight, 0.0), full(weight, 1.0))):
        set_result(tile, place, value)
