"""Newton's step for the weights, within their bounds, and a line search along it.

    min over steps, with weights + step >= 0 and sum(step) = 0, of  risks' step + step' H step / 2

The heaviest decision, the anchor, takes up the others' changes, which removes the equation.
"""

import math

from convfy._kernels.cpu.active_set.hessian import gather_line, set_hessian, subtract_line, sweep
from convfy._kernels.cpu.active_set.slots import BLOCK, Slots
from convfy._kernels.cpu.entropies import SHANNON, SQUARED
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import (
    absolute,
    any_lane,
    fma,
    full,
    maximum,
    minimum,
    sqrt,
    where,
)
from convfy._kernels.cpu.runtime.types import Mask, Vector, Vectors
from convfy._kernels.cpu.tile import Tile, row_argmax, row_max, uniform_mask
from convfy._solvers import limits


@inlined
def evaluate(tile: Tile, work: Slots, distance: Vector) -> Vector:
    """Set the mean for the scores `shifted + distance * shift`, and return the slope there."""
    for j in range(tile.size):
        tile.mean[j] = fma(distance, work.shift[j], work.shifted[j])
    call(tile.plan.normalize, (tile, tile.mean))
    factor, slope = tile.row.factor, full(distance, 0.0)
    for j in range(tile.size):
        tile.mean[j] *= factor
        slope = fma(tile.mean[j], work.shift[j], slope)
    tile.row.factor = full(distance, 1.0)
    return slope


@inlined
def set_curvature(tile: Tile, work: Slots, entropy: int, blurs: bool) -> Vectors:
    """Return the entropy's curvature at the mean. A cube is taken only with Shannon's."""
    mean, curvature, edge = tile.mean, work.shift, tile.plan.simplices * tile.plan.width
    if entropy == SHANNON and edge == tile.size:
        return mean
    floor = row_max(work.shifted, tile.size, False) - (limits.BLUR if blurs else -math.inf)
    for j in range(tile.size):
        if entropy == SHANNON:
            curvature[j] = mean[j] if j < edge else mean[j] * (1.0 - mean[j])
        elif entropy == SQUARED:
            curvature[j] = where((mean[j] > 0.0) | (work.shifted[j] > floor), 1.0, 0.0)
        else:
            curvature[j] = sqrt(mean[j])
    return curvature


@inlined
def set_direction(
    tile: Tile,
    work: Slots,
    n_used: int,
    step: int,
    moves: Mask,
    risks: tuple[Vector, Vector, Vector],
    blocked: Mask,
) -> Vector:
    """Set `Slots.step`, the change of the weights, and return the least pivot that it rests on.

    `risks` are the highest and the lowest in the support, and the best of all. Only the lanes in
    `moves` change. Those that are `blocked` take a newcomer only once their support is solved.
    """
    (highest, lowest, best), settings, entropy = risks, work.settings, tile.plan.entropy
    zero, has_stalled = full(best, 0.0), step >= limits.PATIENCE
    anchor, anchor_risk = row_argmax(work.weights, n_used, False), zero
    curvature = set_curvature(tile, work, entropy, has_stalled and step % 2 == 1)
    is_mean = entropy == SHANNON and tile.plan.width == tile.size
    set_hessian(tile, work, curvature, n_used, anchor, tile.plan.strength, is_mean)
    for slot in range(n_used):
        anchor_risk = where(anchor == slot, work.risks[slot], anchor_risk)
    for slot in range(n_used):
        work.direction[slot] = (anchor_risk - work.risks[slot]) * work.present[slot]
        work.free[slot] = zero

    # The support comes first, so that a newcomer's pivot shows whether it is independent of it.
    advantage, min_pivot = lowest - best, zero + math.inf
    is_solved = highest - lowest <= maximum(limits.ENTER_LATE_RATIO * advantage, settings.noise)
    is_full = ~moves
    for turn in range(2 * n_used):
        slot = turn if turn < n_used else turn - n_used
        pivot = maximum(work.matrix[slot * work.room + slot], 0.0) + settings.ridge
        if turn < n_used:
            joins = moves & (work.weights[slot] > 0.0) & ~(anchor == slot)
        else:
            # A singular Hessian or a stall leaves room for the best newcomer alone.
            is_regular = (min_pivot > settings.pivot) & uniform_mask(zero, not has_stalled)
            is_best = work.risks[slot] == best
            is_new = (work.present[slot] > 0.0) & (work.weights[slot] == 0.0)
            may_join = (pivot > settings.pivot) & ~blocked & (is_regular | is_best)
            must_join = (
                is_solved & is_best & (advantage > settings.noise) & ~_has_newcomer(work, slot)
            )
            joins = (
                is_new & ~is_full & (work.direction[slot] > settings.noise) & (may_join | must_join)
            )
            is_full = is_full | (joins & ~(is_regular & (pivot > settings.pivot)))
        if any_lane(joins):
            sweep(work, n_used, slot, joins, pivot)
            min_pivot = where(joins, minimum(pivot, min_pivot), min_pivot)
    for slot in range(n_used):
        work.direction[slot] *= work.free[slot]
    _stay_feasible(
        work, n_used, anchor, (min_pivot > settings.pivot) & uniform_mask(zero, not has_stalled)
    )
    return min_pivot


@inlined
def _has_newcomer(work: Slots, before: int) -> Mask:
    found = uniform_mask(work.free, False)
    for slot in range(before):
        found = found | ((work.free[slot] > 0.0) & (work.weights[slot] == 0.0))
    return found


@inlined
def _stay_feasible(work: Slots, n_used: int, anchor: Vector, is_regular: Mask) -> None:
    """Follow Newton's step until a weight is 0, fix that one, and go on with the others.

    This solves the quadratic model, so one Hessian lets many decisions come and go. Lanes whose
    Hessian is near singular keep the plain step, since its inverse is too inexact to update.
    """
    zero = full(anchor, 0.0)
    for slot in range(n_used):
        work.step[slot] = where(is_regular, 0.0, work.direction[slot])
    goes_on = is_regular
    while any_lane(goes_on):
        reach = zero + 1.0  # the share of the remaining step that keeps all weights at 0 or above
        blocker = zero - 1.0  # the slot whose weight ends it
        taken = wanted = zero  # the sums of the step so far, and of the remaining step
        anchor_weight = zero
        for slot in range(n_used):
            left = work.weights[slot] + work.step[slot]
            change = work.direction[slot] - work.step[slot]
            # Of the newcomers whose weight would turn negative at once, the steepest leaves.
            share = where(left > 0.0, left / -change, change)
            blocks = (work.free[slot] > 0.0) & (change < 0.0) & (share < reach)
            reach, blocker = where(blocks, share, reach), where(blocks, slot, blocker)
            taken, wanted = taken + work.step[slot], wanted + change
            anchor_weight = where(anchor == slot, work.weights[slot], anchor_weight)
        # The anchor's weight makes up for the others' changes, and the step ends where it is 0.
        anchor_reach = where(wanted > 0.0, maximum(anchor_weight - taken, 0.0) / wanted, math.inf)
        drops = goes_on & (blocker >= 0.0) & (reach < anchor_reach)
        reach, excess = where(goes_on, maximum(minimum(reach, anchor_reach), 0.0), 0.0), zero
        for slot in range(n_used):
            is_dropped = drops & (blocker == slot)
            moved = fma(reach, work.direction[slot] - work.step[slot], work.step[slot])
            work.step[slot] = where(is_dropped, -work.weights[slot], moved)
            excess = where(is_dropped, work.direction[slot] + work.weights[slot], excess)
            work.free[slot] = where(is_dropped, 0.0, work.free[slot])
        goes_on = drops
        if any_lane(drops):
            corner = gather_line(work, n_used, blocker)
            subtract_line(work, n_used, where(drops, 1.0 / corner, 0.0), excess)
            for slot in range(n_used):
                work.direction[slot] = where(
                    work.free[slot] > 0.0, work.direction[slot], work.step[slot]
                )
    total = zero
    for slot in range(n_used):
        total += work.step[slot]
    for slot in range(n_used):
        work.step[slot] = where(anchor == slot, -total, work.step[slot])


@inlined
def set_shift(tile: Tile, work: Slots, n_used: int) -> None:
    """Set `Slots.shift` to the sum of the columns, each times its `Slots.step`."""
    size, zero = tile.size, full(work.step, 0.0)
    work.step[n_used] = work.step[n_used + 1] = zero
    for slot in range(0, n_used, BLOCK):
        a = work.step[slot]
        b = work.step[slot + 1]
        c = work.step[slot + 2]
        column = advance(work.columns, slot * size)
        for j in range(size):
            partial = fma(a, column[j], work.shift[j] if slot else zero)
            work.shift[j] = fma(c, column[2 * size + j], fma(b, column[size + j], partial))


@inlined
def line_search(tile: Tile, work: Slots, n_used: int, has_stalled: bool) -> Mask:
    """Move the weights along `Slots.step` to the strong Wolfe conditions.

    Returns a mask of the lanes that stopped where a weight is 0.
    """
    strength, noise, value = tile.plan.strength, work.settings.noise, tile.row.conjugate
    zero = start_slope = slope_noise = full(value, 0.0)
    limit = zero + math.inf
    for slot in range(n_used):
        change = work.step[slot]
        start_slope = fma(change, work.risks[slot], start_slope)
        slope_noise = fma(maximum(change, 0.0), noise, slope_noise)
        work.line[slot] = where(change < 0.0, work.weights[slot] / -change, math.inf)
        limit = minimum(work.line[slot], limit)
    set_shift(tile, work, n_used)
    length, low, high = minimum(limit, 1.0), zero, zero + math.inf
    reduction = limits.EXACT_SLOPE_REDUCTION if has_stalled else limits.SLOPE_REDUCTION
    rounding, accepted = work.settings.price_noise * (1.0 + absolute(value)), limit == math.inf
    for trial in range(limits.MAX_TRIALS + 1):
        distance = strength * length
        slope = evaluate(tile, work, distance)
        promised = limits.SUFFICIENT_DECREASE * distance * start_slope
        fell = tile.row.conjugate - value <= promised + rounding
        flat = absolute(slope) <= slope_noise - reduction * start_slope
        short = fell & (slope < 0.0)
        accepted = accepted | (fell & flat) | (short & (length >= limit))
        if not any_lane(~accepted) or trial == limits.MAX_TRIALS:
            break
        low, high = where(short, length, low), where(short, high, length)
        following = where(
            high < math.inf, 0.5 * (low + high), minimum(limits.GROWTH * length, limit)
        )
        length = where(accepted, length, following if trial + 1 < limits.MAX_TRIALS else low)
    for j in range(tile.size):
        work.shifted[j] = fma(strength * length, work.shift[j], work.shifted[j])
    for slot in range(n_used):
        moved = maximum(fma(length, work.step[slot], work.weights[slot]), 0.0)
        work.weights[slot] = where(work.line[slot] <= length, 0.0, moved)
    return length >= limit
