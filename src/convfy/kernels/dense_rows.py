"""The compiled part of the kernel for cost matrices: the steps of `solvers/newton.py`.

Each float64 lane solves one row, and takes the next row when its gap closes. A lane's support
fills its first `count` slots, and slot 0 is the anchor from which risks are measured. `table`
holds the regrets of the useful decisions in spreads, as [decision, class].
"""

import math
from typing import Any, NamedTuple

from convfy import tuning
from convfy.kernels.compiling import inlined
from convfy.kernels.elementary import exp, log
from convfy.kernels.level_rows import sparsemax_threshold
from convfy.kernels.memory import numbers, skip, vectors
from convfy.kernels.simd import bits, fma, full, lane, maximum, minimum, where

LANES = 8
SOLVED, OUT_OF_SLOTS = 0.0, -1.0
"""Values of `outcomes`. A row that ran out of steps has its gap there."""


class _Lanes(NamedTuple):
    """Pointers into the scratch space."""

    # One vector each
    row: Any
    used: Any
    steps: Any
    odd: Any
    base: Any
    # One vector for each class
    shifted: Any
    shift: Any
    mean: Any
    weighted: Any
    # One vector for each slot
    decisions: Any
    weights: Any
    risks: Any
    sums: Any
    pivots: Any
    direction: Any
    # [slot, class] and [slot, slot]
    columns: Any
    factor: Any


def scratch_vectors(size: int, slots: int) -> int:
    """Return the room that `solve` needs. Slots are read four at a time, past the last."""
    return 6 + 4 * size + (slots + 3) * (6 + size + slots + 3)


@inlined
def _lay_out(scratch: Any, size: int, slots: int) -> _Lanes:
    start, room = vectors(scratch), slots + 3
    classes = skip(start, 5)
    each = skip(classes, 4 * size)
    return _Lanes(
        start, skip(start, 1), skip(start, 2), skip(start, 3), skip(start, 4),
        classes, skip(classes, size), skip(classes, 2 * size), skip(classes, 3 * size),
        each, skip(each, room), skip(each, 2 * room), skip(each, 3 * room),
        skip(each, 4 * room), skip(each, 5 * room),
        skip(each, 6 * room), skip(each, (6 + size) * room),
    )  # fmt: skip


@inlined
def _best_decision(table: Any, mean: Any) -> Any:
    """Return the first decision of least risk, and that risk."""
    count, size = table.shape
    zero = full(mean, 0.0)
    best, least = zero, full(mean, math.inf)
    for t0 in range(0, count, 4):
        t1, t2, t3 = min(t0 + 1, count - 1), min(t0 + 2, count - 1), min(t0 + 3, count - 1)
        # Eight sums at once keep the multipliers busy.
        a0 = a1 = a2 = a3 = b0 = b1 = b2 = b3 = zero
        for j in range(0, size - 1, 2):
            even, odd = mean[j], mean[j + 1]
            a0, b0 = fma(even, table[t0, j], a0), fma(odd, table[t0, j + 1], b0)
            a1, b1 = fma(even, table[t1, j], a1), fma(odd, table[t1, j + 1], b1)
            a2, b2 = fma(even, table[t2, j], a2), fma(odd, table[t2, j + 1], b2)
            a3, b3 = fma(even, table[t3, j], a3), fma(odd, table[t3, j + 1], b3)
        last = mean[size - 1] if size % 2 else zero
        for decision, partial in ((t0, a0 + b0), (t1, a1 + b1), (t2, a2 + b2), (t3, a3 + b3)):
            risk = fma(last, table[decision, size - 1], partial)
            best, least = where(risk < least, decision, best), minimum(risk, least)
    return best, least


@inlined
def _products(vector: Any, columns: Any, count: int, size: int, result: Any) -> None:
    """Write the inner products of `vector` with the first `count` columns, and up to 3 more."""
    for slot in range(0, count, 4):
        block = skip(columns, slot * size)
        a0 = a1 = a2 = a3 = full(vector, 0.0)
        for j in range(size):
            a0, a1 = fma(vector[j], block[j], a0), fma(vector[j], block[size + j], a1)
            a2 = fma(vector[j], block[2 * size + j], a2)
            a3 = fma(vector[j], block[3 * size + j], a3)
        result[slot], result[slot + 1], result[slot + 2], result[slot + 3] = a0, a1, a2, a3


@inlined
def _evaluate(at: _Lanes, size: int, distance: Any, squared: bool) -> Any:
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
def _sparse_curvature(at: _Lanes, size: int, curvature: Any) -> Any:
    """Mark the classes that the squared entropy is curved in with 1, and count them."""
    top, count = full(curvature, -math.inf), full(curvature, 0.0)
    for j in range(size):
        top = maximum(at.shifted[j], top)
    blurs = (at.steps[0] >= tuning.PATIENCE) & (at.odd[0] > 0.0)
    edge = where(blurs, top - tuning.BLUR, math.inf)
    for j in range(size):
        curvature[j] = where((at.mean[j] > 0.0) | (at.shifted[j] > edge), 1.0, 0.0)
        count += curvature[j]
    return count


@inlined
def _set_hessian(
    at: _Lanes, size: int, width: int, height: int, strength: float, squared: bool
) -> None:
    """Fill the lower triangle of `factor` with the Hessian in the weights of slots 1 and up."""
    zero, curvature, inverse = full(at.mean, 0.0), at.mean, full(at.mean, 1.0)
    if squared:
        curvature = at.shift  # free until the line search
        inverse = 1.0 / _sparse_curvature(at, size, curvature)
    for slot in range(1, height):
        column, row = skip(at.columns, slot * size), skip(at.factor, slot * width)
        average = at.risks[slot] - at.risks[0]
        if squared:
            average = zero
            for j in range(size):
                average = fma(curvature[j], column[j] - at.columns[j], average)
            average *= inverse
        for j in range(size):
            at.weighted[j] = strength * curvature[j] * (column[j] - at.columns[j] - average)
        _products(at.weighted, at.columns, slot + 1, size, row)
        for other in range(1, slot + 1):
            row[other] -= row[0]


@inlined
def _set_direction(
    at: _Lanes, width: int, height: int, count: Any, may_join: Any, must_join: Any, limits: Any
) -> None:
    """Solve for Newton's change of the weights, by an LDL factorisation in place.

    The newcomer is in slot `count`. It comes last, so leaving it out changes nothing before it.
    """
    direction = at.direction
    for slot in range(1, height):
        row = skip(at.factor, slot * width)
        pivot, reduced = row[slot], at.risks[0] - at.risks[slot]
        for other in range(1, slot):
            entry = row[other]
            for earlier in range(1, other):
                entry = fma(-at.sums[earlier], at.factor[other * width + earlier], entry)
            at.sums[other] = entry = where(count >= slot, entry, 0.0)
            row[other] = entry * at.pivots[other]
            pivot = fma(-entry, row[other], pivot)
            reduced = fma(-entry, direction[other], reduced)
        pivot = maximum(pivot, 0.0) + limits.gap
        early = may_join & (pivot > limits.pivot)
        joins = (count == slot) & (reduced > 0.0) & (early | must_join)
        at.pivots[slot] = 1.0 / pivot
        direction[slot] = where((count > slot) | joins, reduced * at.pivots[slot], 0.0)
    total = full(direction, 0.0)
    for slot in range(height - 1, 0, -1):
        total -= direction[slot]
        for other in range(1, slot):
            direction[other] = fma(
                -at.factor[slot * width + other], direction[slot], direction[other]
            )
    direction[0] = total


@inlined
def _line_search(
    at: _Lanes, size: int, height: int, value: Any, fresh: Any, settings: Any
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
        shift = zero
        for slot in range(height):
            shift = fma(at.direction[slot], at.columns[slot * size + j], shift)
        at.shift[j] = shift
    length, low, high = minimum(limit, 1.0), zero, zero + math.inf
    exact = at.steps[0] >= tuning.PATIENCE
    reduction = where(exact, tuning.EXACT_SLOPE_REDUCTION, tuning.SLOPE_REDUCTION)
    rounding = limits.noise * (1.0 + maximum(value, -value))
    accepted, reached = fresh, value
    for trial in range(tuning.MAX_TRIALS + 1):
        distance = strength * length
        reached, slope = _evaluate(at, size, distance, squared)
        fell = reached - value <= tuning.SUFFICIENT_DECREASE * distance * start_slope + rounding
        flat = maximum(slope, -slope) <= slope_noise - reduction * start_slope
        short = fell & (slope < 0.0)
        accepted = accepted | (fell & flat) | (short & (length >= limit))
        if not bits(~accepted) or trial == tuning.MAX_TRIALS:
            break
        low, high = where(short, length, low), where(short, high, length)
        following = where(
            high < math.inf, 0.5 * (low + high), minimum(tuning.GROWTH * length, limit)
        )
        length = where(accepted, length, following if trial + 1 < tuning.MAX_TRIALS else low)
    for j in range(size):
        at.shifted[j] = fma(strength * length, at.shift[j], at.shifted[j])
    for slot in range(height):
        moved = maximum(fma(length, at.direction[slot], at.weights[slot]), 0.0)
        at.weights[slot] = where(at.sums[slot] <= length, 0.0, moved)
    return reached, length, limit


@inlined
def _place(at: _Lanes, table: Any, index: int, slot: int, decision: int, weight: float) -> None:
    """Put a decision in one slot of one lane."""
    size = table.shape[1]
    column = numbers(skip(at.columns, slot * size))
    for j in range(size):
        column[j * LANES + index] = table[decision, j]
    numbers(at.decisions)[slot * LANES + index] = decision
    numbers(at.weights)[slot * LANES + index] = weight


@inlined
def _close_holes(at: _Lanes, table: Any, index: int) -> None:
    """Fill each slot of one lane whose weight is 0 from its last slot."""
    weights, decisions = numbers(at.weights), numbers(at.decisions)
    count = int(numbers(at.used)[index])
    for slot in range(count - 1, -1, -1):
        if weights[slot * LANES + index] == 0:
            count -= 1
            last = count * LANES + index
            _place(at, table, index, slot, int(decisions[last]), weights[last])
            weights[last] = 0.0
    numbers(at.used)[index] = count


@inlined
def _start_row(at: _Lanes, index: int, scores: Any, row: int, head_start: Any) -> bool:
    """Load a row into one lane, unless it has no solution."""
    size, shifted = scores.shape[1], numbers(at.shifted)
    top = base = -math.inf
    for j in range(size):
        if not scores[row, j] < math.inf:
            return False
        top = max(top, scores[row, j])
    if top == -math.inf:
        return False
    for j in range(size):
        base = max(base, scores[row, j] - top + head_start[j])
    for j in range(size):
        shifted[j * LANES + index] = scores[row, j] - top + head_start[j] - base
    numbers(at.row)[index], numbers(at.base)[index], numbers(at.steps)[index] = row, base, 0
    return True


@inlined
def _finish_row(at: _Lanes, index: int, row: int, means: Any, decisions: Any, weights: Any) -> None:
    """Write one lane's mean and mixture to whichever of these arrays have rows."""
    if means.shape[0]:
        for j in range(means.shape[1]):
            means[row, j] = numbers(at.mean)[j * LANES + index]
    if weights.shape[0]:
        for slot in range(int(numbers(at.used)[index])):
            decisions[row, slot] = numbers(at.decisions)[slot * LANES + index]
            weights[row, slot] = numbers(at.weights)[slot * LANES + index]


def solve(
    scores: Any,
    table: Any,
    head_start: Any,
    conjugates: Any,
    means: Any,
    decisions: Any,
    weights: Any,
    outcomes: Any,
    scratch: Any,
    slots: int,
    settings: tuple[float, bool, tuning.Tolerances, int],
) -> None:
    """Solve every row. `head_start` is added to the scores, after their top is subtracted.

    `scratch` holds zeros. A row without a solution gets a conjugate of NaN and nothing else.
    """
    strength, squared, limits, max_steps = settings
    rows, size = scores.shape
    at = _lay_out(scratch, size, slots)
    zero = full(at.mean, 0.0)
    value, blocked, next_row = zero, zero > 0.0, 0
    at.row[0] = zero - 1.0
    # A full lane asks for more slots, unless no independent support could use them.
    too_many = slots if slots <= min(table.shape[0], size + 1) else slots + 1
    while True:
        height = 0
        for index in range(LANES):
            height = max(height, int(numbers(at.used)[index]))
        count = at.used[0]
        best, best_risk = _best_decision(table, at.mean)
        _products(at.mean, at.columns, height, size, at.risks)
        highest, lowest = zero - math.inf, zero + math.inf
        for slot in range(height):
            highest = where(count > slot, maximum(at.risks[slot], highest), highest)
            lowest = where(count > slot, minimum(at.risks[slot], lowest), lowest)
        gap, advantage = highest - minimum(best_risk, lowest), lowest - best_risk

        # A lane whose row is done starts the next; this round only computes its softmax.
        closed = (count > 0.0) & (gap <= limits.gap)
        crowded = count >= too_many
        ends = closed | crowded | (at.steps[0] >= max_steps) | (at.row[0] < 0.0)
        ending = bits(ends)
        for index in range(LANES if ending else 0):
            if ending >> index & 1:
                row = int(numbers(at.row)[index])
                if row >= 0:
                    conjugates[row] = lane(value, index) + numbers(at.base)[index]
                    _finish_row(at, index, row, means, decisions, weights)
                    outcome = OUT_OF_SLOTS if bits(crowded) >> index & 1 else lane(gap, index)
                    outcomes[row] = SOLVED if bits(closed) >> index & 1 else outcome
                numbers(at.row)[index] = -1
                while next_row < rows and numbers(at.row)[index] < 0:
                    if not _start_row(at, index, scores, next_row, head_start):
                        conjugates[next_row], outcomes[next_row] = math.nan, SOLVED
                    next_row += 1
        if not bits(at.row[0] >= 0.0):
            return

        count = where(ends, 0.0, count)
        tries = ~ends & (advantage > limits.noise) & (count < slots)
        trying, height = bits(tries), 1
        for index in range(LANES):
            used = int(lane(count, index))
            if trying >> index & 1:
                _place(at, table, index, used, int(lane(best, index)), 0.0)
            height = max(height, used + (trying >> index & 1))
        for slot in range(height):
            at.risks[slot] = where(count > slot, at.risks[slot], best_risk)
            at.weights[slot] = where(count > slot, at.weights[slot], 0.0)

        _set_hessian(at, size, slots + 3, height, strength, squared)
        solved = highest - lowest <= maximum(tuning.ENTER_LATE_RATIO * advantage, limits.noise)
        _set_direction(at, slots + 3, height, count, tries & ~blocked, tries & solved, limits)
        fresh = count == 0.0
        at.direction[0] = where(fresh & tries, 1.0, at.direction[0])
        value, length, limit = _line_search(at, size, height, value, fresh, settings)
        blocked = length >= limit
        at.steps[0] += 1.0
        at.odd[0] = where(fresh, 0.0, 1.0 - at.odd[0])

        # A newcomer that got no weight is simply not counted; other holes are closed by hand.
        holes = zero > 0.0
        for slot in range(height):
            holes = holes | ((count > slot) & (at.weights[slot] == 0.0))
            count = where((count == slot) & (at.weights[slot] > 0.0), count + 1.0, count)
        at.used[0] = count
        for index in range(LANES if bits(holes) else 0):
            if bits(holes) >> index & 1:
                _close_holes(at, table, index)
