"""The stages that read a solved mixture: its heaviest decision, its probabilities, or all of it."""

import math

from convfy._kernels.cpu.active_set.hessian import set_hessian, set_products, sweep
from convfy._kernels.cpu.active_set.newton_step import set_curvature, set_shift
from convfy._kernels.cpu.active_set.slots import Slots, slots_of
from convfy._kernels.cpu.active_set.solve import add_candidates
from convfy._kernels.cpu.entropies import SHANNON
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.simd import (
    absolute,
    any_lane,
    fma,
    full,
    lane,
    maximum,
    sqrt,
    where,
)
from convfy._kernels.cpu.runtime.types import Vector
from convfy._kernels.cpu.ties import margin_share, moved
from convfy._kernels.cpu.tile import SOLVED, TIED, UNSOLVED, Tile, row_max, uniform_mask


@inlined
def _heaviest_slot(tile: Tile, work: Slots, n_used: int) -> Vector:
    """As in `GeneralSolver`: of weights that tie, the lower index or the first slot wins."""
    top, is_index = row_max(work.weights, n_used, False), work.settings.code_length == 1
    floor = top * (1 - work.settings.tie)
    if work.settings.accuracy:
        floor = top - 4.0 * tile.row.weight_error
    heaviest, rank, count = full(top, 0.0), full(top, math.inf), full(top, 0.0)
    for slot in range(n_used):
        ties = (work.weights[slot] >= floor) & (work.weights[slot] > 0.0)
        own = work.codes[slot] if is_index else full(top, slot)
        heaviest = where(ties & (own < rank), slot, heaviest)
        rank = where(ties & (own < rank), own, rank)
        count = where(ties, count + 1.0, count)
    if work.settings.accuracy:
        is_uncertain = (count > 1.0) & (tile.row.status == SOLVED)
        tile.row.status = where(is_uncertain, UNSOLVED, tile.row.status)
    return heaviest


def decide(tile: Tile) -> None:
    work = slots_of(tile)
    n_used = int(lane(tile.row.n_used, 0))
    length = int(work.settings.code_length)
    heaviest = _heaviest_slot(tile, work, n_used)
    for slot in range(n_used):
        for place in range(length):
            code = work.codes[slot * length + place]
            tile.mean[place] = where(heaviest == slot, code, tile.mean[place])


def report_mixture(tile: Tile) -> None:
    """Write each slot's weight, and then each one's code."""
    work = slots_of(tile)
    slots, length = int(work.settings.slots), int(work.settings.code_length)
    for slot in range(slots):
        tile.mean[slot] = work.weights[slot]
        for place in range(slot * length, (slot + 1) * length):
            tile.mean[slots + place] = where(work.weights[slot] > 0.0, work.codes[place], 0.0)


def break_ties(tile: Tile) -> None:
    """Take the first step of `_solvers.active_set.ties`. A row that needs more is `TIED`."""
    work, n_used, zero = slots_of(tile), int(lane(tile.row.n_used, 0)), full(tile.row, 0.0)
    heaviest = _heaviest_slot(tile, work, n_used)
    if _lead_the_support(tile, work, n_used, heaviest):
        _move_mean(tile, work)
    call(tile.plan.oracle, (tile, n_used))
    n_used = add_candidates(tile, work, n_used, tile.row.nan_if_invalid == 0.0, 0)
    set_products(work.risks, work, tile.mean, 0, tile.size, tile.size, n_used)
    own, best = zero, zero + math.inf
    for slot in range(n_used):
        own = where(heaviest == slot, work.risks[slot], own)
        best = where((work.present[slot] > 0.0) & (work.risks[slot] < best), work.risks[slot], best)
    tile.row.status = where((best < own) & (tile.row.status == SOLVED), TIED, tile.row.status)


@inlined
def _lead_the_support(tile: Tile, work: Slots, n_used: int, heaviest: Vector) -> bool:
    """Set `Slots.shift` to the change of the scores, unless no row has a rival."""
    zero = own_weight = own_risk = full(heaviest, 0.0)
    has_rival = uniform_mask(zero, False)
    for slot in range(n_used):
        work.present[slot] = where((work.weights[slot] > 0.0) & ~(heaviest == slot), 1.0, 0.0)
        has_rival = has_rival | (work.present[slot] > 0.0)
        own_weight = where(heaviest == slot, work.weights[slot], own_weight)
        own_risk = where(heaviest == slot, work.risks[slot], own_risk)
    if not any_lane(has_rival):
        return False
    curvature = set_curvature(tile, work, SHANNON, False)
    set_hessian(tile, work, curvature, n_used, heaviest, 1.0, tile.plan.width == tile.size)
    for slot in range(n_used):
        work.direction[slot], work.free[slot] = (
            (work.risks[slot] - own_risk) * work.present[slot],
            zero,
        )
        work.step[slot] = work.matrix[slot * work.room + slot]
    for slot in range(n_used):
        pivot = (
            maximum(work.matrix[slot * work.room + slot], 0.0)
            + 16 * work.settings.epsilon * work.step[slot]
        )
        sweep(work, n_used, slot, (work.present[slot] > 0.0) & (work.step[slot] > 0.0), pivot)

    # The matrix is now minus the inverse, and `direction` removes what is left of the gap.
    equal = shared = total = zero
    for slot in range(n_used):
        work.line[slot] = margin_share(own_weight, work.weights[slot]) * work.free[slot]
    for slot in range(n_used):
        forward = level = zero
        for other in range(n_used):
            inverse = -work.matrix[max(slot, other) * work.room + min(slot, other)]
            forward = fma(inverse, work.line[other], forward)
            level = fma(inverse, work.free[other], level)
        work.step[slot] = forward
        equal, shared = fma(level, work.free[slot], equal), fma(forward, work.line[slot], shared)
    unit = sqrt(maximum(equal, shared))
    scale = where(unit > 0.0, tile.plan.nudge / unit, 0.0)
    for slot in range(n_used):
        work.step[slot] = fma(scale, work.step[slot], -work.direction[slot]) * work.free[slot]
        total += work.step[slot]
    for slot in range(n_used):
        work.step[slot] = where(heaviest == slot, -total, work.step[slot])
    set_shift(tile, work, n_used)
    return True


@inlined
def _move_mean(tile: Tile, work: Slots) -> None:
    """Move the mean by Shannon's Hessian times `Slots.shift`, no entry by more than the nudge."""
    mean, change, width, nudge = tile.mean, work.shift, tile.plan.width, tile.plan.nudge
    edge, most = tile.plan.simplices * width, full(mean, nudge)
    for start in range(0, edge, width):
        average = full(mean, 0.0)
        for j in range(start, start + width):
            average = fma(mean[j], change[j], average)
        for j in range(start, start + width):
            change[j] = mean[j] * (change[j] - average)
    for j in range(tile.size):
        change[j] = change[j] if j < edge else change[j] * mean[j] * (1.0 - mean[j])
        most = maximum(absolute(change[j]), most)
    scale = nudge / most
    for j in range(tile.size):
        mean[j] = moved(mean[j], change[j] * scale)
