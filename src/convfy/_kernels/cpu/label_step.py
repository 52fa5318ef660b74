"""The label step of every task on the CPU. `_kernels.label_step` has its formulas.

An encoding stage leaves the shares in `Tile.labels`, and sets `row.total` and `row.constant`. A
class index without smoothing needs none, as it touches one score.
"""

import math

from convfy._arrays.scores import MASKED_BELOW
from convfy._kernels.cpu.runtime.compiling import call, inlined
from convfy._kernels.cpu.runtime.simd import any_lane, fma, full, lane, where
from convfy._kernels.cpu.runtime.types import Vector, Vectors
from convfy._kernels.cpu.tile import (
    BAD_LABEL,
    SOLVED,
    TERMS_IN_A_SUM,
    Tile,
    add_to_entry,
    by_class,
    classes_at,
    compensated_add,
    entry,
    row_sum,
)


def screen_label_rows(tile: Tile) -> None:
    """Find the labels that are `ignore_index`. A row of nothing else gets that as `row.label`."""
    labels, width, missing = tile.labels, tile.plan.label_width, full(tile.row, 0.0)
    length = tile.length if tile.wide else width
    for index in range(length if tile.ignore_index == tile.ignore_index else 0):
        missing += where(labels[index] == tile.ignore_index, 1.0, 0.0)
    is_ignored = row_sum(missing, tile.wide) == width
    tile.row.label = where(is_ignored, tile.ignore_index, full(tile.row, 0.5))
    is_cube = tile.plan.simplices == 0
    for index in range(length if any_lane(missing > 0.0) else 0):
        is_missing = labels[index] == tile.ignore_index
        labels[index] = where(is_missing if is_cube else is_ignored, 0.0, labels[index])
        if is_cube:
            tile.scores[index] = where(is_missing, -math.inf, tile.scores[index])


def label_step(tile: Tile) -> None:
    """Turn the conjugate into the loss, and the mean into the gradient."""
    row, scores, mean = tile.row, tile.scores, tile.mean
    weight, factor = row.weight, row.factor
    if not tile.plan.read_labels:
        is_class = (row.label >= 0.0) & (row.label < tile.size)
        row.status = where(is_class, row.status, BAD_LABEL)
        label = where(is_class, row.label, 0.0)
    else:
        label = row.label
    if tile.plan.encode:
        call(tile.plan.encode, (tile,))
        linear, factor = full(row, 0.0), factor * row.total
        for start in range(0, tile.length, TERMS_IN_A_SUM):
            part = full(row, 0.0)
            for index in range(start, min(start + TERMS_IN_A_SUM, tile.length)):
                share = tile.labels[index]
                part += where(share == 0.0, 0.0, share * scores[index])
                mean[index] = fma(mean[index], factor, -share)
            linear += part
        loss = fma(row.total, row.conjugate, row.constant) - row_sum(linear, tile.wide)
        # Rounding can leave a loss just under 0, but so can a negative class weight.
        loss = loss if tile.has_class_weights else where(loss < 0.0, 0.0, loss)
        factor = full(row, 1.0)
    else:
        loss = row.conjugate - entry(tile, scores, label)
        loss = where(loss < 0.0, 0.0, loss)
        add_to_entry(tile, mean, label, -1.0 / factor)
        if tile.has_class_weights:
            weight *= _class_weight(tile, label)
    is_ignored = row.label == tile.ignore_index
    row.loss = where(is_ignored, 0.0, loss * weight)
    row.factor = where(is_ignored, 0.0, factor * weight)
    row.nan_if_invalid = where(is_ignored, 0.0, row.nan_if_invalid)
    row.status = where(is_ignored, SOLVED, row.status)


@inlined
def _class_weight(tile: Tile, label: Vector) -> Vector:
    if tile.wide:
        return full(label, tile.class_weights[int(lane(label, 0))])
    weight = full(label, 0.0)
    for index in range(tile.size):
        weight = where(label == index, tile.class_weights[index], weight)
    return weight


def mix_classes(tile: Tile) -> None:
    """Encode a class index or a row of probabilities, with any smoothing and class weights."""
    row, shares, has_probabilities = tile.row, tile.labels, tile.plan.read_labels != 0
    negative = present = total = error = full(row, 0.0)
    for index in range(tile.length if has_probabilities else 0):
        negative = where(shares[index] >= 0.0, negative, 1.0)
    if has_probabilities:
        row.status = where(row_sum(negative, tile.wide) > 0.0, BAD_LABEL, row.status)
    for index in range(tile.length if tile.smoothing else 0):
        present += where(tile.scores[index] >= MASKED_BELOW, 1.0, 0.0)
    equal = tile.smoothing / row_sum(present, tile.wide) if tile.smoothing else present
    label, kept = row.label, full(row, 1 - tile.smoothing)
    for start in range(0, tile.length, TERMS_IN_A_SUM):
        part = full(row, 0.0)
        for index in range(start, min(start + TERMS_IN_A_SUM, tile.length)):
            if has_probabilities:
                share = shares[index] * kept
            else:
                share = where(classes_at(tile, index) == label, kept, 0.0)
            share += where(tile.scores[index] >= MASKED_BELOW, equal, 0.0)
            if tile.has_class_weights:
                share *= by_class(tile, tile.class_weights, index)
            shares[index], part = share, part + share
        total, error = compensated_add(total, error, part)
    row.total, row.constant = row_sum(total, tile.wide), full(row, 0.0)


@inlined
def count_ones(tile: Tile, labels: Vectors, length: int) -> Vector:
    """Return how many labels each row has. A label that is neither 0 nor 1 is a bad one."""
    ones = others = full(labels, 0.0)
    for index in range(length):
        ones += labels[index]
        others = where((labels[index] == 0.0) | (labels[index] == 1.0), others, 1.0)
    tile.row.status = where(row_sum(others, tile.wide) > 0.0, BAD_LABEL, tile.row.status)
    tile.row.total = full(labels, 1.0)
    return row_sum(ones, tile.wide)


def report_conjugate(tile: Tile) -> None:
    """Stand in for the label step where there are no labels."""
    tile.row.loss = tile.row.conjugate
