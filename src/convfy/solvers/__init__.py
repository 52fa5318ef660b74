"""The table of which solver, and which CPU kernel, serves which task and entropy."""

from functools import lru_cache
from typing import NamedTuple

from convfy.entropies import Shannon, Squared
from convfy.problem import Problem
from convfy.solvers.base import Solver
from convfy.solvers.general import GeneralSolver
from convfy.solvers.level import RejectSolver, ZeroOneSolver
from convfy.solvers.plain import PlainSolver
from convfy.tasks import CostMatrix, Reject, Task, ZeroOne

__all__ = ["Solver", "solver_for"]


class _Entry(NamedTuple):
    solver: type[Solver]
    kernel: str | None = None
    """The module of `convfy.kernels` that serves the built-in entropies."""


# Types match exactly: a subclass may be another loss, so it goes to the general solver.
_TABLE: dict[type[Task], _Entry] = {
    ZeroOne: _Entry(ZeroOneSolver, "level"),
    Reject: _Entry(RejectSolver, "level"),
    CostMatrix: _Entry(GeneralSolver, "dense"),
}


@lru_cache(maxsize=32)
def solver_for(problem: Problem, kernels: bool = True) -> Solver:
    """Return the best solver for `problem`. With `kernels=False` it runs array code alone."""
    problem.task.check_size(problem.size)
    solver, kernel = _TABLE.get(type(problem.task), _Entry(GeneralSolver))
    if problem.strength == 0:
        solver, kernel = PlainSolver, kernel and "level"
    if not kernels or kernel is None or type(problem.entropy) not in (Shannon, Squared):
        return solver(problem)
    return solver(problem, kernel)
