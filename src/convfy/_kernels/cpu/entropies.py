"""The entropies of `convfy.entropies`, on tiles.

Here each is moved by a constant, so that it is 0 at a class of a simplex and at 0 in a cube.
"""

import math

import numpy as np

from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.elementary import exp, log
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.simd import (
    absolute,
    any_lane,
    fma,
    full,
    maximum,
    minimum,
    sqrt,
    where,
)
from convfy._kernels.cpu.runtime.types import Vector, Vectors
from convfy._kernels.cpu.thresholds import sparsemax_threshold
from convfy._kernels.cpu.tile import (
    SOLVED,
    TERMS_IN_A_SUM,
    UNSOLVED,
    RowState,
    Tile,
    compensated_add,
    row_max,
    row_sum,
)
from convfy._problem import Problem
from convfy.domains import Product
from convfy.entropies import Shannon, Squared, Tsallis
from convfy.tasks import SingleLabelTask
from convfy.tasks._row_costs import RowCosts

SHANNON, SQUARED, TSALLIS = range(3)
ENTROPY_NUMBERS = {Shannon: SHANNON, Squared: SQUARED, Tsallis: TSALLIS}
# Probabilities in float32 sum to within 1e-5 of 1.
_MASS_TOLERANCE = 8e-6


# The stages for one simplex take the scores min(score - top, 0). They write the mean over its
# factor, and set `row.conjugate`, `row.factor` and `row.top_probability` in `row`.


def shannon_simplex(
    scores: Vectors, mean: Vectors, length: int, wide: bool, top: Vector, row: RowState
) -> None:
    total = error = full(scores, 0.0)
    for start in range(0, length - 1, 4 * TERMS_IN_A_SUM):
        # Two at a time, so that their long chains of operations overlap.
        part = full(scores, 0.0)
        for index in range(start, min(start + 4 * TERMS_IN_A_SUM, length - 1), 2):
            odds = exp(minimum(scores[index] - top, 0.0))
            other = exp(minimum(scores[index + 1] - top, 0.0))
            mean[index], mean[index + 1], part = odds, other, part + (odds + other)
        total, error = compensated_add(total, error, part)
    if length % 2:
        mean[length - 1] = odds = exp(minimum(scores[length - 1] - top, 0.0))
        total += odds
    total = row_sum(total, wide)
    row.conjugate, row.factor = log(total), 1.0 / total
    row.top_probability = row.factor


def squared_simplex(
    scores: Vectors, mean: Vectors, length: int, wide: bool, top: Vector, row: RowState
) -> None:
    zero = total = squares = full(scores, 0.0)
    for index in range(length):
        mean[index] = minimum(scores[index] - top, 0.0)
    threshold = sparsemax_threshold(mean, length, wide, zero + 1.0, zero, zero - 1.0, False)
    for index in range(length):
        mean[index] = maximum(mean[index] - threshold, 0.0)
        total, squares = total + mean[index], fma(mean[index], mean[index], squares)
    row.conjugate, row.factor = threshold + 0.5 * (row_sum(squares, wide) + 1.0), zero + 1.0
    row.top_probability = -threshold
    _check_mass(row, row_sum(total, wide))


def tsallis_simplex(
    scores: Vectors, mean: Vectors, length: int, wide: bool, top: Vector, row: RowState
) -> None:
    zero = squares = error = cubes = full(scores, 0.0)
    for index in range(length):
        mean[index] = minimum(scores[index] - top, 0.0)
    threshold = _tsallis_threshold(mean, length, wide, zero + 1.0, zero)
    for start in range(0, length, TERMS_IN_A_SUM):
        part = zero
        for index in range(start, min(start + TERMS_IN_A_SUM, length)):
            lead = maximum(mean[index] - threshold, 0.0)
            mean[index] = lead * lead
            part, cubes = part + mean[index], fma(mean[index], lead, cubes)
        squares, error = compensated_add(squares, error, part)
    row.conjugate = threshold + row_sum(cubes, wide) * (1 / 12) + 4 / 3
    row.factor = 1.0 / row_sum(squares, wide)
    row.top_probability = threshold * threshold * row.factor
    _check_mass(row, 0.25 / row.factor)


@inlined
def _check_mass(row: RowState, mass: Vector) -> None:
    """Leave a row open if its threshold's rounding, which every class shares, has added up."""
    is_off = (absolute(mass - 1.0) > _MASS_TOLERANCE) & (row.status == SOLVED)
    row.status = where(is_off, UNSOLVED, row.status)


SIMPLEX_STAGES = {SHANNON: shannon_simplex, SQUARED: squared_simplex, TSALLIS: tsallis_simplex}


@inlined
def _tsallis_threshold(
    scores: Vectors, length: int, wide: bool, mass: Vector, top: Vector
) -> Vector:
    """Solve sum(max(score - threshold, 0)**2) = 4 * mass over the scores up to `top`.

    The root of the left side is convex, so Newton's method on it rises to the solution.
    """
    goal = 2.0 * sqrt(mass)
    threshold = top - goal
    while True:
        total = squares = full(scores, 0.0)
        for index in range(length):
            lead = where(scores[index] <= top, maximum(scores[index] - threshold, 0.0), 0.0)
            total, squares = total + lead, fma(lead, lead, squares)
        norm = sqrt(row_sum(squares, wide))
        raised = threshold + (norm - goal) * norm / row_sum(total, wide)
        if not any_lane(raised > threshold):
            return threshold
        threshold = maximum(raised, threshold)


@inlined
def threshold_of(tile: Tile, mass: Vector, top: Vector) -> Vector:
    """Do what `Entropy.threshold` does, for the tile's scores up to `top`, their largest."""
    scores, length, wide = tile.scores, tile.length, tile.wide
    if tile.plan.entropy == SQUARED:
        return sparsemax_threshold(scores, length, wide, mass, top, top - mass, True)
    if tile.plan.entropy == TSALLIS:
        return _tsallis_threshold(scores, length, wide, mass, top)
    total = error = full(scores, 0.0)
    for start in range(0, length, TERMS_IN_A_SUM):
        part = full(scores, 0.0)
        for index in range(start, min(start + TERMS_IN_A_SUM, length)):
            part += where(scores[index] <= top, exp(minimum(scores[index] - top, 0.0)), 0.0)
        total, error = compensated_add(total, error, part)
    return top + log(row_sum(total, wide) / mass)


def cube(tile: Tile, scores: Vectors, mean: Vectors, length: int) -> None:
    """Write the mean of `length` vectors of the cube, and set `row.conjugate` and `row.factor`."""
    total, entropy = full(scores, 0.0), tile.plan.entropy
    for start in range(0, length, TERMS_IN_A_SUM):
        part, end = full(scores, 0.0), min(start + TERMS_IN_A_SUM, length)
        if entropy == SHANNON:
            # Each factor is at most 2, so one logarithm serves them all.
            product = full(scores, 1.0)
            for index in range(start, end):
                score = scores[index]
                odds = exp(-absolute(score))
                part, product = part + maximum(score, 0.0), fma(product, odds, product)
                mean[index] = where(score < 0.0, odds, 1.0) / (1.0 + odds)
            part += log(product)
        for index in range(start, end if entropy == SQUARED else 0):
            score = maximum(scores[index], 0.0)
            mean[index] = minimum(score, 1.0)
            part = fma(mean[index], score - 0.5 * mean[index], part)
        for index in range(start, end if entropy == TSALLIS else 0):
            # The leads of the scores (score, 0) over their threshold have squares that sum to 4.
            score, distance = scores[index], minimum(absolute(scores[index]), 2.0)
            low = 0.5 * (sqrt(8.0 - distance * distance) - distance)
            high = low + distance
            bend = (high * high * high + low * low * low) * (1 / 12) - high + 4 / 3
            part += maximum(score, 0.0) + where(distance < 2.0, bend, 0.0)
            mean[index] = 0.25 * where(score < 0.0, low * low, high * high)
        total += part
    tile.row.conjugate, tile.row.factor = row_sum(total, tile.wide), full(scores, 1.0)


def normalize_simplex(tile: Tile, shifted: Vectors) -> None:
    """Set the mean and the conjugate for shifted scores, which may be in `Tile.mean` itself."""
    top = row_max(shifted, tile.length, tile.wide)
    call(tile.plan.simplex, (shifted, tile.mean, tile.length, tile.wide, top, tile.row))
    tile.row.conjugate += top


def normalize_product(tile: Tile, shifted: Vectors) -> None:
    """Do the same for any number of simplices, in lanes, followed by a cube."""
    width, conjugate = tile.plan.width, full(shifted, 0.0)
    edge = tile.plan.simplices * width
    for start in range(0, edge, max(width, 1)):
        top, mean = row_max(advance(shifted, start), width, False), advance(tile.mean, start)
        call(tile.plan.simplex, (advance(shifted, start), mean, width, False, top, tile.row))
        conjugate, factor = conjugate + (tile.row.conjugate + top), tile.row.factor
        for index in range(width):
            mean[index] *= factor
    call(
        tile.plan.cube, (tile, advance(shifted, edge), advance(tile.mean, edge), tile.length - edge)
    )
    tile.row.conjugate += conjugate


def solve_without_strength(tile: Tile) -> None:
    call(tile.plan.normalize, (tile, tile.scores))


@inlined
def binary_term(entropy: int, probability: Vector) -> Vector:
    rest = maximum(1.0 - probability, 0.0)
    if entropy == SQUARED:
        return 0.5 * probability * probability
    if entropy == TSALLIS:
        return (probability * sqrt(probability) + rest * sqrt(rest) - 1.0) * (4 / 3)
    own = where(probability > 0.0, probability * log(probability), 0.0)
    return own + where(rest > 0.0, rest * log(rest), 0.0)


@inlined
def binary_slope(entropy: int, probability: Vector) -> Vector:
    """Return the score that gives a probability above 0; infinity for one of 1 or more."""
    rest = 1.0 - probability
    if entropy == SQUARED:
        slope = probability
    elif entropy == TSALLIS:
        slope = 2.0 * (sqrt(probability) - sqrt(rest))
    else:
        slope = log(probability / rest)
    return where(rest > 0.0, slope, math.inf)


def conjugate_left_out(problem: Problem, costs: RowCosts | None) -> np.ndarray | float:
    """Return what the stages' conjugates lack: that constant, and the least cost of all."""
    problem, domain = problem.for_rows(costs and costs.table), problem.domain
    if isinstance(problem.task, SingleLabelTask):
        return -problem.class_entropies(np.empty(0)).max(axis=-1)
    vertex = np.zeros(problem.size)
    if isinstance(domain, Product):
        vertex[: domain.count * domain.width : domain.width] = 1
    return -float(domain.entropy(problem.entropy, vertex))
