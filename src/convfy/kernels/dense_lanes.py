"""The scratch space of the kernel for cost matrices, and the search for the best decision."""

import math
from typing import Any, NamedTuple

from convfy.kernels.compiling import inlined
from convfy.kernels.memory import numbers, skip, vectors
from convfy.kernels.simd import fma, full, minimum, where

LANES = 8


class Lanes(NamedTuple):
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
def lay_out(scratch: Any, size: int, slots: int) -> Lanes:
    start, room = vectors(scratch), slots + 3
    classes = skip(start, 6)
    each = skip(classes, 3 * size)
    return Lanes(
        start, skip(start, 1), skip(start, 2), skip(start, 3), skip(start, 4), skip(start, 5),
        classes, skip(classes, size), skip(classes, 2 * size),
        each, skip(each, room), skip(each, 2 * room), skip(each, 3 * room),
        skip(each, 4 * room), skip(each, 5 * room),
        skip(each, 6 * room), skip(each, (6 + size) * room), skip(each, (6 + size + room) * room),
    )  # fmt: skip


@inlined
def best_decision(table: Any, mean: Any, prices: Any) -> Any:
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
def best_own_decision(tables: Any, at: Lanes) -> Any:
    """Do what `best_decision` does, where each row has a table of its own."""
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
def runner_up(prices: Any, count: int, best: Any) -> Any:
    """Return the decision of least risk after `best`, and that risk."""
    second, least = best, full(best, math.inf)
    for decision in range(count):
        price = where(best == decision, math.inf, prices[decision])
        second, least = where(price < least, decision, second), minimum(price, least)
    return second, least
