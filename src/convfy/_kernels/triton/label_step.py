"""The label step of every task in Triton. `_kernels.label_step` has its formulas."""

from typing import NamedTuple

import triton
import triton.language as tl

from convfy._arrays.scores import MASKED_BELOW
from convfy._kernels.triton.tile import (
    Rows,
    Tile,
    by_class,
    fetch,
    fetch_scores,
    or_nan,
    read,
    row_sum,
)
from convfy.domains import EDGE_TOLERANCE

INDICES, PROBABILITIES, LABEL_SETS = map(tl.constexpr, range(3))
"""The forms that labels take."""

_MASKED_BELOW, _HIGHEST = tl.constexpr(MASKED_BELOW), tl.constexpr(1 + EDGE_TOLERANCE)


class Terms(NamedTuple):
    """A row's loss is `weight * (total * conjugate + rest)`."""

    total: tl.tensor
    rest: tl.tensor
    weight: tl.tensor
    """NaN for a bad label."""
    equal: tl.tensor
    """What smoothing gives each class that is not masked."""
    count: tl.tensor
    """What the row counts for in a mean."""
    is_ignored: tl.tensor


@triton.jit
def shares_at(
    rows: Rows,
    scores: tl.tensor,
    columns: tl.tensor,
    equal: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
    smoothing: tl.tensor,
    form: tl.constexpr,
    mixes: tl.constexpr,
) -> tl.tensor:
    """Return each class's part in the label. `mixes` is False for a class index on its own."""
    if form == INDICES:
        label = tl.load(labels + rows.indices, rows.live, 0).to(tl.int32)
        shares = (columns == label).to(scores.dtype)
    else:
        shares = fetch(rows, labels, columns, 0)
    if form == LABEL_SETS:
        shares = tl.minimum(shares, 1.0)
    if mixes:
        kept = 1 - tl.full((), smoothing, scores.dtype)
        shares = kept * shares + tl.where(scores >= _MASKED_BELOW, equal, 0.0)
        if class_weight is not None:
            shares *= by_class(rows, class_weight, columns)
    return shares


@triton.jit
def label_terms(
    tile: Tile,
    labels: tl.tensor,
    class_weight: tl.tensor,
    smoothing: tl.tensor,
    ignore_index: tl.tensor,
    constant: tl.constexpr,
    form: tl.constexpr,
    mixes: tl.constexpr,
) -> Terms:
    """Return all that the loss takes from the labels."""
    rows, zeros = tile.rows, tl.zeros_like(tile.top)
    total, rest, weight, equal, count = zeros + 1, zeros, zeros + 1, zeros, zeros + 1
    if form == INDICES:
        label = tl.load(labels + rows.indices, rows.live, 0).to(tl.int64)
        is_good, is_ignored = (label >= 0) & (label < rows.size), _equals(label, ignore_index)
        label = tl.where(is_good, label, 0)
        if class_weight is not None:
            count = by_class(rows, class_weight, label)
    else:
        is_good, is_ignored = _check_rows(tile, labels, ignore_index, form)
    if form == INDICES and not mixes:
        weight = count
        rest = constant(rows, total, label) - (
            fetch_scores(rows, tile.scores, (), label) - tile.top
        )
    else:
        if mixes:
            equal = _equal_share(tile, tl.full((), smoothing, zeros.dtype))
            total = zeros
        for start in range(0, rows.size, rows.lanes.shape[1]):
            scores, columns = read(tile, start), start + rows.lanes
            shares = shares_at(
                rows, scores, columns, equal, labels, class_weight, smoothing, form, mixes
            )
            if len(tile.missing) > 0:
                shares = tl.where(fetch(rows, labels, columns, 0) == ignore_index, 0.0, shares)
            linear = tl.where(shares == 0, 0.0, shares * scores)
            rest += row_sum(constant(rows, shares, columns) - linear)
            if mixes:
                total += row_sum(shares)
    return Terms(total, rest, or_nan(is_good, weight), equal, count, is_ignored)


@triton.jit
def _equals(labels: tl.tensor, ignore_index: tl.tensor) -> tl.tensor:
    return tl.zeros(labels.shape, tl.int1) if ignore_index is None else labels == ignore_index


@triton.jit
def _check_rows(
    tile: Tile, labels: tl.tensor, ignore_index: tl.tensor, form: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Tell whether each row of labels is in range, and whether it is all `ignore_index`."""
    rows = tile.rows
    bad, ignored = tl.zeros(tile.top.shape, tl.int32), tl.zeros(tile.top.shape, tl.int32)
    for start in range(0, rows.size, rows.lanes.shape[1]):
        columns = start + rows.lanes
        shares = fetch(rows, labels, columns, 0)
        is_good = shares >= 0
        if form == LABEL_SETS:
            is_good = (is_good & (shares <= _HIGHEST)) | _equals(shares, ignore_index)
        bad += row_sum(tl.where(is_good, 0, 1))
        ignored += row_sum((_equals(shares, ignore_index) & (columns < rows.size)).to(tl.int32))
    return bad == 0, ignored == rows.size


@triton.jit
def _equal_share(tile: Tile, smoothing: tl.tensor) -> tl.tensor:
    equal = tl.zeros_like(tile.top)
    if smoothing > 0:
        present = tl.zeros(tile.top.shape, tl.int32)
        for start in range(0, tile.rows.size, tile.peaks.shape[1]):
            present += row_sum((read(tile, start) >= _MASKED_BELOW).to(tl.int32))
        equal = smoothing / present.to(equal.dtype)
    return equal
