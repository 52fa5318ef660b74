"""The compiled part of the kernel for cost matrices: the steps of `solvers/newton.py`.

Each float64 lane solves one row, and takes the next row when its gap closes. A lane's support
fills its first `count` slots, and slot 0 is the anchor from which risks are measured. A table
holds regrets in spreads, as [decision, class]; there is one for all rows, or one for each.
"""

import math
from typing import Any, NamedTuple

from convfy import tuning
from convfy.kernels.compiling import inlined
from convfy.kernels.elementary import exp, log
from convfy.kernels.memory import numbers, skip, vectors
from convfy.kernels.simd import bits, fma, full, lane, maximum, minimum, where
from convfy.kernels.tiles import sparsemax_threshold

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
    top: Any
    base: Any
    # One vector for each class
    shifted: Any
    shift: Any
    mean: Any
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
    # One vector for each decision
    prices: Any


def scratch_vectors(size: int, slots: int, count: int) -> int:
    """Return the room that `solve` needs. Slots are read in blocks, past the last."""
    return 6 + 3 * size + (slots + 3) * (6 + size + slots + 3) + count


@inlined
def _lay_out(scratch: Any, size: int, slots: int) -> _Lanes:
    start, room = vectors(scratch), slots + 3
    classes = skip(start, 6)
    each = skip(classes, 3 * size)
    return _Lanes(
        start, skip(start, 1), skip(start, 2), skip(start, 3), skip(start, 4), skip(start, 5),
        classes, skip(classes, size), skip(classes, 2 * size),
        each, skip(each, room), skip(each, 2 * room), skip(each, 3 * room),
        skip(each, 4 * room), skip(each, 5 * room),
        skip(each, 6 * room), skip(each, (6 + size) * room), skip(each, (6 + size + room) * room),
    )  # fmt: skip


@inlined
def _best_decision(table: Any, mean: Any, prices: Any) -> Any:
    """Write every decision's risk to `prices`; return the first of least risk, and that risk."""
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
            prices[decision] = risk = fma(last, table[decision, size - 1], partial)
            best, least = where(risk < least, decision, best), minimum(risk, least)
    return best, least


@inlined
def _best_own_decision(tables: Any, at: _Lanes) -> Any:
    """Do what `_best_decision` does, where each row has a table of its own."""
    best, least = full(at.mean, 0.0), full(at.mean, math.inf)
    for decision in range(tables.shape[1]):
        for index in range(LANES):
            row, risk = max(int(numbers(at.row)[index]), 0), 0.0
            for j in range(tables.shape[2]):
                risk += tables[row, decision, j] * numbers(at.mean)[j * LANES + index]
            numbers(at.prices)[decision * LANES + index] = risk
    for decision in range(tables.shape[1]):
        price = at.prices[decision]
        best, least = where(price < least, decision, best), minimum(price, least)
    return best, least


@inlined
def _own(arrays: Any, row: float) -> int:
    """Return a row's index in an array that has an entry for each row, or one for all."""
    return min(int(row), len(arrays) - 1)


@inlined
def _set_moments(at: _Lanes, curvature: Any, size: int, width: int, height: int) -> None:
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
    direction[height] = direction[height + 1] = full(direction, 0.0)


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
        at.shift[j] = at.direction[0] * at.columns[j]
    for slot in range(1, height, 3):
        # Past the last slot the direction is 0.
        a, b, c = at.direction[slot], at.direction[slot + 1], at.direction[slot + 2]
        block = skip(at.columns, slot * size)
        for j in range(size):
            partial = fma(b, block[size + j], fma(a, block[j], at.shift[j]))
            at.shift[j] = fma(c, block[2 * size + j], partial)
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
def _place(at: _Lanes, tables: Any, index: int, slot: int, decision: int, weight: float) -> None:
    """Put a decision in one slot of one lane."""
    table, size = tables[_own(tables, numbers(at.row)[index])], tables.shape[2]
    column = numbers(skip(at.columns, slot * size))
    for j in range(size):
        column[j * LANES + index] = table[decision, j]
    numbers(at.decisions)[slot * LANES + index] = decision
    numbers(at.weights)[slot * LANES + index] = weight


@inlined
def _close_holes(at: _Lanes, tables: Any, index: int) -> None:
    """Fill each slot of one lane whose weight is 0 from its last slot."""
    weights, decisions = numbers(at.weights), numbers(at.decisions)
    count = int(numbers(at.used)[index])
    for slot in range(count - 1, -1, -1):
        if weights[slot * LANES + index] == 0:
            count -= 1
            last = count * LANES + index
            _place(at, tables, index, slot, int(decisions[last]), weights[last])
            weights[last] = 0.0
    numbers(at.used)[index] = count


@inlined
def _start_row(at: _Lanes, index: int, scores: Any, row: int, head_start: Any) -> bool:
    """Load a row into one lane, unless it has no solution."""
    size, shifted = scores.shape[1], numbers(at.shifted)
    top = base = float(-math.inf)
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
    numbers(at.row)[index], numbers(at.steps)[index] = row, 0
    numbers(at.top)[index], numbers(at.base)[index] = top, base
    return True


@inlined
def _finish_row(at: _Lanes, index: int, conjugate: float, inputs: Any, outputs: Any) -> None:
    """Write one lane's results to whichever of the outputs have rows."""
    scores, labels, _, head_starts, constant = inputs
    values, means, decisions, weights, _ = outputs
    row = int(numbers(at.row)[index])
    value, label = conjugate + numbers(at.base)[index] + constant, -1
    if labels.size:
        label = labels[row]
        value = max(
            value
            - (
                scores[row, label]
                - numbers(at.top)[index]
                + head_starts[_own(head_starts, row), label]
            ),
            0.0,
        )
    values[row] = value
    for j in range(means.shape[1]):
        means[row, j] = numbers(at.mean)[j * LANES + index] - (j == label)
    for slot in range(int(numbers(at.used)[index]) if weights.size else 0):
        decisions[row, slot] = numbers(at.decisions)[slot * LANES + index]
        weights[row, slot] = numbers(at.weights)[slot * LANES + index]


def solve(
    inputs: Any,
    outputs: Any,
    slots: int,
    settings: tuple[float, bool, tuning.Tolerances, int],
    scratch: Any,
    thread: int,
    next_row: int,
    last: int,
) -> int:
    """Solve rows `next_row` to `last`, and return how many of them are not `SOLVED`.

    `inputs` is (scores, labels, tables, head_starts, constant): a head start is added to the scores
    after their top is subtracted, and `constant` to the values. `outputs` is (values, means,
    decisions, weights, outcomes). With labels, the first two are losses and gradients.
    """
    scores, _, tables, head_starts, _ = inputs
    values, means, _, _, outcomes = outputs
    strength, squared, limits, max_steps = settings
    size = scores.shape[1]
    at = _lay_out(scratch[thread], size, slots)
    zero = full(at.mean, 0.0)
    value, blocked, unsolved = zero, zero > 0.0, 0
    at.used[0] = zero
    at.row[0] = zero - 1.0
    # A full lane asks for more slots, unless no independent support could use them.
    too_many = slots if slots <= min(tables.shape[1], size + 1) else slots + 1
    while True:
        height = 0
        for index in range(LANES):
            height = max(height, int(numbers(at.used)[index]))
        count = at.used[0]
        if len(tables) == 1:
            best, best_risk = _best_decision(tables[0], at.mean, at.prices)
        else:
            best, best_risk = _best_own_decision(tables, at)
        for place in range(height * LANES):
            decision = int(numbers(at.decisions)[place])
            numbers(at.risks)[place] = numbers(at.prices)[decision * LANES + place % LANES]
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
                    _finish_row(at, index, lane(value, index), inputs, outputs)
                    if not bits(closed) >> index & 1:
                        outcomes[row] = (
                            OUT_OF_SLOTS if bits(crowded) >> index & 1 else lane(gap, index)
                        )
                        unsolved += 1
                numbers(at.row)[index] = -1
                while next_row < last and numbers(at.row)[index] < 0:
                    if not _start_row(
                        at, index, scores, next_row, head_starts[_own(head_starts, next_row)]
                    ):
                        values[next_row] = math.nan
                        for j in range(means.shape[1]):
                            means[next_row, j] = math.nan
                    next_row += 1
        if not bits(at.row[0] >= 0.0):
            return unsolved

        count = where(ends, 0.0, count)
        tries = ~ends & (advantage > limits.noise) & (count < slots)
        trying, height = bits(tries), 1
        for index in range(LANES):
            used = int(lane(count, index))
            if trying >> index & 1:
                _place(at, tables, index, used, int(lane(best, index)), 0.0)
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
                _close_holes(at, tables, index)
