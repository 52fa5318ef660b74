"""The settings and the scratch space of the active-set method. Each lane is a row.

A slot holds a decision: its code, its column, its weight and its risk. A column is the loss
encoding in spreads, less that of the first decision, which keeps what all share out of the sums.

A task brings two stages. `offer(tile, height)` writes the codes of its best decisions outside the
first `height` slots, best first, and their number. `fetch(tile, code, column, among)` writes the
column for a code, in the lanes where `among` is 1.
"""

from typing import Any, NamedTuple

from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import skip
from convfy._kernels.cpu.tile import OWN, Tile

(
    SLOTS,
    MAY_GROW,
    MOST_OFFERS,
    CODE_LENGTH,
    MOST_STEPS,
    GAP,
    NOISE,
    RIDGE,
    PIVOT,
    ACCURACY,
    PRICE_NOISE,
    EPSILON,
    TIE,
    TASK_SETTINGS,
) = range(14)
"""The places in `Tile.settings`; see `stages.py`. The task's own follow."""

OFFERED, HEIGHT, WEIGHT_ERROR = OWN, OWN + 1, OWN + 2
"""Vectors of `Tile.row`: the number of offers, the slots in use, and how far off weights may be."""

BLOCK = 3
"""The Hessian is made in squares of this many slots, which may reach past the last."""


class Slots(NamedTuple):
    """Pointers into `Tile.spare`."""

    room: int
    # One vector for each score
    shifted: Any
    shift: Any
    first: Any
    # One for each slot
    weights: Any
    risks: Any
    present: Any
    """1 for a decision of the support or one that was just offered, and else 0."""
    free: Any
    """1 where Newton's step changes the weight."""
    direction: Any
    step: Any
    line: Any
    # [slot, code], [offer, code], [slot, slot] and [slot, score]
    codes: Any
    offers: Any
    matrix: Any
    columns: Any
    task: Any


def spare_vectors(size: int, slots: int, offers: int, code_length: int) -> int:
    """Return the room that `lay_out` takes, before the task's own."""
    room = slots + BLOCK
    return 3 * size + room * (7 + code_length + room + size) + offers * code_length


@inlined
def lay_out(tile: Tile) -> Slots:
    size, room, code = tile.size, int(tile.settings[SLOTS]) + BLOCK, int(tile.settings[CODE_LENGTH])
    each = skip(tile.spare, 3 * size)
    offers = skip(each, room * (7 + code))
    matrix = skip(offers, int(tile.settings[MOST_OFFERS]) * code)
    return Slots(
        room, tile.spare, skip(tile.spare, size), skip(tile.spare, 2 * size),
        each, skip(each, room), skip(each, 2 * room), skip(each, 3 * room),
        skip(each, 4 * room), skip(each, 5 * room), skip(each, 6 * room), skip(each, 7 * room),
        offers, matrix, skip(matrix, room * room), skip(matrix, room * (room + size)),
    )  # fmt: skip
