"""Newton's step for the weights, and the search along it."""

import math
from typing import Any

from convfy._kernels.cpu.active_set.hessian import gather_line, set_hessian, subtract_line, sweep
from convfy._kernels.cpu.active_set.slots import BLOCK, NOISE, PIVOT, PRICE_NOISE, RIDGE, Slots
from convfy._kernels.cpu.entropies import SHANNON, SQUARED
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import skip
from convfy._kernels.cpu.runtime.simd import (
    absolute,
    bits,
    fma,
    full,
    maximum,
    minimum,
    sqrt,
    where,
)
from convfy._kernels.cpu.runtime.stages import call
from convfy._kernels.cpu.tile import CONJUGATE, FACTOR, Tile, first_largest, in_all_lanes, largest
from convfy._solvers.active_set import limits


@inlined
def evaluate(tile: Tile, at: Slots, distance: Any) -> Any:
    """Set the mean for the scores `shifted + distance * shift`, and return the slope there."""
    for j in range(tile.size):
        tile.mean[j] = fma(distance, at.shift[j], at.shifted[j])
    call(tile.plan.normalize, (tile, tile.mean))
    factor, slope = tile.row[FACTOR], full(distance, 0.0)
    for j in range(tile.size):
        tile.mean[j] *= factor
        slope = fma(tile.mean[j], at.shift[j], slope)
    tile.row[FACTOR] = full(distance, 1.0)
    return slope


@inlined
def set_curvature(tile: Tile, at: Slots, entropy: int, blurs: bool) -> Any:
    """Return the entropy's curvature at the mean. A cube is taken only with Shannon's."""
    mean, curvature, edge = tile.mean, at.shift, tile.plan.simplices * tile.plan.width
    if entropy == SHANNON and edge == tile.size:
        return mean
    floor = largest(at.shifted, tile.size, False) - (limits.BLUR if blurs else -math.inf)
    for j in range(tile.size):
        if entropy == SHANNON:
            curvature[j] = mean[j] if j < edge else mean[j] * (1.0 - mean[j])
        elif entropy == SQUARED:
            curvature[j] = where((mean[j] > 0.0) | (at.shifted[j] > floor), 1.0, 0.0)
        else:
            curvature[j] = sqrt(mean[j])
    return curvature


@inlined
def set_direction(
    tile: Tile, at: Slots, height: int, step: int, moves: Any, risks: Any, blocked: Any
) -> Any:
    """Set `Slots.step`, the change of the weights, and return the least pivot that it rests on.

    `risks` are the highest and the lowest in the support, and the best of all. Only the lanes in
    `moves` change. Those that are `blocked` take a newcomer only once their support is solved.
    """
    (highest, lowest, best), settings, entropy = risks, tile.settings, tile.plan.entropy
    zero, has_stalled = full(best, 0.0), step >= limits.PATIENCE
    anchor, anchor_risk = first_largest(at.weights, height, False), zero
    curvature = set_curvature(tile, at, entropy, has_stalled and step % 2 == 1)
    is_mean = entropy == SHANNON and tile.plan.width == tile.size
    set_hessian(tile, at, curvature, height, anchor, tile.plan.strength, is_mean)
    for slot in range(height):
        anchor_risk = where(anchor == slot, at.risks[slot], anchor_risk)
    for slot in range(height):
        at.direction[slot], at.free[slot] = (anchor_risk - at.risks[slot]) * at.present[slot], zero

    # The support comes first, so that a newcomer's pivot shows whether it is independent of it.
    advantage, softest = lowest - best, zero + math.inf
    is_solved = highest - lowest <= maximum(limits.ENTER_LATE_RATIO * advantage, settings[NOISE])
    is_full = ~moves
    for turn in range(2 * height):
        slot = turn if turn < height else turn - height
        pivot = maximum(at.matrix[slot * at.room + slot], 0.0) + settings[RIDGE]
        if turn < height:
            joins = moves & (at.weights[slot] > 0.0) & ~(anchor == slot)
        else:
            # A singular Hessian or a stall leaves room for the best newcomer alone.
            is_firm = (softest > settings[PIVOT]) & in_all_lanes(zero, not has_stalled)
            is_best = at.risks[slot] == best
            is_new = (at.present[slot] > 0.0) & (at.weights[slot] == 0.0)
            may_join = (pivot > settings[PIVOT]) & ~blocked & (is_firm | is_best)
            must_join = (
                is_solved & is_best & (advantage > settings[NOISE]) & ~_has_newcomer(at, slot)
            )
            joins = (
                is_new & ~is_full & (at.direction[slot] > settings[NOISE]) & (may_join | must_join)
            )
            is_full = is_full | (joins & ~(is_firm & (pivot > settings[PIVOT])))
        if bits(joins):
            sweep(at, height, slot, joins, pivot)
            softest = where(joins, minimum(pivot, softest), softest)
    for slot in range(height):
        at.direction[slot] *= at.free[slot]
    _stay_feasible(
        at, height, anchor, (softest > settings[PIVOT]) & in_all_lanes(zero, not has_stalled)
    )
    return softest


@inlined
def _has_newcomer(at: Slots, height: int) -> Any:
    found = in_all_lanes(at.free, False)
    for slot in range(height):
        found = found | ((at.free[slot] > 0.0) & (at.weights[slot] == 0.0))
    return found


@inlined
def _stay_feasible(at: Slots, height: int, anchor: Any, is_firm: Any) -> None:
    """Follow Newton's step until a weight is 0, fix that one, and go on with the others.

    This solves the quadratic model, so one Hessian lets many decisions come and go. Lanes whose
    Hessian is not firm keep the plain step, since its inverse is too inexact to update.
    """
    zero = full(anchor, 0.0)
    for slot in range(height):
        at.step[slot] = where(is_firm, 0.0, at.direction[slot])
    goes_on = is_firm
    while bits(goes_on):
        reach, blocker, taken, wanted, own = zero + 1.0, zero - 1.0, zero, zero, zero
        for slot in range(height):
            left, change = at.weights[slot] + at.step[slot], at.direction[slot] - at.step[slot]
            # Of the newcomers that cannot move at all, the one that wants to fall most goes.
            share = where(left > 0.0, left / -change, change)
            blocks = (at.free[slot] > 0.0) & (change < 0.0) & (share < reach)
            reach, blocker = where(blocks, share, reach), where(blocks, slot, blocker)
            taken, wanted = taken + at.step[slot], wanted + change
            own = where(anchor == slot, at.weights[slot], own)
        # The anchor pays for the others' changes, and the step ends where it has nothing left.
        anchor_reach = where(wanted > 0.0, maximum(own - taken, 0.0) / wanted, math.inf)
        drops = goes_on & (blocker >= 0.0) & (reach < anchor_reach)
        reach, excess = where(goes_on, maximum(minimum(reach, anchor_reach), 0.0), 0.0), zero
        for slot in range(height):
            is_dropped = drops & (blocker == slot)
            moved = fma(reach, at.direction[slot] - at.step[slot], at.step[slot])
            at.step[slot] = where(is_dropped, -at.weights[slot], moved)
            excess = where(is_dropped, at.direction[slot] + at.weights[slot], excess)
            at.free[slot] = where(is_dropped, 0.0, at.free[slot])
        goes_on = drops
        if bits(drops):
            corner = gather_line(at, height, blocker)
            subtract_line(at, height, where(drops, 1.0 / corner, 0.0), excess)
            for slot in range(height):
                at.direction[slot] = where(at.free[slot] > 0.0, at.direction[slot], at.step[slot])
    total = zero
    for slot in range(height):
        total += at.step[slot]
    for slot in range(height):
        at.step[slot] = where(anchor == slot, -total, at.step[slot])


@inlined
def set_shift(tile: Tile, at: Slots, height: int) -> None:
    """Set `Slots.shift` to the sum of the columns, each times its `Slots.step`."""
    size, zero = tile.size, full(at.step, 0.0)
    at.step[height] = at.step[height + 1] = zero
    for slot in range(0, height, BLOCK):
        a = at.step[slot]
        b = at.step[slot + 1]
        c = at.step[slot + 2]
        column = skip(at.columns, slot * size)
        for j in range(size):
            partial = fma(a, column[j], at.shift[j] if slot else zero)
            at.shift[j] = fma(c, column[2 * size + j], fma(b, column[size + j], partial))


@inlined
def line_search(tile: Tile, at: Slots, height: int, has_stalled: bool) -> Any:
    """Move the weights along `Slots.step` to the strong Wolfe conditions.

    Returns a mask of the lanes that stopped where a weight is 0.
    """
    strength, noise, value = tile.plan.strength, tile.settings[NOISE], tile.row[CONJUGATE]
    zero = start_slope = slope_noise = full(value, 0.0)
    limit = zero + math.inf
    for slot in range(height):
        change = at.step[slot]
        start_slope = fma(change, at.risks[slot], start_slope)
        slope_noise = fma(maximum(change, 0.0), noise, slope_noise)
        at.line[slot] = where(change < 0.0, at.weights[slot] / -change, math.inf)
        limit = minimum(at.line[slot], limit)
    set_shift(tile, at, height)
    length, low, high = minimum(limit, 1.0), zero, zero + math.inf
    reduction = limits.EXACT_SLOPE_REDUCTION if has_stalled else limits.SLOPE_REDUCTION
    rounding, accepted = tile.settings[PRICE_NOISE] * (1.0 + absolute(value)), limit == math.inf
    for trial in range(limits.MAX_TRIALS + 1):
        distance = strength * length
        slope = evaluate(tile, at, distance)
        promised = limits.SUFFICIENT_DECREASE * distance * start_slope
        fell = tile.row[CONJUGATE] - value <= promised + rounding
        flat = absolute(slope) <= slope_noise - reduction * start_slope
        short = fell & (slope < 0.0)
        accepted = accepted | (fell & flat) | (short & (length >= limit))
        if not bits(~accepted) or trial == limits.MAX_TRIALS:
            break
        low, high = where(short, length, low), where(short, high, length)
        following = where(
            high < math.inf, 0.5 * (low + high), minimum(limits.GROWTH * length, limit)
        )
        length = where(accepted, length, following if trial + 1 < limits.MAX_TRIALS else low)
    for j in range(tile.size):
        at.shifted[j] = fma(strength * length, at.shift[j], at.shifted[j])
    for slot in range(height):
        moved = maximum(fma(length, at.step[slot], at.weights[slot]), 0.0)
        at.weights[slot] = where(at.line[slot] <= length, 0.0, moved)
    return length >= limit
