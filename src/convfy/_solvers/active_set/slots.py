"""How much room the general solver gives each row. Most rows need only a few slots."""

from convfy._core.backends import Array, backend_of
from convfy._core.problem import Problem

# 32 MiB in float64 for each of the few (rows, slots, size) arrays that are alive at once.
_ELEMENTS_AT_ONCE = 2**22


def most_slots(problem: Problem) -> int:
    """Return room for an affinely independent support, and one slot for the decision to try."""
    return min(problem.task.count_decisions(problem.size) or problem.size + 1, problem.size + 1) + 1


def capacities(problem: Problem, like: Array) -> list[int]:
    """Return the rising numbers of slots at which rows are solved, until they fit."""
    backend, most, rows = backend_of(like), most_slots(problem), like.shape[0]
    slots, growth, smaller = 4, 2, []
    if backend.static_shapes:
        # Each capacity is one more loop to compile, which only a batch of many parts repays.
        slots, growth = 4 if most < 32 and backend.rows_per_step(rows) else 16, 8
    while 2 * slots <= most:
        smaller.append(slots)
        slots *= growth
    return [*smaller, most]


def rows_per_step(problem: Problem, slots: int, like: Array) -> int:
    """Like `rows_at_once`, for a loop that many rows of `like` leave early."""
    most = rows_at_once(problem, slots)
    return min(most, backend_of(like).rows_per_step(like.shape[0]) or most)


def rows_at_once(problem: Problem, slots: int) -> int:
    """Return how many rows to work on together, to bound the memory in use."""
    return max(1, _ELEMENTS_AT_ONCE // (slots * problem.size))
