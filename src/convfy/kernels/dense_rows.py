"""The compiled part of the kernel for cost matrices. It follows `solvers/newton.py`.

Each float64 lane solves one row, and takes the next row when its gap closes. A lane's support
fills its first `count` slots, and slot 0 is the anchor from which risks are measured. A table
holds regrets in spreads, as [decision, class]; there is one for all rows, or one for each.
"""

import math
from typing import Any

from convfy import newton_limits
from convfy.kernels.compiling import inlined
from convfy.kernels.dense_lanes import (
    LANES,
    Lanes,
    best_decision,
    best_own_decision,
    lay_out,
    runner_up,
)
from convfy.kernels.dense_step import line_search, set_direction, set_hessian
from convfy.kernels.launch import is_interrupted
from convfy.kernels.memory import numbers, skip
from convfy.kernels.simd import bits, full, lane, maximum, minimum, where

SOLVED, OUT_OF_SLOTS = 0.0, -1.0
"""Values of `outcomes`. A row that ran out of steps has its gap there."""

# The second best decision is tried too if it has this share of the best one's lead. With many
# decisions that saves a fifth of the time.
_SECOND_LEAD = 0.3


@inlined
def _own(arrays: Any, row: float) -> int:
    """Return a row's index in an array that has an entry for each row, or one for all."""
    return min(int(row), len(arrays) - 1)


@inlined
def _place(at: Lanes, tables: Any, index: int, slot: int, decision: int, weight: float) -> None:
    """Put a decision in one slot of one lane."""
    table, size = tables[_own(tables, numbers(at.row)[index])], tables.shape[2]
    column = numbers(skip(at.columns, slot * size))
    for j in range(size):
        column[j * LANES + index] = table[decision, j]
    numbers(at.decisions)[slot * LANES + index] = decision
    numbers(at.weights)[slot * LANES + index] = weight


@inlined
def _close_holes(at: Lanes, tables: Any, index: int) -> None:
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
def _start_row(at: Lanes, index: int, scores: Any, row: int, head_start: Any) -> bool:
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
def _finish_row(at: Lanes, index: int, conjugate: float, inputs: Any, outputs: Any) -> None:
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
    settings: tuple[float, bool, newton_limits.Tolerances, int],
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
    at = lay_out(scratch[thread], size, slots)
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
            best, best_risk = best_decision(tables[0], at.mean, at.prices)
        else:
            best, best_risk = best_own_decision(tables, at)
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
        if not bits(at.row[0] >= 0.0) or is_interrupted(scratch):
            return unsolved

        count = where(ends, 0.0, count)
        tries = ~ends & (advantage > limits.noise) & (count < slots)
        second, second_risk = runner_up(at.prices, tables.shape[1], best)
        has_second = tries & (count > 0.0) & (count + 1.0 < slots)
        has_second = has_second & (lowest - second_risk > _SECOND_LEAD * advantage)
        trying, height = bits(tries), 1
        for index in range(LANES):
            used = int(lane(count, index))
            if trying >> index & 1:
                _place(at, tables, index, used, int(lane(best, index)), 0.0)
                used += 1
            if bits(has_second) >> index & 1:
                _place(at, tables, index, used, int(lane(second, index)), 0.0)
                used += 1
            height = max(height, used)
        for slot in range(height):
            at.risks[slot] = where(
                count > slot, at.risks[slot], where(count == slot, best_risk, second_risk)
            )
            at.weights[slot] = where(count > slot, at.weights[slot], 0.0)

        set_hessian(at, size, slots + 3, height, strength, squared)
        solved = highest - lowest <= maximum(
            newton_limits.ENTER_LATE_RATIO * advantage, limits.noise
        )
        newcomers = tries & ~blocked, tries & solved, has_second
        set_direction(at, slots + 3, height, count, newcomers, limits)
        fresh = count == 0.0
        at.direction[0] = where(fresh & tries, 1.0, at.direction[0])
        value, length, limit = line_search(at, size, height, value, fresh, settings)
        blocked = (length >= limit) & (at.steps[0] >= newton_limits.PATIENCE)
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
