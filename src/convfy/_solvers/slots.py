"""The slots in which the active-set method keeps each row's decisions, and products over them."""

from typing import Any

from convfy._arrays import backend_of, cast, dot, matmul, namespace
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers import limits

# 32 MiB in float64 for each of the few (rows, slots, size) arrays that are alive at once.
_ELEMENTS_AT_ONCE = 2**22


def max_slots(problem: Problem) -> int:
    """Return room for an affinely independent support, and one slot for the decision to try."""
    return min(problem.task.count_decisions(problem.size) or problem.size + 1, problem.size + 1) + 1


def capacities(problem: Problem, like: Array) -> list[int]:
    """Return the rising numbers of slots at which rows are solved, until they fit."""
    backend, most, rows = backend_of(like), max_slots(problem), like.shape[0]
    slots, growth, smaller = 4, 2, []
    if backend.compiles_slowly:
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


def encode(problem: Problem, decisions: Array, like: Array) -> tuple[Array, Array]:
    """Return the loss encodings and offsets of decisions, in spreads and in the type of `like`."""
    task, size = problem.task, problem.size
    columns = cast(task.loss_encoding(decisions, size), like.dtype) / problem.spread
    offsets = namespace(like).zeros_like(columns[..., 0]) + task.decision_offset(decisions, size)
    return columns, cast(offsets, like.dtype) / problem.spread


def combine(weights: Array, columns: Array) -> Array:
    """Return each row's weighted sum of its slots."""
    return matmul(weights[:, None, :], columns)[:, 0]


def inner_products(columns: Array, mean: Array) -> Array:
    """Return the inner product of each slot with its row's mean."""
    return matmul(columns, mean[:, :, None])[..., 0]


def gram(left: Array, right: Array) -> Array:
    """Return the inner products of all pairs of slots, for each row."""
    if backend_of(left).static_shapes and left.shape[1] <= 4:  # XLA is slow on tiny products
        return dot(left[:, :, None], right[:, None])
    return matmul(left, namespace(right).matrix_transpose(right))


def tolerances_for(problem: Problem, like: Array) -> limits.Tolerances:
    """Return the tolerances for the float type of `like`."""
    xp = namespace(like)
    minimum: Any = xp.minimum if problem.is_scheduled else min
    return limits.tolerances(problem.strength, float(xp.finfo(like.dtype).eps), minimum)
