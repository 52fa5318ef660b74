"""The Triton programs that all tasks share. A task's `Stages` are among their arguments.

`forward_pass` saves a few numbers for each row, from which `backward_pass` writes the gradient or
the mean. So no array of the scores' size lives between the two.
"""

import triton
import triton.language as tl

from convfy._kernels.triton.label_step import LABEL_SETS, label_terms, shares_at
from convfy._kernels.triton.levels import hidden_reaches
from convfy._kernels.triton.tile import (
    EQUAL,
    FACTOR,
    FOUND,
    IGNORED,
    TOP,
    UNSPECIALIZED,
    WEIGHT,
    Tile,
    fetch,
    fetch_scores,
    locate,
    open_tile,
    or_nan,
    put,
    read,
    row_sum,
)

_SUMS_AT_ONCE = tl.constexpr(2048)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "reduces"])
def forward_pass(
    scores: tl.tensor,
    values: tl.tensor,
    row_weights: tl.tensor,
    ignore_index: tl.tensor,
    search: tl.constexpr,
    has_level: tl.constexpr,
    constant: tl.constexpr,
    reduces: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
    smoothing: tl.float64,
    shifted: tl.constexpr,
    form: tl.constexpr,
    mixes: tl.constexpr,
    count: tl.int64,
    inner: tl.tensor,
    table: tl.tensor,
    saved: tl.tensor,
    strength: tl.float64,
    schedule: tl.tensor,
    score_scale: tl.tensor,
    size: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    record: tl.constexpr,
) -> None:
    """Write each row's record, and its loss or, without labels, its conjugate.

    With `reduces`, write this program's sums of the losses and of what they count for.
    """
    rows = locate(
        count, inner, table, saved, strength, schedule, score_scale, size, height, block, record
    )
    if form == LABEL_SETS and ignore_index is not None:
        tile = open_tile(rows, scores, (labels, ignore_index), True)
    else:
        tile = open_tile(rows, scores, (), form == LABEL_SETS)
    found, offset = search(tile)
    value, factor = _conjugate(tile, found, shifted, has_level, form == LABEL_SETS)
    value, weight = value + offset, tl.zeros_like(value) + 1
    counts = tl.zeros_like(value)
    if labels is not None:
        terms = label_terms(
            tile, labels, class_weight, smoothing, ignore_index, constant, form, mixes
        )
        value, factor, weight = terms.total * value + terms.rest, terms.total * factor, terms.weight
        if not mixes:
            value = tl.where(value < 0, 0.0, value)  # only rounding takes it there
        tl.store(rows.record + EQUAL, terms.equal, rows.live)
        tl.store(rows.record + IGNORED, terms.is_ignored.to(value.dtype), rows.live)
    if row_weights is not None:
        weight *= tl.load(row_weights + rows.indices, rows.live, 0)
    weight = or_nan(tile.top == tile.top, weight)
    tl.store(rows.record + TOP, tile.top, rows.live)
    for place in tl.static_range(3):
        tl.store(rows.record + FOUND + place, found[place], rows.live)
    tl.store(rows.record + FACTOR, factor, rows.live)
    tl.store(rows.record + WEIGHT, weight, rows.live)

    value *= weight
    if labels is not None:
        is_counted = rows.live & ~terms.is_ignored
        value, counts = tl.where(is_counted, value, 0.0), tl.where(is_counted, terms.count, 0.0)
    if reduces == 1:
        sums = values + 2 * tl.program_id(0).to(tl.int64)
        tl.store(sums, tl.sum(value))
        tl.store(sums + 1, tl.sum(counts))
    else:
        tl.store(values + rows.indices, value, rows.live)


@triton.jit
def _conjugate(
    tile: Tile,
    found: tl.tuple,
    shifted: tl.constexpr,
    has_level: tl.constexpr,
    is_cube: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return Shannon's conjugate of the shifted scores, and what turns `_odds` into the mean."""
    rows = tile.rows
    if has_level and not hidden_reaches(tile, 0.0, found[0]):
        total = row_sum(tl.exp(shifted(rows, tile.peaks, None, found)))
        total += tile.hidden_odds * tl.exp(shifted(rows, tile.hidden, None, found))
    else:
        sums = tl.zeros_like(tile.peaks)
        for start in range(0, rows.size, tile.peaks.shape[1]):
            scores = shifted(rows, read(tile, start), start + rows.lanes, found)
            sums += _softplus(scores) if is_cube else tl.exp(scores)
        total = row_sum(sums)
    if is_cube:
        conjugate, factor = total, tl.zeros_like(total) + 1
    else:
        conjugate, factor = tl.log(total), 1 / total
    return conjugate, factor


@triton.jit
def _softplus(scores: tl.tensor) -> tl.tensor:
    odds = tl.exp(-tl.abs(scores))
    # The second term is what rounding took from 1 + odds, which is all of it for a sure label.
    total = 1 + odds
    return tl.maximum(scores, 0.0) + (tl.log(total) + (odds - (total - 1)) / total)


@triton.jit
def _odds(scores: tl.tensor, is_cube: tl.constexpr) -> tl.tensor:
    return 1 / (1 + tl.exp(-scores)) if is_cube else tl.exp(scores)


@triton.jit(do_not_specialize=["programs", "scale_at", "averages"])
def reduce_loss(
    sums: tl.tensor,
    loss: tl.tensor,
    saved: tl.tensor,
    scale_at: tl.int64,
    programs: tl.tensor,
    averages: tl.tensor,
) -> None:
    """Reduce the programs' sums in a fixed order, and save the factor that the mean applies."""
    lanes = tl.arange(0, _SUMS_AT_ONCE).to(tl.int64)
    totals = tl.zeros((_SUMS_AT_ONCE,), sums.dtype.element_ty)
    counts, start = totals, tl.zeros_like(programs)
    while start < programs:
        places = start + lanes
        totals += tl.load(sums + 2 * places, places < programs, 0)
        counts += tl.load(sums + 2 * places + 1, places < programs, 0)
        start += _SUMS_AT_ONCE
    count = tl.sum(counts)
    divisor = tl.where((count != 0) & (averages == 1), count, 1.0)
    tl.store(loss, tl.sum(totals) / divisor)
    tl.store(saved + scale_at, 1 / divisor)


@triton.jit(do_not_specialize=[*UNSPECIALIZED, "upstream", "upstream_step", "is_reduced"])
def backward_pass(
    scores: tl.tensor,
    out: tl.tensor,
    upstream: tl.tensor,
    upstream_step: tl.tensor,
    is_reduced: tl.tensor,
    ignore_index: tl.tensor,
    labels: tl.tensor,
    class_weight: tl.tensor,
    smoothing: tl.float64,
    shifted: tl.constexpr,
    form: tl.constexpr,
    mixes: tl.constexpr,
    count: tl.int64,
    inner: tl.tensor,
    table: tl.tensor,
    saved: tl.tensor,
    strength: tl.float64,
    schedule: tl.tensor,
    score_scale: tl.tensor,
    size: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    record: tl.constexpr,
) -> None:
    """Write the gradient or, without labels, the mean. `out` may be the scores."""
    rows = locate(
        count, inner, table, saved, strength, schedule, score_scale, size, height, block, record
    )
    at, live = rows.record, rows.live
    top, factor = tl.load(at + TOP, live, 0), tl.load(at + FACTOR, live, 0)
    first, second = tl.load(at + FOUND, live, 0), tl.load(at + FOUND + 1, live, 0)
    found, weight = (first, second, tl.load(at + FOUND + 2, live, 0)), tl.load(at + WEIGHT, live, 0)
    if labels is not None:
        equal, is_ignored = tl.load(at + EQUAL, live, 0), tl.load(at + IGNORED, live, 0) > 0
    if upstream is not None:
        weight *= tl.load(upstream + rows.indices * upstream_step, live, 0).to(weight.dtype)
    if score_scale is not None:
        weight *= rows.score_scale[0]
    if is_reduced == 1:
        weight *= tl.load(saved + count * record)
    for start in range(0, size, block):
        columns = start + rows.lanes
        centred = fetch_scores(rows, scores, (), columns) - top
        result = factor * _odds(shifted(rows, centred, columns, found), form == LABEL_SETS)
        if labels is None:
            result *= weight
        else:
            result -= shares_at(
                rows, centred, columns, equal, labels, class_weight, smoothing, form, mixes
            )
            if form == LABEL_SETS and ignore_index is not None:
                result = tl.where(fetch(rows, labels, columns, 0) == ignore_index, 0.0, result)
            result = tl.where(is_ignored, 0.0, result * weight)
        put(rows, out, columns, result)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def write_logits(
    scores: tl.tensor,
    out: tl.tensor,
    nudge: tl.constexpr,
    search: tl.constexpr,
    has_level: tl.constexpr,
    shifted: tl.constexpr,
    priority: tl.constexpr,
    count: tl.int64,
    inner: tl.tensor,
    table: tl.tensor,
    saved: tl.tensor,
    strength: tl.float64,
    schedule: tl.tensor,
    score_scale: tl.tensor,
    size: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    record: tl.constexpr,
) -> None:
    """Write the logarithm of the mean, tilted by the task's priorities."""
    rows = locate(
        count, inner, table, saved, strength, schedule, score_scale, size, height, block, record
    )
    tile = open_tile(rows, scores, (), False)
    found, _ = search(tile)
    conjugate, top_probability = _conjugate(tile, found, shifted, has_level, False)
    conjugate = or_nan(tile.top == tile.top, conjugate)
    for start in range(0, size, block):
        centred, columns = read(tile, start), start + rows.lanes
        tilt = nudge * priority(rows, centred, found, top_probability)
        put(rows, out, columns, shifted(rows, centred, columns, found) + (tilt - conjugate))


@triton.jit(do_not_specialize=UNSPECIALIZED)
def write_decisions(
    scores: tl.tensor,
    decisions: tl.tensor,
    decide: tl.constexpr,
    form: tl.constexpr,
    count: tl.int64,
    inner: tl.tensor,
    table: tl.tensor,
    saved: tl.tensor,
    strength: tl.float64,
    schedule: tl.tensor,
    score_scale: tl.tensor,
    size: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    record: tl.constexpr,
) -> None:
    """Write each row's heaviest decision."""
    rows = locate(
        count, inner, table, saved, strength, schedule, score_scale, size, height, block, record
    )
    decide(open_tile(rows, scores, (), form == LABEL_SETS), decisions)
