"""The loop that every task shares: read a tile, centre it, run the stages, and write it out."""

import math
from functools import cache

import numpy as np
from numba import float64, int64

from convfy._kernels.cpu.runtime.compiling import call, inlined, record_reader
from convfy._kernels.cpu.runtime.launch import RowKernel
from convfy._kernels.cpu.runtime.memory import (
    ADDRESS,
    address_of,
    advance,
    load,
    pointer_at,
    store,
    transpose,
    vectors,
)
from convfy._kernels.cpu.runtime.simd import any_lane, full, lane, lanes, where
from convfy._kernels.cpu.runtime.types import Scalars, Vector, Vectors
from convfy._kernels.cpu.tile import (
    PLAN,
    ROW_VECTORS,
    SOLVED,
    UNWRITTEN,
    Tile,
    as_row_state,
    row_max,
    row_sum,
)

_plan_at = record_reader(PLAN)


@cache
def driver_for(dtype: np.dtype) -> RowKernel:
    """Return the compiled `run`, for tiles of this type."""
    return RowKernel(run, dtype, *[ADDRESS] * 9, int64, *[float64] * 4)


@inlined
def _centre(tile: Tile, scale: Vector) -> None:
    """Scale the scores, subtract the top one of each simplex, and zero rows with no solution."""
    scores, wide, zero = tile.scores, tile.wide, full(tile.row, 0.0)
    length = tile.length if wide else tile.plan.width
    # This sum is NaN after a score of NaN or +inf, or in a simplex whose scores are all -inf.
    check = other = zero
    for start in range(0, tile.plan.simplices * length, max(length, 1)):
        top = row_max(advance(scores, start), length, wide) * scale
        for index in range(start, start + length):
            scores[index] = scores[index] * scale - top
            check, other = other, check + scores[index]
    for index in range(tile.plan.simplices * length, tile.length):
        scores[index] *= scale
        check = where(scores[index] < math.inf, check, math.nan)
    is_valid = row_sum(check + other, wide) <= 0.0
    tile.row.nan_if_invalid = where(is_valid, 0.0, math.nan)
    for index in range(tile.length if any_lane(~is_valid) else 0):
        scores[index] = where(is_valid, scores[index], 0.0)


@inlined
def _for_rows(tile: Tile, array: Scalars, first: int, count: int) -> Vector:
    """Return the vector for an array that has one number for each row."""
    if tile.wide:
        return full(tile.row, array[first])
    return load(advance(array, first), count, full(tile.row, 0.0))


def run(
    scores: int,
    labels: int,
    result: int,
    values: int,
    status: int,
    plan_address: int,
    costs: int,
    row_weights: int,
    class_weights: int,
    inner: int,
    score_scale: float,
    result_scale: float,
    smoothing: float,
    ignore_index: float,
    scratch: np.ndarray,
    thread: int,
    first: int,
    last: int,
) -> int:
    """Take rows `first` to `last` through a plan, and return how many are not `SOLVED`.

    The arrays are addresses, or 0 for one that is left out. Only the plan's stages know the types
    of the first three. `result` is multiplied by `result_scale`.
    """
    plan, row = _plan_at(plan_address), as_row_state(vectors(scratch[thread]))
    size, wide, room, height = plan.size, plan.wide != 0, plan.room, lanes(row)
    own = advance(vectors(scratch[thread]), ROW_VECTORS)
    tile = Tile(
        plan, size, (size + height - 1) // height if wide else size, wide,
        row, own, advance(own, room), advance(own, 2 * room), advance(own, 3 * room),
        advance(own, 3 * room + plan.cost_room),
        pointer_at(plan.settings, np.float64), pointer_at(plan.table, scratch),
        pointer_at(class_weights, scratch), class_weights != 0, smoothing, ignore_index,
        advance(pointer_at(address_of(scratch), scratch), scratch.shape[1] - 1),
    )  # fmt: skip
    zero, unsolved = full(row, 0.0), 0
    while first < last and tile.interrupted[0] == 0:
        count = min(1 if wide else height, last - first)
        count = min(count, inner - first % inner) if inner > 1 else count
        place = inner, first, count, wide
        call(plan.read_scores, (scores, tile.scores, size, *place, zero - math.inf))
        if plan.read_labels:
            call(plan.read_labels, (labels, tile.labels, plan.label_width, *place, zero))
        elif labels:
            row.label = _for_rows(tile, pointer_at(labels, np.int64), first, count)
        if costs:
            call(plan.read_costs, (costs, tile.costs, plan.cost_width, 1, first, count, wide, zero))
        row.weight, row.status = zero + 1.0, zero + SOLVED
        if row_weights:
            row.weight = _for_rows(tile, pointer_at(row_weights, scratch), first, count)
        if plan.screen:
            call(plan.screen, (tile,))
        _centre(tile, zero + score_scale)
        for stage in (plan.prepare, plan.solve, plan.finish, plan.convert):
            if stage:
                call(stage, (tile,))
        if values:
            store(advance(pointer_at(values, scratch), first), count, row.loss + row.nan_if_invalid)
        if result == scores and any_lane(row.status > SOLVED):
            # An open row needs its scores again, and a tile is written whole or not at all.
            row.status = where(row.status > SOLVED, row.status, UNWRITTEN)
        elif result:
            factor = row.factor * result_scale + row.nan_if_invalid
            call(plan.write, (result, tile.mean, plan.result_width, *place, factor))
        for index in range(count if any_lane(row.status > SOLVED) else 0):
            pointer_at(status, np.int8)[first + index] = lane(row.status, index)
            unsolved += lane(row.status, index) != SOLVED
        first += count
    return unsolved


def read(
    array: Scalars,
    tile: Vectors,
    width: int,
    inner: int,
    row: int,
    count: int,
    wide: bool,
    fill: Vector,
) -> None:
    """Copy `count` rows from `row` on, of an (N, width, inner) array. `fill` pads a wide tile."""
    step, zero = lanes(tile), full(tile, 0.0)
    start = advance(array, row // inner * width * inner + row % inner if inner > 1 else row * width)
    if wide:
        for index in range((width + step - 1) // step):
            tile[index] = load(advance(start, index * step), width - index * step, fill)
    elif inner > 1:
        for column in range(width):
            tile[column] = load(advance(start, column * inner), count, zero)
    else:
        for column in range(0, width, step):
            for index in range(step):
                # What is read past the end of a row lands past the end of the tile.
                offset = min(index, count - 1) * width + column
                tile[column + index] = load(advance(start, offset), count * width - offset, zero)
            transpose(advance(tile, column))


def write(
    array: Scalars,
    tile: Vectors,
    width: int,
    inner: int,
    row: int,
    count: int,
    wide: bool,
    factor: Vector,
) -> None:
    """Write `count` rows from `row` on, times `factor`. The tile is used up."""
    step = lanes(tile)
    start = advance(array, row // inner * width * inner + row % inner if inner > 1 else row * width)
    if wide:
        for index in range((width + step - 1) // step):
            store(advance(start, index * step), width - index * step, tile[index] * factor)
    elif inner > 1 or width == 1:
        for column in range(width):
            store(advance(start, column * inner), count, tile[column] * factor)
    else:
        # The last columns go first, so that what spills into the next row is written over.
        for column in range((width - 1) // step * step, -1, -step):
            for index in range(column, column + step):
                tile[index] *= factor
            transpose(advance(tile, column))
            for index in range(count):
                offset = index * width + column
                store(advance(start, offset), count * width - offset, tile[column + index])
