"""One Newton step of the kernel for cost matrices, for all lanes at once."""

import math
from typing import Any

from convfy import newton_limits
from convfy.kernels.compiling import inlined
from convfy.kernels.dense_lanes import (
    Lanes,
)
from convfy.kernels.elementary import exp, log
from convfy.kernels.memory import skip
from convfy.kernels.simd import bits, fma, full, maximum, minimum, where
from convfy.kernels.tiles import sparsemax_threshold


@inlined
def _set_moments(at: Lanes, curvature: Any, size: int, width: int, height: int) -> None:
    """Write the columns' inner products under `curvature` to `factor`, in blocks of 3 by 3."""
    for slot in range(0, height, 3):
        left = skip(at.columns, slot * size)
        for other in range(0, slot + 1, 3):
            right = skip(at.columns, other * size)
            a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = full(curvature, 0.0)
            for j in range(size):
                x0, x1, x2 = right[j], right[size + j], right[2 * size + j]
                a, b, c = left[j], left[size + j], left[2 * size + j]
                a, b, c = a * curvature[j], b * curvature[j], c * curvature[j]
                a0, a1, a2 = fma(a, x0, a0), fma(a, x1, a1), fma(a, x2, a2)
                b0, b1, b2 = fma(b, x0, b0), fma(b, x1, b1), fma(b, x2, b2)
                c0, c1, c2 = fma(c, x0, c0), fma(c, x1, c1), fma(c, x2, c2)
            block = skip(at.factor, slot * width + other)
            block[0], block[1], block[2] = a0, a1, a2
            block[width], block[width + 1], block[width + 2] = b0, b1, b2
            block[2 * width], block[2 * width + 1], block[2 * width + 2] = c0, c1, c2


@inlined
def _evaluate(at: Lanes, size: int, distance: Any, squared: bool) -> Any:
    """Set `mean` for the scores `shifted + distance * shift`; return the conjugate and slope."""
    mean, zero = at.mean, full(at.mean, 0.0)
    top = full(mean, -math.inf)
    for j in range(size):
        mean[j] = fma(distance, at.shift[j], at.shifted[j])
        top = maximum(mean[j], top)
    total = slope = zero
    if squared:
        threshold = sparsemax_threshold(mean, size, False, zero + 1.0, top, top)
        for j in range(size):
            mean[j] = maximum(mean[j] - threshold, 0.0)
            total, slope = fma(mean[j], mean[j], total), fma(mean[j], at.shift[j], slope)
        return threshold + 0.5 * total, slope
    for j in range(size):
        mean[j] = exp(mean[j] - top)
        total += mean[j]
    inverse = 1.0 / total
    for j in range(size):
        mean[j] *= inverse
        slope = fma(mean[j], at.shift[j], slope)
    return top + log(total), slope


@inlined
def _sparse_curvature(at: Lanes, size: int, curvature: Any) -> Any:
    """Mark the classes that the squared entropy is curved in with 1, and count them."""
    top, count = full(curvature, -math.inf), full(curvature, 0.0)
    for j in range(size):
        top = maximum(at.shifted[j], top)
    blurs = (at.steps[0] >= newton_limits.PATIENCE) & (at.odd[0] > 0.0)
    edge = where(blurs, top - newton_limits.BLUR, math.inf)
    for j in range(size):
        curvature[j] = where((at.mean[j] > 0.0) | (at.shifted[j] > edge), 1.0, 0.0)
        count += curvature[j]
    return count


@inlined
def set_hessian(
    at: Lanes, size: int, width: int, height: int, strength: float, squared: bool
) -> None:
    """Fill the lower triangle of `factor` with the Hessian in the weights of slots 1 and up."""
    curvature, sums, inverse = at.mean, at.risks, full(at.mean, 1.0)
    if squared:
        curvature, sums = at.shift, at.sums  # both are free until the line search
        inverse = 1.0 / _sparse_curvature(at, size, curvature)
        for slot in range(height):
            total = full(curvature, 0.0)
            for j in range(size):
                total = fma(curvature[j], at.columns[slot * size + j], total)
            sums[slot] = total
    _set_moments(at, curvature, size, width, height if height > 1 else 0)
    for slot in range(1, height):
        row, average = skip(at.factor, slot * width), (sums[slot] - sums[0]) * inverse
        for other in range(1, slot + 1):
            moment = (row[other] - row[0]) - (at.factor[other * width] - at.factor[0])
            row[other] = strength * fma(-average, sums[other] - sums[0], moment)


@inlined
def set_direction(
    at: Lanes, width: int, height: int, count: Any, newcomers: tuple[Any, Any, Any], limits: Any
) -> None:
    """Solve for Newton's change of the weights, by an LDL factorisation in place.

    Up to two newcomers are in the slots from `count` on. They come last, so leaving them out
    changes nothing before them. `newcomers` says where the first may join, where it must, and where
    there is a second.
    """
    direction, (may_join, must_join, has_second) = at.direction, newcomers
    for slot in range(1, height):
        row = skip(at.factor, slot * width)
        pivot, reduced = row[slot], at.risks[0] - at.risks[slot]
        for other in range(1, slot):
            entry = row[other]
            for earlier in range(1, other):
                entry = fma(-at.sums[earlier], at.factor[other * width + earlier], entry)
            at.sums[other] = entry = where(count + 1.0 >= slot, entry, 0.0)
            row[other] = entry * at.pivots[other]
            pivot = fma(-entry, row[other], pivot)
            reduced = fma(-entry, direction[other], reduced)
        pivot = maximum(pivot, 0.0) + limits.gap
        early = may_join & (pivot > limits.pivot)
        joins = (count == slot) & (reduced > 0.0) & (early | must_join)
        at.pivots[slot] = 1.0 / pivot
        change = reduced * at.pivots[slot]
        # The second must leave the first a positive weight.
        follows = has_second & (count + 1.0 == slot) & early & (reduced > 0.0)
        follows = follows & (direction[slot - 1] > maximum(row[slot - 1] * change, 0.0))
        direction[slot] = where((count > slot) | joins | follows, change, 0.0)
        has_second = has_second & (early | ~(count == slot))
    total = full(direction, 0.0)
    for slot in range(height - 1, 0, -1):
        total -= direction[slot]
        for other in range(1, slot):
            direction[other] = fma(
                -at.factor[slot * width + other], direction[slot], direction[other]
            )
    direction[0] = total
    direction[height] = direction[height + 1] = full(direction, 0.0)


@inlined
def line_search(
    at: Lanes, size: int, height: int, value: Any, fresh: Any, settings: Any
) -> tuple[Any, Any, Any]:
    """Step along `direction`; return the new conjugate, the step's length and its limit.

    `fresh` lanes take the whole step.
    """
    strength, squared, limits, _ = settings
    zero = full(value, 0.0)
    start_slope = slope_noise = zero
    limit = zero + math.inf
    for slot in range(height):
        change = at.direction[slot]
        start_slope = fma(change, at.risks[slot] - at.risks[0], start_slope)
        slope_noise = fma(maximum(change, 0.0), limits.noise, slope_noise)
        at.sums[slot] = where(change < 0.0, at.weights[slot] / -change, math.inf)
        limit = minimum(at.sums[slot], limit)
    for j in range(size):
        at.shift[j] = at.direction[0] * at.columns[j]
    for slot in range(1, height, 3):
        # Past the last slot the direction is 0.
        a, b, c = at.direction[slot], at.direction[slot + 1], at.direction[slot + 2]
        block = skip(at.columns, slot * size)
        for j in range(size):
            partial = fma(b, block[size + j], fma(a, block[j], at.shift[j]))
            at.shift[j] = fma(c, block[2 * size + j], partial)
    length, low, high = minimum(limit, 1.0), zero, zero + math.inf
    exact = at.steps[0] >= newton_limits.PATIENCE
    reduction = where(exact, newton_limits.EXACT_SLOPE_REDUCTION, newton_limits.SLOPE_REDUCTION)
    rounding = limits.noise * (1.0 + maximum(value, -value))
    accepted, reached = fresh, value
    for trial in range(newton_limits.MAX_TRIALS + 1):
        distance = strength * length
        reached, slope = _evaluate(at, size, distance, squared)
        fell = (
            reached - value <= newton_limits.SUFFICIENT_DECREASE * distance * start_slope + rounding
        )
        flat = maximum(slope, -slope) <= slope_noise - reduction * start_slope
        short = fell & (slope < 0.0)
        accepted = accepted | (fell & flat) | (short & (length >= limit))
        if not bits(~accepted) or trial == newton_limits.MAX_TRIALS:
            break
        low, high = where(short, length, low), where(short, high, length)
        following = where(
            high < math.inf, 0.5 * (low + high), minimum(newton_limits.GROWTH * length, limit)
        )
        length = where(accepted, length, following if trial + 1 < newton_limits.MAX_TRIALS else low)
    for j in range(size):
        at.shifted[j] = fma(strength * length, at.shift[j], at.shifted[j])
    for slot in range(height):
        moved = maximum(fma(length, at.direction[slot], at.weights[slot]), 0.0)
        at.weights[slot] = where(at.sums[slot] <= length, 0.0, moved)
    return reached, length, limit
