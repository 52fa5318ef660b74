"""The settings and the scratch space of the active-set method. Each lane is a row.

A slot holds a decision: its code, which is the numbers that name it, its column, its weight and its
risk. A column is the loss encoding in spreads, less the first decision's, which keeps sums small.

A task brings two stages. `oracle(tile, n_used)` writes the codes of its best decisions outside the
first `n_used` slots, best first, and their number. `load_column(tile, code, column, among)` writes
the column for a code, in the lanes where `among` is 1.
"""

from typing import NamedTuple

from convfy._kernels.cpu.runtime.compiling import inlined
from convfy._kernels.cpu.runtime.fields import length_of, view_as
from convfy._kernels.cpu.runtime.memory import advance
from convfy._kernels.cpu.runtime.types import Vectors
from convfy._kernels.cpu.tile import Tile


class ActiveSetSettings(NamedTuple):
    """The first numbers of `Tile.settings`; the task's own follow. See `_solvers.limits`."""

    slots: float
    may_grow: float
    """1 if a row that fills its slots can be solved again with more."""
    max_candidates: float
    n_decisions: float
    code_length: float
    max_steps: float
    gap: float
    noise: float
    ridge: float
    pivot: float
    price_noise: float
    """The rounding of a whole risk. `noise` is that of a slot's, which is a difference."""
    epsilon: float
    tie: float
    accuracy: float = 0.0
    """In float32, the error that the mean may have. In float64 the gap alone decides."""


as_settings = view_as(ActiveSetSettings)
TASK_SETTINGS = length_of(ActiveSetSettings)

BLOCK = 3
"""The Hessian is made in squares of this many slots, which may reach past the last."""


class Slots(NamedTuple):
    """Pointers into `Tile.scratch`."""

    settings: ActiveSetSettings
    room: int
    """The number of slots with their padding, and so the stride of `matrix`."""
    # One vector for each score
    shifted: Vectors
    """The scores, shifted by the present weights."""
    shift: Vectors
    """What `step` adds to them, per unit of strength. Before that it holds the curvature."""
    first: Vectors
    """The first decision's loss encoding, which is subtracted from all `columns`."""
    # One for each slot
    weights: Vectors
    risks: Vectors
    present: Vectors
    """1 for a decision of the support or a candidate, and else 0."""
    free: Vectors
    """1 where Newton's step changes the weight."""
    direction: Vectors
    """Newton's step, without the weights' bounds."""
    step: Vectors
    """The step within those bounds."""
    line: Vectors
    """A row of `matrix` while it is updated; in the line search, each weight's longest step."""
    # [slot, code], [candidate, code], [slot, slot] and [slot, score]
    codes: Vectors
    candidates: Vectors
    matrix: Vectors
    columns: Vectors
    task: Vectors


def scratch_vectors(size: int, slots: int, candidates: int, code_length: int) -> int:
    """Return the room that `slots_of` takes, before the task's own."""
    room = slots + BLOCK
    return 3 * size + room * (7 + code_length + room + size) + candidates * code_length


@inlined
def slots_of(tile: Tile) -> Slots:
    settings = as_settings(tile.settings)
    size, room, code = tile.size, int(settings.slots) + BLOCK, int(settings.code_length)
    each = advance(tile.scratch, 3 * size)
    candidates = advance(each, room * (7 + code))
    matrix = advance(candidates, int(settings.max_candidates) * code)
    return Slots(
        settings, room, tile.scratch, advance(tile.scratch, size), advance(tile.scratch, 2 * size),
        each, advance(each, room), advance(each, 2 * room), advance(each, 3 * room),
        advance(each, 4 * room), advance(each, 5 * room), advance(each, 6 * room),
        advance(each, 7 * room), candidates, matrix, advance(matrix, room * room),
        advance(matrix, room * (room + size)),
    )  # fmt: skip
