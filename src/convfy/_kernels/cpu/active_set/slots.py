"""The settings and the scratch space of the active-set method. Each lane is a row.

A slot holds a decision: its code, its column, its weight and its risk. A column is the loss
encoding in spreads, less that of the first decision, which keeps what all share out of the sums.

A task brings two stages. `offer(tile, n_used)` writes the codes of its best decisions outside the
first `n_used` slots, best first, and their number. `load_column(tile, code, column, among)` writes the
column for a code, in the lanes where `among` is 1.
"""

from typing import Any, NamedTuple

from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.tile import TASK_SCRATCH, Tile

(
    SLOTS,
    MAY_GROW,
    MAX_CANDIDATES,
    CODE_LENGTH,
    MAX_STEPS,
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

N_CANDIDATES, N_USED, WEIGHT_ERROR = TASK_SCRATCH, TASK_SCRATCH + 1, TASK_SCRATCH + 2
"""Vectors of `Tile.row`: the number of candidates, the slots in use, and how far off weights may be."""

BLOCK = 3
"""The Hessian is made in squares of this many slots, which may reach past the last."""


class Slots(NamedTuple):
    """Pointers into `Tile.scratch`."""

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
    # [slot, code], [candidate, code], [slot, slot] and [slot, score]
    codes: Any
    candidates: Any
    matrix: Any
    columns: Any
    task: Any


def scratch_vectors(size: int, slots: int, candidates: int, code_length: int) -> int:
    """Return the room that `slots_of` takes, before the task's own."""
    room = slots + BLOCK
    return 3 * size + room * (7 + code_length + room + size) + candidates * code_length


@inlined
def slots_of(tile: Tile) -> Slots:
    size, room, code = tile.size, int(tile.settings[SLOTS]) + BLOCK, int(tile.settings[CODE_LENGTH])
    each = advance(tile.scratch, 3 * size)
    candidates = advance(each, room * (7 + code))
    matrix = advance(candidates, int(tile.settings[MAX_CANDIDATES]) * code)
    return Slots(
        room,
        tile.scratch,
        advance(tile.scratch, size),
        advance(tile.scratch, 2 * size),
        each,
        advance(each, room),
        advance(each, 2 * room),
        advance(each, 3 * room),
        advance(each, 4 * room),
        advance(each, 5 * room),
        advance(each, 6 * room),
        advance(each, 7 * room),
        candidates,
        matrix,
        advance(matrix, room * room),
        advance(matrix, room * (room + size)),
    )  # fmt: advance
