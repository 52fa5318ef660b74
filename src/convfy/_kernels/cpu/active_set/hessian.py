"""The Hessian in the weights, and its inverse by the sweep operator, as a lower triangle."""

from convfy._kernels.cpu.active_set.slots import BLOCK, Slots
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import fma, full, where
from convfy._kernels.cpu.runtime.types import Mask, Vector, Vectors
from convfy._kernels.cpu.tile import Tile

# This many scores of every column stay in the cache while all their products are made.
_SCORES_AT_ONCE = 32


@inlined
def set_products(
    products: Vectors, work: Slots, vector: Vectors, start: int, stop: int, size: int, n_used: int
) -> None:
    """Write each column's inner product with `vector`, over a range of the scores."""
    for slot in range(0, n_used, BLOCK):
        column = advance(work.columns, slot * size)
        a = b = c = full(vector, 0.0)
        for j in range(start, stop):
            a = fma(vector[j], column[j], a)
            b, c = fma(vector[j], column[size + j], b), fma(vector[j], column[2 * size + j], c)
        products[slot], products[slot + 1], products[slot + 2] = a, b, c


@inlined
def _add_moments(
    work: Slots, curvature: Vectors, start: int, stop: int, size: int, n_used: int
) -> None:
    room = work.room
    for slot in range(0, n_used, BLOCK):
        left = advance(work.columns, slot * size)
        for other in range(0, slot + 1, BLOCK):
            right = advance(work.columns, other * size)
            block = advance(work.matrix, slot * room + other)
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
    tile: Tile,
    work: Slots,
    curvature: Vectors,
    n_used: int,
    anchor: Vector,
    scale: float,
    is_mean: bool,
) -> None:
    """Set `scale` times D' S D, where D holds each present column less the anchor's.

    On a simplex S is diag(curvature) less a matrix of rank 1; on a cube it is the diagonal alone.
    `is_mean` says that the curvature is a simplex's mean, whose products are the risks.
    """
    size, width, room, zero = tile.size, tile.plan.width, work.room, full(anchor, 0.0)
    for start in range(0, size, _SCORES_AT_ONCE):
        _add_moments(work, curvature, start, min(start + _SCORES_AT_ONCE, size), size, n_used)
    for start in range(0, tile.plan.simplices * width, width):
        sums, inverse = work.risks, zero + 1.0
        if not is_mean:
            sums, total = work.line, zero
            set_products(sums, work, curvature, start, start + width, size, n_used)
            for j in range(start, start + width):
                total += curvature[j]
            inverse = 1.0 / total
        for slot in range(n_used):
            row, average = advance(work.matrix, slot * room), -sums[slot] * inverse
            for other in range(slot + 1):
                row[other] = fma(average, sums[other], row[other])
    corner = gather_line(work, n_used, anchor)
    for slot in range(n_used):
        row = advance(work.matrix, slot * room)
        own = corner - work.line[slot]
        kept = work.present[slot] * scale
        for other in range(slot + 1):
            row[other] = ((row[other] - work.line[other]) + own) * (kept * work.present[other])


@inlined
def gather_line(work: Slots, n_used: int, chosen: Vector) -> Vector:
    """Copy each lane's `chosen` matrix row to `Slots.line`, and return its diagonal entry."""
    corner = full(chosen, 0.0)
    for slot in range(n_used):
        row = advance(work.matrix, slot * work.room)
        is_chosen = chosen == slot
        found = full(chosen, 0.0)
        for other in range(slot):
            found = where(chosen == other, row[other], found)
            work.line[other] = where(is_chosen, row[other], work.line[other])
        work.line[slot] = where(is_chosen, row[slot], found)
        corner = where(is_chosen, row[slot], corner)
    return corner


@inlined
def subtract_line(work: Slots, n_used: int, inverse: Vector, amount: Vector) -> None:
    """Take line * line' * inverse from the matrix, and line * amount * inverse from `direction`."""
    for slot in range(n_used):
        row, factor = advance(work.matrix, slot * work.room), -work.line[slot] * inverse
        work.direction[slot] = fma(factor, amount, work.direction[slot])
        for other in range(slot + 1):
            row[other] = fma(factor, work.line[other], row[other])


@inlined
def sweep(work: Slots, n_used: int, slot: int, among: Mask, pivot: Vector) -> None:
    """Free one slot's weight in some lanes, by a step of Gauss-Jordan elimination.

    Between free slots the matrix then holds minus the Hessian's inverse, and `direction` holds
    Newton's step. For the other slots they hold the curvature and the gain that remain.
    """
    room, inverse, gain = work.room, where(among, 1.0 / pivot, 0.0), work.direction[slot]
    for other in range(n_used):
        work.line[other] = work.matrix[max(slot, other) * room + min(slot, other)]
    subtract_line(work, n_used, inverse, gain)
    for other in range(n_used):
        scaled = -inverse if other == slot else work.line[other] * inverse
        work.matrix[max(slot, other) * room + min(slot, other)] = where(
            among, scaled, work.line[other]
        )
    work.direction[slot] = where(among, gain * inverse, gain)
    work.free[slot] = where(among, 1.0, work.free[slot])
