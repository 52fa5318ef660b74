"""A tile: the rows that a kernel works on at once, as vectors in scratch space.

It has one of two layouts, which share all the mathematics. With few classes each lane is a row, and
each vector is a class. With many (`wide`) the tile is one row, padded with -inf; a number that
belongs to the row stands in every lane, and a sum over classes ends with a sum over lanes.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import from_dtype, types

from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.fields import FieldsType, length_of, view_as
from convfy._kernels.cpu.runtime.memory import advance, as_scalars, load
from convfy._kernels.cpu.runtime.simd import (
    VectorType,
    full,
    lane,
    lane_numbers,
    lanes,
    max_of_lanes,
    maximum,
    sum_of_lanes,
    where,
)
from convfy._kernels.cpu.runtime.types import Mask, Scalars, Vector, Vectors

TERMS_IN_A_SUM = 32
"""Long sums are taken in parts of this many vectors, which keeps their rounding small."""

PLAN = np.dtype(
    [
        (name, np.int64)
        for names in (
            # The addresses of the stages, or 0 for one that is left out.
            "read_scores read_labels read_costs screen prepare solve finish convert write",
            "encode normalize simplex cube oracle load_column",
            # The addresses of the task's own numbers, in float64, and of its table.
            "settings table",
            # The domain is `simplices` blocks of `width` scores, and then a cube.
            "size wide simplices width entropy",
            # How many numbers a row has of each, and how many vectors the tile keeps for them.
            "label_width cost_width result_width room cost_room",
        )
        for name in names.split()
    ]
    + [(name, np.float64) for name in ("strength", "nudge", "entropy_of_one", "least_normal")],
    align=True,
)
"""What stays the same in every call of one kind."""


class RowState:
    """The numbers that stages pass each other for each row."""

    conjugate: Vector
    factor: Vector
    """The mean, and in the end the result, is `Tile.mean` times this."""
    top_probability: Vector
    loss: Vector
    weight: Vector
    label: Vector
    total: Vector
    constant: Vector
    """These two are the terms of `_kernels.label_step`."""
    nan_if_invalid: Vector
    """NaN for a row without a solution, and else 0. It is added to all that is written out."""
    status: Vector
    # What a task's `solve` leaves for its `decide` and `break_ties`.
    level: Vector
    """The level that the top scores are lowered to, or for an ordinal task the lower one."""
    share: Vector
    """The weight of rejecting or of the second of two decisions, or whatever else a task says."""
    # What the active-set method keeps.
    n_candidates: Vector
    n_used: Vector
    weight_error: Vector


as_row_state = view_as(RowState)
ROW_VECTORS = length_of(RowState)

SOLVED, BAD_LABEL, UNSOLVED, OUT_OF_SLOTS, TIED, UNWRITTEN = range(6)
"""The values of `row.status`; `open_rows` says what becomes of each. A tied row's mean is not yet
clear of every rival. An unwritten one is solved, but its result was to replace its scores, in a
tile that has an open row."""


class Tile(NamedTuple):
    plan: Any
    """A record of `PLAN`."""
    size: int
    length: int
    """The number of vectors that the scores take."""
    wide: bool
    row: RowState
    scores: Vectors
    """Less their origin. A row without a solution holds zeros."""
    mean: Vectors
    """The mean, and in the end whatever is written out."""
    labels: Vectors
    costs: Vectors
    scratch: Vectors
    settings: Scalars
    table: Scalars
    """These three are the task's own; see `TaskStages`."""
    class_weights: Scalars
    has_class_weights: bool
    smoothing: float
    ignore_index: float
    """NaN ignores nothing."""
    interrupted: Scalars


@cache
def numba_types(dtype: np.dtype) -> tuple[Any, Any]:
    """Return Numba's types of a tile, and of a pointer to its vectors."""
    number = types.CPointer(from_dtype(dtype))
    vectors = types.CPointer(VectorType(from_dtype(dtype)))
    sizes, options = (types.int64, types.int64, types.boolean), (types.float64, types.float64)
    tables = types.CPointer(types.float64), number, number, types.boolean
    members = (
        from_dtype(PLAN),
        *sizes,
        FieldsType(RowState, vectors.dtype),
        *[vectors] * 5,
        *tables,
        *options,
        number,
    )
    return types.NamedTuple(members, Tile), vectors


@inlined
def row_sum(vector: Vector, wide: bool) -> Vector:
    """Finish a sum over classes."""
    return sum_of_lanes(vector) if wide else vector


@inlined
def compensated_add(total: Vector, error: Vector, part: Vector) -> tuple[Vector, Vector]:
    """Take a step of Kahan's summation, for finite numbers. Return the new total and its error."""
    part = part - error
    new_total = total + part
    return new_total, (new_total - total) - part


@inlined
def row_max(values: Vectors, length: int, wide: bool) -> Vector:
    """Return each row's largest value. NaN is passed over."""
    top = other = full(values, -math.inf)
    for index in range(0, length, 2):
        top = maximum(values[index], top)
        other = maximum(values[min(index + 1, length - 1)], other)
    top = maximum(top, other)
    return max_of_lanes(top) if wide else top


@inlined
def row_argmax(values: Vectors, length: int, wide: bool) -> Vector:
    """Return the class of each row's largest value; of equal ones, the first."""
    top, place, index = values[0], full(values, 0.0), full(values, 0.0)
    for step in range(1, length):
        index += 1.0
        place, top = where(values[step] > top, index, place), maximum(values[step], top)
    if not wide:
        return place
    classes = place * lanes(values) + lane_numbers(values)
    return -max_of_lanes(where(top == max_of_lanes(top), -classes, -math.inf))


@inlined
def classes_at(tile: Tile, index: int) -> Vector:
    """Return the class that each lane of a vector stands for."""
    if tile.wide:
        return lane_numbers(tile.row) + index * lanes(tile.row)
    return full(tile.row, index)


@inlined
def by_class(tile: Tile, table: Scalars, index: int) -> Vector:
    """Return the numbers of `table`, one for each class, that go with a vector."""
    if tile.wide:
        start = index * lanes(tile.row)
        return load(advance(table, start), tile.size - start, full(tile.row, 0.0))
    return full(tile.row, table[index])


@inlined
def entry(tile: Tile, values: Vectors, classes: Vector) -> Vector:
    """Return each row's value at one class."""
    if tile.wide:
        return full(values, as_scalars(values)[int(lane(classes, 0))])
    found = index = full(values, 0.0)
    for step in range(tile.size):
        found, index = where(classes == index, values[step], found), index + 1.0
    return found


@inlined
def add_to_entry(tile: Tile, values: Vectors, classes: Vector, amount: Vector) -> None:
    """Add to each row's value at one class."""
    if tile.wide:
        as_scalars(values)[int(lane(classes, 0))] += lane(amount, 0)
        return
    index = full(values, 0.0)
    for step in range(tile.size):
        values[step] = where(classes == index, values[step] + amount, values[step])
        index = index + 1.0


@inlined
def set_result(tile: Tile, place: int, value: Vector) -> None:
    """Set one of the few numbers that are written out for each row."""
    if tile.wide:
        as_scalars(tile.mean)[place] = lane(value, 0)
    else:
        tile.mean[place] = value
    tile.row.factor = full(value, 1.0)


def report_level_and_share(tile: Tile) -> None:
    """A stage that describes the mixture of a closed form."""
    set_result(tile, 0, tile.row.level)
    set_result(tile, 1, tile.row.share)


@inlined
def uniform_mask(like: object, flag: bool) -> Mask:
    """Return a mask that is `flag` in every lane."""
    return full(like, 1.0 if flag else 0.0) > 0.0
