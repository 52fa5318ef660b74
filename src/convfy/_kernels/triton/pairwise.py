"""The mixture of listed decisions, by pairwise Frank-Wolfe, which needs no linear algebra.

    min over weights in the simplex of  logsumexp(scores + strength * weights @ regrets)

A round computes every risk and puts a few into slots: the worst of the support, and the best of
all. Steps then move weight from the worst slot to the one that gains most. Each direction is made
conjugate to the last, without which ordered costs zigzag for thousands of steps. The next round
rebuilds the shifted scores from the weights, so its gap certifies them whatever the steps did.

Threads hand the shifted scores and the weights to each other through memory, hence the barriers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from convfy._kernels.triton.tile import (
    INF,
    RECORD,
    TOP,
    UNSPECIALIZED,
    Rows,
    any_row,
    fetch_scores,
    locate,
    open_tile,
    row_max,
    row_min,
    row_sum,
)

# Rounding builds up in the shifted scores, and stays within the tolerance for this many steps.
_STEPS_IN_A_ROUND = tl.constexpr(128)
# A random matrix of 100 classes at strength 1,000 takes 25,000, and a tree of 1,000 takes 9,000.
_MAX_STEPS = tl.constexpr(2**17)
_TINY = tl.constexpr(1e-30)


class Listed(NamedTuple):
    """Pointers for each row of a tile, as (height, 1)."""

    rows: Rows
    count: tl.tensor
    """The number of decisions."""
    regrets: tl.tensor
    shifted: tl.tensor
    direction: tl.tensor
    """The change of the shifted scores along the last step."""
    weights: tl.tensor
    risks: tl.tensor
    places: tl.tensor
    """0, 1, ... for the slots, as (1, slots)."""


@triton.jit(do_not_specialize=UNSPECIALIZED)
def solve(
    scores: tl.tensor,
    labels: tl.tensor,
    ignore_index: tl.tensor,
    regrets: tl.tensor,
    scratch: tl.tensor,
    gap_at_0: tl.float64,
    widest_gap: tl.float64,
    n_decisions: tl.constexpr,
    all_decisions: tl.constexpr,
    slots: tl.constexpr,
    is_per_row: tl.constexpr,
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
    """Write the shifted scores behind each row's record, and its weights first in `scratch`.

    Both are NaN for a row whose gap stays open. `table` holds `Regrets.least`. A row of `scratch`
    has room for two numbers for each decision and one for each class.
    """
    rows = locate(
        count, inner, table, saved, strength, schedule, score_scale, size, height, block, record
    )
    top = open_tile(rows, scores, (), False).top
    # Through memory, since Triton 3.6 fails to move its layout into the nested loops.
    tl.store(rows.record + TOP, top, rows.live)
    dtype: tl.constexpr = saved.dtype.element_ty
    own = tl.where(rows.live & is_per_row, rows.indices, 0)
    least, weights = table + own * size, scratch + rows.indices * (2 * n_decisions + size)
    at = Listed(
        rows,
        n_decisions,
        regrets + own * size * n_decisions,
        rows.record + RECORD,
        weights + 2 * n_decisions,
        weights,
        weights + n_decisions,
        tl.arange(0, slots)[None, :],
    )
    tolerance = tl.full((), gap_at_0, dtype) * (1 + rows.strength)
    tolerance = tl.minimum(tolerance, tl.full((), widest_gap, dtype))
    everyone = tl.arange(0, all_decisions)[None, :]
    exists = rows.live & (everyone < n_decisions)
    is_wanted = top == top
    if labels is not None:  # padding often has zero scores, which are the slowest
        is_wanted &= tl.load(labels + rows.indices, rows.live, 0) != ignore_index

    tl.store(at.weights + everyone, 0.0, exists)
    _price(at, _rebuild(at, scores, least))
    risks = tl.load(at.risks + everyone, exists, INF)
    tl.store(at.weights + everyone, (everyone == _first_best(-risks)).to(dtype), exists)
    peak = _rebuild(at, scores, least)
    worst, gap, steps, goes_on = row_min(risks), tl.zeros_like(peak), 0, is_wanted
    while any_row(goes_on):
        if n_decisions > slots:
            chosen, is_large = _choose(at, everyone)
            # Part of a large support is not worth solving exactly.
            goal = tl.maximum(_goal(tolerance, worst, steps) / 2, tl.where(is_large, gap / 64, 0.0))
        else:
            chosen, goal = at.places + 0 * own.to(tl.int32), _goal(tolerance, worst, steps) / 2
        steps += 1 + _descend(at, chosen, peak, goal, goes_on)
        mixture = tl.load(at.weights + everyone, exists, 0)
        tl.debug_barrier()
        tl.store(at.weights + everyone, mixture / row_sum(mixture), exists & goes_on)
        peak = _rebuild(at, scores, least)
        _price(at, peak)
        risks = tl.load(at.risks + everyone, exists, INF)
        risks = tl.where(risks == risks, risks, INF)
        worst = row_max(tl.where(mixture > 0, risks, -INF))
        gap = worst - row_min(risks)
        goes_on &= (gap > _goal(tolerance, worst, steps)) & (steps < _MAX_STEPS)

    is_open = rows.live & ~(is_wanted & (gap >= 0) & (gap <= tolerance))
    tl.debug_barrier()
    tl.store(at.weights + everyone, float("nan"), exists & is_open)
    tl.store(at.shifted, float("nan"), is_open)


@triton.jit
def _goal(tolerance: tl.tensor, risk: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Return the gap to reach. Small risks have finer rounding, so they start with less."""
    return tolerance * tl.minimum(2 * risk + (steps + 8) / 512, 1.0)


@triton.jit
def _first_best(values: tl.tensor) -> tl.tensor:
    """Return the first place of each row's largest value."""
    return tl.argmax(tl.where(values == values, values, -INF), 1, keep_dims=True).to(tl.int32)


@triton.jit
def _load(at: Listed, row: tl.tensor, columns: tl.tensor, other: tl.constexpr) -> tl.tensor:
    return tl.load(row + columns, at.rows.live & (columns < at.rows.size), other)


@triton.jit
def _regrets(at: Listed, decisions: tl.tensor, columns: tl.tensor, needs: tl.tensor) -> tl.tensor:
    """Return (height, slots, block) regrets, with zeros where a slot `needs` none."""
    starts = at.regrets + decisions * at.rows.size
    exists = needs[:, :, None] & (columns < at.rows.size)[:, None, :]
    return tl.load(starts[:, :, None] + columns[:, None, :], exists, 0)


@triton.jit
def _rebuild(at: Listed, scores: tl.tensor, least: tl.tensor) -> tl.tensor:
    """Write the shifted scores for the weights, and return the best."""
    rows = at.rows
    tl.debug_barrier()
    top = tl.load(rows.record + TOP, rows.live, 0)
    peak = tl.full(top.shape, -INF, top.dtype)
    for start in range(0, rows.size, rows.lanes.shape[1]):
        columns = start + rows.lanes
        shift = _load(at, least, columns, 0)
        for first in range(0, at.count, at.places.shape[1]):
            decisions = first + at.places
            weights = tl.load(at.weights + decisions, rows.live & (decisions < at.count), 0)
            if any_row(weights > 0):
                regrets = _regrets(at, decisions, columns, weights > 0)
                shift += tl.sum(weights[:, :, None] * regrets, 1)
        shifted = fetch_scores(rows, scores, (), columns) - top + rows.strength * shift
        tl.store(at.shifted + columns, shifted, rows.live & (columns < rows.size))
        peak = tl.maximum(peak, row_max(shifted))
    tl.debug_barrier()
    return peak


@triton.jit
def _risks(at: Listed, decisions: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the risks of (height, slots) decisions, and the sum of the odds."""
    rows, exists = at.rows, at.rows.live & (decisions < at.count)
    total = tl.zeros((peak.shape[0], rows.lanes.shape[1]), peak.dtype)
    sums = tl.zeros((peak.shape[0], decisions.shape[1], rows.lanes.shape[1]), peak.dtype)
    for start in range(0, rows.size, rows.lanes.shape[1]):
        odds = tl.exp(_load(at, at.shifted, start + rows.lanes, -INF) - peak)
        sums += odds[:, None, :] * _regrets(at, decisions, start + rows.lanes, exists)
        total += odds
    return tl.sum(sums, 2) / row_sum(total), row_sum(total)


@triton.jit
def _price(at: Listed, peak: tl.tensor) -> None:
    for first in range(0, at.count, at.places.shape[1]):
        decisions = first + at.places
        risks = _risks(at, decisions, peak)[0]
        tl.store(at.risks + decisions, risks, at.rows.live & (decisions < at.count))
    tl.debug_barrier()


@triton.jit
def _choose(at: Listed, everyone: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the decisions for the slots, and whether they leave out some of the support."""
    exists, slots = at.rows.live & (everyone < at.count), at.places.shape[1]
    risks = tl.load(at.risks + everyone, exists, INF)
    in_support = tl.load(at.weights + everyone, exists, 0) > 0
    support = row_sum(in_support.to(tl.int32))
    is_large = support > slots - slots // 4
    chosen = tl.zeros((support.shape[0], at.places.shape[1]), tl.int32)
    for place in range(at.places.shape[1]):
        # No risk is negative, so the support comes first.
        is_first = in_support & ~(is_large & (2 * place >= slots))
        pick = _first_best(tl.where(is_first, risks, -risks))
        chosen = tl.where(at.places == place, pick, chosen)
        risks, in_support = tl.where(everyone == pick, INF, risks), in_support & (everyone != pick)
    return chosen, is_large


@triton.jit
def _descend(
    at: Listed, chosen: tl.tensor, peak: tl.tensor, goal: tl.tensor, goes_on: tl.tensor
) -> tl.tensor:
    """Take steps among the chosen decisions until their gap is `goal`, and return how many."""
    rows, exists = at.rows, goes_on & (chosen < at.count)
    weights = tl.load(at.weights + chosen, exists, 0)
    last, steps = tl.zeros_like(weights), 0
    while any_row(goes_on):
        risks, total = _risks(at, chosen, peak)
        is_source = at.places == _first_best(tl.where(weights > 0, risks, -INF))
        leads = tl.where(exists, row_sum(tl.where(is_source, risks, 0.0)) - risks, 0.0)
        goes_on &= (row_max(leads) > goal) & (steps < _STEPS_IN_A_ROUND)
        if any_row(goes_on):
            source = at.regrets + _among(is_source & goes_on, chosen) * rows.size
            variances = _variances(at, chosen, source, leads, peak) / total
            moves = _safe_move(rows, leads, variances, 2.0, _among(is_source, weights))
            gains = moves * (leads - variances * rows.strength * moves / 2)
            is_sink = at.places == _first_best(tl.where(leads > 0, gains, -INF))
            sink = at.regrets + _among(is_sink & goes_on, chosen) * rows.size
            pair = is_sink.to(peak.dtype) - is_source.to(peak.dtype)
            lead, variance = _among(is_sink, leads), _among(is_sink, variances)

            is_begun = row_sum(tl.abs(last)) > 0
            cross, square = _moments(at, source, sink, lead, row_sum(last * leads), peak, is_begun)
            blend = tl.where(is_begun & (square > _TINY), -cross / square, 0.0)
            mixed = pair + blend * last
            is_sound = (row_sum(mixed * leads) > 0) & (row_min(_room(weights, mixed)) > 0)
            # What is left of a direction that nearly repeats the last is rounding.
            blend = tl.where(is_sound & (row_sum(tl.abs(mixed)) > 1 / 8), blend, 0.0)
            last = tl.where(goes_on, pair + blend * last, 0.0)
            # The difference of two variances is good to about 12 bits.
            variance = tl.maximum(variance + blend * cross / total, variance / 4096)

            room = _room(weights, last)
            reach, most = row_sum(tl.abs(last)), row_min(room)
            move = _safe_move(rows, row_sum(last * leads), variance, reach, most)
            move = tl.where(goes_on, move, 0.0)
            weights = tl.where(room <= move, 0.0, weights + move * last)
            last = tl.where(move < most, last, 0.0)
            peak = _advance(at, source, sink, blend, rows.strength * move)
            steps += 1
    tl.debug_barrier()
    tl.store(at.weights + chosen, weights, exists)
    tl.debug_barrier()
    return steps


@triton.jit
def _among(is_one: tl.tensor, values: tl.tensor) -> tl.tensor:
    return row_sum(tl.where(is_one, values, 0))


@triton.jit
def _room(weights: tl.tensor, direction: tl.tensor) -> tl.tensor:
    """Return how far each weight can go before it is 0."""
    return tl.where(direction < 0, weights / -direction, INF)


@triton.jit
def _safe_move(
    rows: Rows, lead: tl.tensor, variance: tl.tensor, reach: tl.tensor, room: tl.tensor
) -> tl.tensor:
    """Return Newton's step, shortened so that it cannot overshoot.

    Along a direction whose entries span `reach`, the variance grows no faster than
    exp(reach * distance). So the slope stays negative up to log(1 + reach * Newton's) / reach.
    """
    newton = reach * lead / (variance + _TINY)
    distance = tl.where(newton < 1, 2 * newton / (2 + newton), tl.log(1 + newton)) / reach
    return tl.where(lead > 0, tl.minimum(distance / rows.strength, room), 0.0)


@triton.jit
def _variances(
    at: Listed, chosen: tl.tensor, source: tl.tensor, leads: tl.tensor, peak: tl.tensor
) -> tl.tensor:
    """Return the variance of each slot's regrets less the source's, times the sum of the odds."""
    rows = at.rows
    sums = tl.zeros((peak.shape[0], chosen.shape[1], rows.lanes.shape[1]), peak.dtype)
    for start in range(0, rows.size, rows.lanes.shape[1]):
        columns = start + rows.lanes
        odds = tl.exp(_load(at, at.shifted, columns, -INF) - peak)
        edges = _regrets(at, chosen, columns, leads > 0) + leads[:, :, None]
        edges -= _load(at, source, columns, 0)[:, None, :]
        sums += odds[:, None, :] * edges * edges
    return tl.sum(sums, 2)


@triton.jit
def _moments(
    at: Listed,
    source: tl.tensor,
    sink: tl.tensor,
    lead: tl.tensor,
    last_lead: tl.tensor,
    peak: tl.tensor,
    is_begun: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the last direction's covariance with the pair's and its variance; see `_variances`."""
    cross = tl.zeros((peak.shape[0], at.rows.lanes.shape[1]), peak.dtype)
    square = cross
    for start in range(0, at.rows.size, at.rows.lanes.shape[1]):
        columns = start + at.rows.lanes
        odds = tl.exp(_load(at, at.shifted, columns, -INF) - peak)
        last = tl.where(is_begun, _load(at, at.direction, columns, 0) + last_lead, 0.0)
        cross += odds * last * (_load(at, sink, columns, 0) - _load(at, source, columns, 0) + lead)
        square += odds * last * last
    return row_sum(cross), row_sum(square)


@triton.jit
def _advance(
    at: Listed, source: tl.tensor, sink: tl.tensor, blend: tl.tensor, distance: tl.tensor
) -> tl.tensor:
    """Move the shifted scores along the new direction, and return the best."""
    rows = at.rows
    peaks = tl.full((blend.shape[0], rows.lanes.shape[1]), -INF, blend.dtype)
    for start in range(0, rows.size, rows.lanes.shape[1]):
        columns = start + rows.lanes
        direction = _load(at, sink, columns, 0) - _load(at, source, columns, 0)
        direction += tl.where(blend == 0, 0.0, blend * _load(at, at.direction, columns, 0))
        shifted = _load(at, at.shifted, columns, -INF) + distance * direction
        tl.debug_barrier()
        tl.store(at.direction + columns, direction, rows.live & (columns < rows.size))
        tl.store(at.shifted + columns, shifted, rows.live & (columns < rows.size))
        peaks = tl.maximum(peaks, shifted)
    tl.debug_barrier()
    return row_max(peaks)
