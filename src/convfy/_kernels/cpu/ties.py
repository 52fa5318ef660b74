"""The steps of `_solvers.ties` on tiles, and the logits of the probabilities that they give."""

import math

from convfy._arrays.scores import MASKED_BELOW
from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.elementary import log
from convfy._kernels.cpu.runtime.simd import fma, full, maximum, minimum, sqrt, where
from convfy._kernels.cpu.runtime.types import Vector, Vectors
from convfy._kernels.cpu.tile import (
    SOLVED,
    TERMS_IN_A_SUM,
    UNSOLVED,
    Tile,
    compensated_add,
    row_sum,
)


@inlined
def margin_share(heaviest: Vector, rival: Vector | float) -> Vector:
    return 0.5 * (1.0 + heaviest - rival)


@inlined
def moved(mean: Vector, change: Vector) -> Vector:
    return mean + minimum(maximum(change, -0.5 * mean), 0.5 * maximum(1.0 - mean, 0.0))


@inlined
def tilt(tile: Tile, priority: Vectors, length: int, nudge: float) -> None:
    """Scale the mean's first `length` vectors, a simplex, and set `row.factor` to normalise it."""
    total = error = full(priority, 0.0)
    for start in range(0, length, TERMS_IN_A_SUM):
        part = full(priority, 0.0)
        for index in range(start, min(start + TERMS_IN_A_SUM, length)):
            tile.mean[index] = fma(tile.mean[index], nudge * priority[index], tile.mean[index])
            part += tile.mean[index]
        total, error = compensated_add(total, error, part)
    tile.row.factor = 1.0 / row_sum(total, tile.wide)


@inlined
def move_past_boundary(tile: Tile, edge: Vectors, share: Vector) -> None:
    """Move a normalised mean, in lanes, until the rival whose risk is more by `edge` is behind."""
    mean, nudge = tile.mean, tile.plan.nudge
    lead = squares = full(mean, 0.0)
    for j in range(tile.size):
        lead, squares = fma(mean[j], edge[j], lead), fma(mean[j] * edge[j], edge[j], squares)
    length = sqrt(maximum(squares - lead * lead, 0.0))
    length = where(length > 0.0, length, math.inf)
    step = minimum(maximum(nudge * share - lead / length, 0.0), 2 * nudge) / length
    for j in range(tile.size):
        mean[j] = moved(mean[j], step * mean[j] * (edge[j] - lead))
    tile.row.factor = full(mean, 1.0)


def take_logarithms(tile: Tile) -> None:
    """A row with a probability too small for the tile's type is solved again in a wider one."""
    row, vanished = tile.row, full(tile.row, 0.0)
    for index in range(tile.length):
        probability, score = tile.mean[index] * row.factor, tile.scores[index]
        is_normal = probability >= tile.plan.least_normal
        # A mask stays one. Its shift, of at most the strength, is left out.
        tile.mean[index] = where(is_normal, log(probability), score - row.conjugate)
        vanished = where(is_normal | (score < MASKED_BELOW), vanished, 1.0)
    is_open = (row_sum(vanished, tile.wide) > 0.0) & (row.status == SOLVED)
    row.status, row.factor = where(is_open, UNSOLVED, row.status), full(row, 1.0)
