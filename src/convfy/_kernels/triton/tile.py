"""The rows that one Triton program works on, which it reads a block of classes at a time.

A number for each row has the shape (height, 1), and a block has the shape (height, block). Few
classes give a tall tile of one block, which stays in registers. Many give one row of many blocks.
"""

from typing import NamedTuple

import triton
import triton.language as tl

INF = tl.constexpr(float("inf"))
# A running maximum starts here and not at -INF, whose distance from a masked score is NaN.
_VERY_LOW = tl.constexpr(-3e38)

# The record that the forward pass saves for each row. FOUND has room for three numbers.
TOP, FOUND, FACTOR, EQUAL, WEIGHT, IGNORED, RECORD = map(tl.constexpr, (0, 1, 4, 5, 6, 7, 8))

UNSPECIALIZED = ("count", "ignore_index", "class_weight", "schedule")
"""Arguments for which Triton must not compile variants, by their value or their alignment."""


class Rows(NamedTuple):
    """Where a program's rows lie, and what their task is given."""

    indices: tl.tensor
    live: tl.tensor
    """False past the end of the batch."""
    starts: tl.tensor
    """The offset of each row in an array that is laid out like the scores."""
    step: tl.tensor
    """The distance between two classes there."""
    size: tl.tensor
    lanes: tl.tensor
    """The columns of the first block, as (1, block)."""
    table: tl.tensor
    """A pointer to the task's numbers."""
    record: tl.tensor
    """A pointer to each row's record."""
    strength: tl.tensor
    """A scalar of the type in which the kernel computes."""
    score_scale: tl.tuple
    """Empty, or the scalar by which scores are multiplied as they are read."""


class Tile(NamedTuple):
    """Rows with their scores. Every score that a task sees has `top` subtracted."""

    rows: Rows
    scores: tl.tensor
    missing: tl.tuple
    """Empty, or the labels and the value that marks a missing one, whose score reads as masked."""
    top: tl.tensor
    """NaN for a row that has no loss, which spreads to all that is computed from it."""
    peaks: tl.tensor
    """The best score in each lane. For a row of one block these are all its scores."""
    hidden: tl.tensor
    """The best score that is not among the peaks."""
    hidden_odds: tl.tensor
    """The sum of the odds of all scores that are not among the peaks, relative to `hidden`."""


@triton.jit
def locate(
    count: tl.tensor,
    inner: tl.tensor,
    table: tl.tensor,
    saved: tl.tensor,
    strength: tl.tensor,
    schedule: tl.tensor,
    score_scale: tl.tensor,
    size: tl.constexpr,
    height: tl.constexpr,
    block: tl.constexpr,
    record: tl.constexpr,
) -> Rows:
    """Return this program's rows. `inner` is L for (N, C, L) scores, and else None."""
    program, down = tl.program_id(0).to(tl.int64), tl.arange(0, height)[:, None]
    if inner is None:
        indices = program * height + down
        live, starts, step = indices < count, indices * size, 1
    else:
        # A tile stays within one index of N, so that the compiler sees its rows lie side by side.
        tiles = (inner - 1) // height + 1
        plane, within = program // tiles, program % tiles * height + down
        indices, live = plane * inner + within, within < inner
        starts, step = plane * size * inner + within, inner.to(tl.int64)
    if schedule is None:
        value = tl.full((), strength, saved.dtype.element_ty)
    else:
        value = tl.load(schedule).to(saved.dtype.element_ty)
    scale = () if score_scale is None else (tl.load(score_scale).to(saved.dtype.element_ty),)
    lanes, records = tl.arange(0, block)[None, :], saved + indices * record
    return Rows(indices, live, starts, step, size, lanes, table, records, value, scale)


@triton.jit
def fetch(rows: Rows, array: tl.tensor, columns: tl.tensor, other: tl.constexpr) -> tl.tensor:
    """Read from an array that is laid out like the scores, with `other` past its edges."""
    exists = rows.live & (columns < rows.size)
    values = tl.load(array + rows.starts + columns * rows.step, exists, other)
    return values.to(rows.strength.dtype)


@triton.jit
def put(rows: Rows, array: tl.tensor, columns: tl.tensor, values: tl.tensor) -> None:
    """Write to an array that is laid out like the scores."""
    exists = rows.live & (columns < rows.size)
    tl.store(array + rows.starts + columns * rows.step, values.to(array.dtype.element_ty), exists)


@triton.jit
def by_class(rows: Rows, numbers: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Read from a list with one number for each class."""
    return tl.load(numbers + columns, columns < rows.size, 0).to(rows.strength.dtype)


@triton.jit
def fetch_scores(rows: Rows, scores: tl.tensor, missing: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """Read scores, scaled but not centred; see `Tile.missing`."""
    block = fetch(rows, scores, columns, -INF)
    if len(rows.score_scale) > 0:
        # The selection keeps the product from being fused with the subtraction of the top score,
        # which would then not come out as exactly 0.
        block = tl.where(rows.live, block * rows.score_scale[0], -INF)
    if len(missing) > 0:
        block = tl.where(fetch(rows, missing[0], columns, 0) == missing[1], -INF, block)
    return block


@triton.jit
def open_tile(rows: Rows, scores: tl.tensor, missing: tl.tuple, is_cube: tl.constexpr) -> Tile:
    """Take the first pass over the scores."""
    peaks = fetch_scores(rows, scores, missing, rows.lanes)
    seconds, odds = tl.full(peaks.shape, _VERY_LOW, peaks.dtype), tl.zeros_like(peaks)
    for start in range(rows.lanes.shape[1], rows.size, rows.lanes.shape[1]):
        block = fetch_scores(rows, scores, missing, start + rows.lanes)
        # An online softmax of what the peaks leave over, relative to each lane's second best.
        lower = tl.minimum(peaks, block)
        ratio = tl.exp(-tl.abs(lower - seconds))
        odds = tl.where(lower > seconds, odds * ratio + 1, odds + ratio)
        seconds = tl.maximum(seconds, lower)
        peaks = tl.maximum(peaks, block, propagate_nan=tl.PropagateNan.ALL)
    top = row_max(tl.where(peaks < INF, peaks, INF))
    if is_cube:
        top = tl.where(top < INF, 0.0, top)
    strength = tl.zeros_like(top) + rows.strength  # one on the device has not been checked
    top = or_nan(rows.live & (tl.abs(top) < INF) & (strength >= 0) & (strength < INF), top)
    hidden, hidden_odds = tl.zeros_like(top) - INF, tl.zeros_like(top)
    if rows.size > rows.lanes.shape[1]:
        hidden = row_max(seconds)
        hidden_odds = row_sum(odds * tl.exp(seconds - hidden))
    return Tile(rows, scores, missing, top, peaks - top, hidden - top, hidden_odds)


@triton.jit
def read(tile: Tile, start: tl.tensor) -> tl.tensor:
    """Return the block of scores that begins at the column `start`."""
    scores = tile.peaks
    if tile.rows.size > tile.peaks.shape[1]:
        scores = (
            fetch_scores(tile.rows, tile.scores, tile.missing, start + tile.rows.lanes) - tile.top
        )
    return scores


@triton.jit
def or_nan(holds: tl.tensor, values: tl.tensor) -> tl.tensor:
    """Return `values` where `holds`, and NaN elsewhere."""
    return tl.where(holds, values, float("nan"))


@triton.jit
def row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def row_max(values: tl.tensor) -> tl.tensor:
    return tl.max(values, 1, keep_dims=True)


@triton.jit
def row_min(values: tl.tensor) -> tl.tensor:
    return tl.min(values, 1, keep_dims=True)


@triton.jit
def any_row(holds: tl.tensor) -> tl.tensor:
    """Tell whether any entry is set. The rows of a tile leave a loop together."""
    return tl.max(holds.to(tl.int32)) > 0


@triton.jit
def raised_peak(peak: tl.tensor, scores: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Take a block into a running sum of odds, which are relative to the best score so far.

    Returns that score, the factor for the sums so far, and the block's odds.
    """
    raised = tl.maximum(peak, row_max(scores))
    origin = tl.where(raised == -INF, 0.0, raised)
    return raised, tl.exp(peak - origin), tl.exp(scores - origin)


@triton.jit
def epsilon(like: tl.tensor) -> tl.tensor:
    """Return the machine epsilon of a float type."""
    return tl.full((), 0.5**like.dtype.fp_mantissa_width, like.dtype)
