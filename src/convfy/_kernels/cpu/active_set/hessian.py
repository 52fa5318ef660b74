"""The Hessian in the weights, and its inverse. `Slots.matrix` keeps its lower triangle."""

from typing import Any

from convfy._kernels.cpu.active_set.slots import BLOCK, Slots
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import skip
from convfy._kernels.cpu.runtime.simd import fma, full, where
from convfy._kernels.cpu.tile import Tile

# This many scores of every column stay in the cache while all their products are made.
_SCORES_AT_ONCE = 32


@inlined
def set_products(
    products: Any, at: Slots, vector: Any, start: int, stop: int, size: int, height: int
) -> None:
    """Write each column's inner product with `vector`, over a range of the scores."""
    for slot in range(0, height, BLOCK):
        column = skip(at.columns, slot * size)
        a = b = c = full(vector, 0.0)
        for j in range(start, stop):
            a = fma(vector[j], column[j], a)
            b, c = fma(vector[j], column[size + j], b), fma(vector[j], column[2 * size + j], c)
        products[slot], products[slot + 1], products[slot + 2] = a, b, c


@inlined
def _add_moments(at: Slots, curvature: Any, start: int, stop: int, size: int, height: int) -> None:
    room = at.room
    for slot in range(0, height, BLOCK):
        left = skip(at.columns, slot * size)
        for other in range(0, slot + 1, BLOCK):
            right, block = skip(at.columns, other * size), skip(at.matrix, slot * room + other)
            a0 = a1 = a2 = b0 = b1 = b2 = c0 = c1 = c2 = full(curvature, 0.0)
            if start:
                a0, a1, a2 = block[0], block[1], block[2]
                b0, b1, b2 = block[room], block[room + 1], block[room + 2]
                c0, c1, c2 = block[2 * room], block[2 * room + 1], block[2 * room + 2]
            for j in range(start, stop):
                x0, x1, x2 = right[j], right[size + j], right[2 * size + j]
                a, b, c = left[j], left[size + j], left[2 * size + j]
                a, b, c = a * curvature[j], b * curvature[j], c * curvature[j]
                a0, a1, a2 = fma(a, x0, a0), fma(a, x1, a1), fma(a, x2, a2)
                b0, b1, b2 = fma(b, x0, b0), fma(b, x1, b1), fma(b, x2, b2)
                c0, c1, c2 = fma(c, x0, c0), fma(c, x1, c1), fma(c, x2, c2)
            block[0], block[1], block[2] = a0, a1, a2
            block[room], block[room + 1], block[room + 2] = b0, b1, b2
            block[2 * room], block[2 * room + 1], block[2 * room + 2] = c0, c1, c2


@inlined
def set_hessian(
    tile: Tile, at: Slots, curvature: Any, height: int, anchor: Any, scale: float, is_mean: bool
) -> None:
    """Set `scale` times D' S D, where D holds each present column less the anchor's.

    On a simplex S is diag(curvature) less a matrix of rank 1; on a cube it is the diagonal alone.
    `is_mean` says that the curvature is a simplex's mean, whose products are the risks.
    """
    size, width, room, zero = tile.size, tile.plan.width, at.room, full(anchor, 0.0)
    for start in range(0, size, _SCORES_AT_ONCE):
        _add_moments(at, curvature, start, min(start + _SCORES_AT_ONCE, size), size, height)
    for start in range(0, tile.plan.simplices * width, width):
        sums, inverse = at.risks, zero + 1.0
        if not is_mean:
            sums, total = at.line, zero
            set_products(sums, at, curvature, start, start + width, size, height)
            for j in range(start, start + width):
                total += curvature[j]
            inverse = 1.0 / total
        for slot in range(height):
            row, average = skip(at.matrix, slot * room), -sums[slot] * inverse
            for other in range(slot + 1):
                row[other] = fma(average, sums[other], row[other])
    corner = gather_line(at, height, anchor)
    for slot in range(height):
        row = skip(at.matrix, slot * room)
        own = corner - at.line[slot]
        kept = at.present[slot] * scale
        for other in range(slot + 1):
            row[other] = ((row[other] - at.line[other]) + own) * (kept * at.present[other])


@inlined
def gather_line(at: Slots, height: int, chosen: Any) -> Any:
    """Copy each lane's `chosen` matrix row to `Slots.line`, and return its diagonal entry."""
    corner = full(chosen, 0.0)
    for slot in range(height):
        row, is_chosen, found = skip(at.matrix, slot * at.room), chosen == slot, full(chosen, 0.0)
        for other in range(slot):
            found = where(chosen == other, row[other], found)
            at.line[other] = where(is_chosen, row[other], at.line[other])
        at.line[slot] = where(is_chosen, row[slot], found)
        corner = where(is_chosen, row[slot], corner)
    return corner


@inlined
def subtract_line(at: Slots, height: int, inverse: Any, amount: Any) -> None:
    """Take line * line' * inverse from the matrix, and line * amount * inverse from `direction`."""
    for slot in range(height):
        row, factor = skip(at.matrix, slot * at.room), -at.line[slot] * inverse
        at.direction[slot] = fma(factor, amount, at.direction[slot])
        for other in range(slot + 1):
            row[other] = fma(factor, at.line[other], row[other])


@inlined
def sweep(at: Slots, height: int, slot: int, among: Any, pivot: Any) -> None:
    """Free one slot's weight in some lanes, by a step of Gauss-Jordan elimination.

    Between free slots the matrix then holds minus the Hessian's inverse, and `direction` holds
    Newton's step. For the other slots they hold the curvature and the gain that remain.
    """
    room, inverse, gain = at.room, where(among, 1.0 / pivot, 0.0), at.direction[slot]
    for other in range(height):
        at.line[other] = at.matrix[max(slot, other) * room + min(slot, other)]
    subtract_line(at, height, inverse, gain)
    for other in range(height):
        scaled = -inverse if other == slot else at.line[other] * inverse
        at.matrix[max(slot, other) * room + min(slot, other)] = where(among, scaled, at.line[other])
    at.direction[slot] = where(among, gain * inverse, gain)
    at.free[slot] = where(among, 1.0, at.free[slot])
