"""The stages that read a solved mixture: its heaviest decision, its untied mean, or all of it."""

import math
from typing import Any

from convfy._kernels.cpu.active_set.hessian import set_hessian, set_products, sweep
from convfy._kernels.cpu.active_set.newton_step import set_curvature, set_shift
from convfy._kernels.cpu.active_set.slots import (
    ACCURACY,
    CODE_LENGTH,
    EPSILON,
    HEIGHT,
    SLOTS,
    TIE,
    WEIGHT_ERROR,
    Slots,
    lay_out,
)
from convfy._kernels.cpu.active_set.solve import take_offers
from convfy._kernels.cpu.entropies import SHANNON
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.simd import absolute, bits, fma, full, lane, maximum, sqrt, where
from convfy._kernels.cpu.runtime.stages import call
from convfy._kernels.cpu.ties import lead_share, moved
from convfy._kernels.cpu.tile import (
    POISON,
    SOLVED,
    STATUS,
    TIED,
    UNSOLVED,
    Tile,
    in_all_lanes,
    largest,
)


@inlined
def _heaviest_slot(tile: Tile, at: Slots, height: int) -> Any:
    """As in `GeneralSolver`: of weights that tie, the lower index or the first slot wins."""
    top, is_index = largest(at.weights, height, False), tile.settings[CODE_LENGTH] == 1
    floor = top * (1 - tile.settings[TIE])
    if tile.settings[ACCURACY]:
        floor = top - 4.0 * tile.row[WEIGHT_ERROR]
    heaviest, rank, count = full(top, 0.0), full(top, math.inf), full(top, 0.0)
    for slot in range(height):
        ties = (at.weights[slot] >= floor) & (at.weights[slot] > 0.0)
        own = at.codes[slot] if is_index else full(top, slot)
        heaviest = where(ties & (own < rank), slot, heaviest)
        rank = where(ties & (own < rank), own, rank)
        count = where(ties, count + 1.0, count)
    if tile.settings[ACCURACY]:
        is_doubtful = (count > 1.0) & (tile.row[STATUS] == SOLVED)
        tile.row[STATUS] = where(is_doubtful, UNSOLVED, tile.row[STATUS])
    return heaviest


def decide(tile: Tile) -> None:
    at = lay_out(tile)
    height = int(lane(tile.row[HEIGHT], 0))
    length = int(tile.settings[CODE_LENGTH])
    heaviest = _heaviest_slot(tile, at, height)
    for slot in range(height):
        for place in range(length):
            code = at.codes[slot * length + place]
            tile.mean[place] = where(heaviest == slot, code, tile.mean[place])


def report_mixture(tile: Tile) -> None:
    """Write each slot's weight, and then each one's code."""
    at, slots, length = lay_out(tile), int(tile.settings[SLOTS]), int(tile.settings[CODE_LENGTH])
    for slot in range(slots):
        tile.mean[slot] = at.weights[slot]
        for place in range(slot * length, (slot + 1) * length):
            tile.mean[slots + place] = where(at.weights[slot] > 0.0, at.codes[place], 0.0)


def break_ties(tile: Tile) -> None:
    """Take the first step of `_solvers.active_set.ties`. A row that needs more is `TIED`."""
    at, height, zero = lay_out(tile), int(lane(tile.row[HEIGHT], 0)), full(tile.row, 0.0)
    heaviest = _heaviest_slot(tile, at, height)
    if _lead_the_support(tile, at, height, heaviest):
        _move_mean(tile, at)
    call(tile.plan.offer, (tile, height))
    height = take_offers(tile, at, height, tile.row[POISON] == 0.0, 0)
    set_products(at.risks, at, tile.mean, 0, tile.size, tile.size, height)
    own, best = zero, zero + math.inf
    for slot in range(height):
        own = where(heaviest == slot, at.risks[slot], own)
        best = where((at.present[slot] > 0.0) & (at.risks[slot] < best), at.risks[slot], best)
    tile.row[STATUS] = where((best < own) & (tile.row[STATUS] == SOLVED), TIED, tile.row[STATUS])


@inlined
def _lead_the_support(tile: Tile, at: Slots, height: int, heaviest: Any) -> bool:
    """Set `Slots.shift` to the change of the scores, unless no row has a rival."""
    zero = own_weight = own_risk = full(heaviest, 0.0)
    has_rival = in_all_lanes(zero, False)
    for slot in range(height):
        at.present[slot] = where((at.weights[slot] > 0.0) & ~(heaviest == slot), 1.0, 0.0)
        has_rival = has_rival | (at.present[slot] > 0.0)
        own_weight = where(heaviest == slot, at.weights[slot], own_weight)
        own_risk = where(heaviest == slot, at.risks[slot], own_risk)
    if not bits(has_rival):
        return False
    curvature = set_curvature(tile, at, SHANNON, False)
    set_hessian(tile, at, curvature, height, heaviest, 1.0, tile.plan.width == tile.size)
    for slot in range(height):
        at.direction[slot], at.free[slot] = (at.risks[slot] - own_risk) * at.present[slot], zero
        at.step[slot] = at.matrix[slot * at.room + slot]
    for slot in range(height):
        pivot = (
            maximum(at.matrix[slot * at.room + slot], 0.0)
            + 16 * tile.settings[EPSILON] * at.step[slot]
        )
        sweep(at, height, slot, (at.present[slot] > 0.0) & (at.step[slot] > 0.0), pivot)

    # The matrix is now minus the inverse, and `direction` removes what is left of the gap.
    equal = shared = total = zero
    for slot in range(height):
        at.line[slot] = lead_share(own_weight, at.weights[slot]) * at.free[slot]
    for slot in range(height):
        forward = level = zero
        for other in range(height):
            inverse = -at.matrix[max(slot, other) * at.room + min(slot, other)]
            forward = fma(inverse, at.line[other], forward)
            level = fma(inverse, at.free[other], level)
        at.step[slot] = forward
        equal, shared = fma(level, at.free[slot], equal), fma(forward, at.line[slot], shared)
    unit = sqrt(maximum(equal, shared))
    scale = where(unit > 0.0, tile.plan.nudge / unit, 0.0)
    for slot in range(height):
        at.step[slot] = fma(scale, at.step[slot], -at.direction[slot]) * at.free[slot]
        total += at.step[slot]
    for slot in range(height):
        at.step[slot] = where(heaviest == slot, -total, at.step[slot])
    set_shift(tile, at, height)
    return True


@inlined
def _move_mean(tile: Tile, at: Slots) -> None:
    """Move the mean by Shannon's Hessian times `Slots.shift`, no entry by more than the nudge."""
    mean, change, width, nudge = tile.mean, at.shift, tile.plan.width, tile.plan.nudge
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
