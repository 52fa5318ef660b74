"""The table of which solver, and which CPU kernel, serves which task and entropy."""

import math
from functools import lru_cache
from typing import NamedTuple

from convfy.entropies import Entropy, Shannon, Squared
from convfy.problem import Problem
from convfy.solvers.base import Solver
from convfy.solvers.capped import PrecisionSolver, TopKSolver
from convfy.solvers.defer import DeferSolver
from convfy.solvers.general import GeneralSolver
from convfy.solvers.hamming import HammingSolver
from convfy.solvers.level import RejectSolver, ZeroOneSolver
from convfy.solvers.ordinal import OrdinalSolver
from convfy.solvers.plain import PlainSolver
from convfy.solvers.ranking import RankingSolver
from convfy.tasks import (
    NDCG,
    CostMatrix,
    Defer,
    FBeta,
    Hamming,
    Ordinal,
    PrecisionAtK,
    Reject,
    SingleLabelTask,
    Task,
    TopK,
    ZeroOne,
)
from convfy.tasks.row_costs import RowTables

__all__ = ["Solver", "solver_for"]


_SHANNON, _BOTH = (Shannon,), (Shannon, Squared)


class _Entry(NamedTuple):
    solver: type[Solver]
    kernel: str | None = None
    """A module of `convfy.kernels`."""
    entropies: tuple[type[Entropy], ...] = ()
    """Those that the kernel serves. Each solver serves all."""
    max_strength: float = math.inf


# Types match exactly: a subclass may be another loss, so it goes to the general solver.
_TABLE: dict[type[Task], _Entry] = {
    ZeroOne: _Entry(ZeroOneSolver, "level", _BOTH),
    Reject: _Entry(RejectSolver, "level", _BOTH),
    CostMatrix: _Entry(GeneralSolver, "dense", _BOTH),
    RowTables: _Entry(GeneralSolver, "dense", _BOTH),
    TopK: _Entry(TopKSolver, "classes", _SHANNON),
    # The kernel multiplies two factors of up to exp(strength).
    Ordinal: _Entry(OrdinalSolver, "classes", _SHANNON, max_strength=300),
    Hamming: _Entry(HammingSolver, "cube", _SHANNON),
    PrecisionAtK: _Entry(PrecisionSolver, "cube", _SHANNON),
    NDCG: _Entry(RankingSolver, "cube", _SHANNON),
    FBeta: _Entry(GeneralSolver, "f_beta", _SHANNON),
    Defer: _Entry(DeferSolver),
}


@lru_cache(maxsize=32)
def solver_for(problem: Problem, kernels: bool = True) -> Solver:
    """Return the best solver for `problem`. With `kernels=False` it runs array code alone."""
    problem.task.check_size(problem.size)
    if not 0 < problem.spread < math.inf:
        raise ValueError(f"the spread of {problem.task} must be above 0, got {problem.spread}")
    entry = _TABLE.get(type(problem.task), _Entry(GeneralSolver))
    if problem.strength == 0:
        is_softmax = entry.kernel and isinstance(problem.task, SingleLabelTask)
        entry = (
            _Entry(PlainSolver, "level", _BOTH)
            if is_softmax
            else entry._replace(solver=PlainSolver)
        )
    serves = type(problem.entropy) in entry.entropies and problem.strength <= entry.max_strength
    return entry.solver(problem, entry.kernel if kernels and serves else None)
