"""The compiled part of the kernel for the F-measure, with Shannon's entropy.

It takes the steps of `solvers/newton.py`, one row at a time, without its cures for a stall: a row
that stalls or outgrows its slots is left to the array code. Slot 0 is the anchor.
"""

import math
from typing import Any, NamedTuple

from convfy import newton_limits
from convfy.kernels.compiling import inlined, merged
from convfy.kernels.launch import is_interrupted
from convfy.kernels.memory import numbers, skip, vectors

# Enough for random scores on 53 labels at strength 30; a fitted model needs under 10.
_SLOTS = 64
_MOST_STEPS = 8 * _SLOTS


class _Room(NamedTuple):
    """Pointers into the scratch space."""

    # One number for each score
    shifted: Any
    shift: Any
    mean: Any
    # One for each slot
    weights: Any
    risks: Any
    pivots: Any
    direction: Any
    # [slot, score], [slot, slot], [label, size of a decision] and two for each label
    columns: Any
    factor: Any
    gains: Any
    order: Any


def scratch_numbers(n_labels: int, size: int) -> int:
    """Return the room that `run` needs, with each part rounded up to a vector."""
    return (3 + _SLOTS) * size + (4 + _SLOTS) * _SLOTS + (n_labels + 2) * n_labels + 64


@inlined
def _lay_out(scratch: Any, n_labels: int, size: int) -> _Room:
    start, row, slots = vectors(scratch), size // 8 + 1, _SLOTS // 8
    each = skip(start, 3 * row)
    columns = skip(each, 4 * slots)
    factor = skip(columns, slots * size)
    gains = skip(factor, slots * _SLOTS)
    return _Room(
        numbers(start), numbers(skip(start, row)), numbers(skip(start, 2 * row)),
        numbers(each), numbers(skip(each, slots)),
        numbers(skip(each, 2 * slots)), numbers(skip(each, 3 * slots)),
        numbers(columns), numbers(factor), numbers(gains),
        numbers(skip(gains, n_labels * n_labels // 8 + 1)),
    )  # fmt: skip


@inlined
def _evaluate(at: _Room, credit: Any, distance: float) -> tuple[float, float]:
    """Set `mean` for the scores `shifted + distance * shift`; return the conjugate and slope."""
    (width, n_labels), mean = credit.shape, at.mean
    last = width * n_labels
    score = at.shifted[last] + distance * at.shift[last]
    odds = math.exp(-abs(score))
    mean[last] = (odds if score < 0 else 1.0) / (1 + odds)
    value, slope = max(score, 0.0) + math.log1p(odds), mean[last] * at.shift[last]
    for start in range(0, last, width):
        top, total, moment = -math.inf, 0.0, 0.0
        for j in range(start, start + width):
            mean[j] = at.shifted[j] + distance * at.shift[j]
            top = max(top, mean[j])
        for j in range(start, start + width):
            mean[j] = math.exp(mean[j] - top)
            total, moment = total + mean[j], moment + mean[j] * at.shift[j]
        for j in range(start, start + width):
            mean[j] *= 1 / total
        value, slope = value + top + math.log(total), slope + moment / total
    return value, slope


@inlined
def _place_best(at: _Room, credit: Any, zero_division: float, slot: int) -> None:
    """Put the best decision in a slot, as `FBeta.best_decision` finds it."""
    (width, n_labels), gains, order = credit.shape, at.gains, at.order
    last = width * n_labels
    for label in range(n_labels):
        order[label], start = label, label * n_labels
        for index in range(n_labels):
            gains[start + index] = 0.0
        for count in range(1, width):
            chance = at.mean[label * width + count]
            for index in range(n_labels):
                gains[start + index] += chance * credit[count, index]
    most, chosen = zero_division * at.mean[last], 0
    for index in range(n_labels):
        # The order changes little from one size to the next, which suits an insertion sort.
        for place in range(1, n_labels):
            label = order[place]
            gain = gains[int(label) * n_labels + index]
            while place and gains[int(order[place - 1]) * n_labels + index] < gain:
                order[place] = order[place - 1]
                place -= 1
            order[place] = label
        total = 0.0
        for place in range(index + 1):
            total += gains[int(order[place]) * n_labels + index]
        if total > most:
            most, chosen = total, index + 1
            for place in range(chosen):
                order[n_labels + place] = order[place]
    start = slot * (last + 1)
    for j in range(last):
        at.columns[start + j] = 0.0
    at.columns[start + last] = 0.0 if chosen else -zero_division
    for place in range(chosen):
        for count in range(width):
            at.columns[start + int(order[n_labels + place]) * width + count] = -credit[
                count, chosen - 1
            ]
    at.weights[slot], at.risks[slot] = 0.0, -most


@merged
def _set_direction(
    at: _Room, credit: Any, used: int, height: int, must_join: bool, settings: Any
) -> None:
    """Solve for Newton's change of the weights, by an LDL factorisation, a row at a time.

    A newcomer in slot `used` comes last, so leaving it out changes nothing before it.
    """
    (width, n_labels), (strength, _, limits) = credit.shape, settings
    size, curved, columns, factor = width * n_labels + 1, at.shift, at.columns, at.factor
    for slot in range(1, height):
        for start in range(0, size, width):
            stop, average = min(start + width, size), 0.0
            for j in range(start, stop):
                curved[j] = at.mean[j] * (columns[slot * size + j] - columns[j])
                average += curved[j]
            for j in range(start, stop):
                curved[j] -= at.mean[j] * average
        row, reduced = slot * _SLOTS, at.risks[0] - at.risks[slot]
        for other in range(1, slot + 1):
            entry = 0.0
            for j in range(size):
                entry += curved[j] * (columns[other * size + j] - columns[j])
            entry *= strength
            for earlier in range(1, other):
                entry -= (
                    factor[row + earlier] * factor[other * _SLOTS + earlier] * at.pivots[earlier]
                )
            if other < slot:
                factor[row + other] = entry / at.pivots[other]
                reduced -= entry * at.direction[other]
        at.pivots[slot] = max(entry, 0.0) + limits.gap
        joins = reduced > 0 and (must_join or at.pivots[slot] > limits.pivot)
        at.direction[slot] = reduced / at.pivots[slot] if slot < used or joins else 0.0
    at.direction[0] = 0.0
    for slot in range(height - 1, 0, -1):
        at.direction[0] -= at.direction[slot]
        for other in range(1, slot):
            at.direction[other] -= factor[slot * _SLOTS + other] * at.direction[slot]


@merged
def _take_step(at: _Room, credit: Any, height: int, value: float, settings: Any) -> float:
    """Move the weights along `direction` to the strong Wolfe conditions; return the conjugate."""
    (strength, _, limits), size = settings, credit.size + 1
    start_slope, slope_noise, limit = 0.0, 0.0, math.inf
    for j in range(size):
        at.shift[j] = 0.0
    for slot in range(height):
        change = at.direction[slot]
        start_slope += change * (at.risks[slot] - at.risks[0])
        slope_noise += max(change, 0.0) * limits.noise
        at.pivots[slot] = at.weights[slot] / -change if change < 0 else math.inf
        limit = min(limit, at.pivots[slot])
        for j in range(size if slot else 0):
            at.shift[j] += change * (at.columns[slot * size + j] - at.columns[j])
    length, low, high = min(limit, 1.0), 0.0, math.inf
    rounding, reached = limits.noise * (1 + abs(value)), value
    for trial in range(newton_limits.MAX_TRIALS + 1):
        reached, slope = _evaluate(at, credit, strength * length)
        promised = newton_limits.SUFFICIENT_DECREASE * strength * length * start_slope
        fell = reached - value <= promised + rounding
        flat = abs(slope) <= slope_noise - newton_limits.SLOPE_REDUCTION * start_slope
        short = fell and slope < 0
        if (fell and flat) or (short and length >= limit) or trial == newton_limits.MAX_TRIALS:
            break
        low, high = (length, high) if short else (low, length)
        length = (low + high) / 2 if high < math.inf else min(newton_limits.GROWTH * length, limit)
    for j in range(size):
        at.shifted[j] += strength * length * at.shift[j]
    for slot in range(height):
        moved = max(at.weights[slot] + length * at.direction[slot], 0.0)
        at.weights[slot] = 0.0 if at.pivots[slot] <= length else moved
    return reached


@merged
def _solve(at: _Room, credit: Any, settings: Any) -> float:
    """Shift the centred scores and set their mean. Return the conjugate, or NaN on failure."""
    (strength, zero_division, limits), size = settings, credit.size + 1
    value, used = _evaluate(at, credit, 0.0)[0], 0
    for _ in range(_MOST_STEPS):
        if strength == 0:
            return value
        _place_best(at, credit, zero_division, used)
        if not used:
            for j in range(size):
                at.shifted[j] += strength * at.columns[j]
            value, used, at.weights[0] = _evaluate(at, credit, 0.0)[0], 1, 1.0
            continue
        highest, lowest = -math.inf, math.inf
        for slot in range(used):
            risk = 0.0
            for j in range(size):
                risk += at.columns[slot * size + j] * at.mean[j]
            at.risks[slot], highest, lowest = risk, max(highest, risk), min(lowest, risk)
        advantage = lowest - at.risks[used]
        if highest - lowest + max(advantage, 0.0) <= limits.gap:
            return value
        height = used + (advantage > limits.noise)
        solved = highest - lowest <= max(newton_limits.ENTER_LATE_RATIO * advantage, limits.noise)
        _set_direction(at, credit, used, height, solved, settings)
        value, used = _take_step(at, credit, height, value, settings), height
        for slot in range(height - 1, -1, -1):
            if at.weights[slot] == 0:
                used -= 1
                at.weights[slot] = at.weights[used]
                for j in range(size):
                    at.columns[slot * size + j] = at.columns[used * size + j]
        if used == _SLOTS:
            break
    return math.nan


def run(
    scores: Any,
    labels: Any,
    values: Any,
    result: Any,
    credit: Any,
    settings: tuple[float, float, newton_limits.Tolerances],
    scratch: Any,
    thread: int,
    first: int,
    last: int,
) -> int:
    """Write conjugates and any means, or with labels, which are checked, losses and gradients.

    `credit` is [size of the true set, size of the decision - 1], and `settings` is (strength,
    zero_division, tolerances). Returns how many rows are left unsolved.
    """
    (width, n_labels), size, unsolved = credit.shape, scores.shape[1], 0
    at = _lay_out(scratch[thread], n_labels, size)
    for row in range(first, last):
        if is_interrupted(scratch):
            break
        count = 0
        for label in range(labels.shape[1]):
            count += labels[row, label]
        of_label, is_valid = 0.0 if count else float(scores[row, size - 1]), True
        for start in range(0, size, width):
            stop, top = min(start + width, size), -math.inf if start + 1 < size else 0.0
            for j in range(start, stop if start + 1 < size else start):
                top = max(top, scores[row, j])
            for j in range(start, stop):
                at.shifted[j], at.shift[j] = scores[row, j] - top, 0.0
                is_valid &= at.shifted[j] < math.inf
        for label in range(labels.shape[1]):
            of_label += at.shifted[label * width + count * labels[row, label]]
        value = _solve(at, credit, settings) if is_valid else math.nan
        unsolved += is_valid and math.isnan(value)
        for j in range(result.shape[1]):
            result[row, j] = at.mean[j] if is_valid else math.nan
        if labels.size:
            value += settings[0] * (1.0 if count else settings[1]) - of_label
            value = 0.0 if value < 0 else value
        values[row] = value
        if labels.size and result.size:
            result[row, size - 1] -= count == 0
            for label in range(n_labels):
                result[row, label * width + count * labels[row, label]] -= 1
    return unsolved
