"""The one table of which solver and which kernels serve which task."""

import math
from functools import lru_cache, partial
from importlib import import_module
from typing import Literal, NamedTuple, TypeAlias

from convfy import tasks
from convfy._core.problem import Problem
from convfy._kernels.array import ArrayKernel
from convfy._kernels.compile_errors import unless_it_fails
from convfy._solvers.active_set.solver import GeneralSolver
from convfy._solvers.base import Solver
from convfy._solvers.defer import DeferSolver
from convfy._solvers.hamming import HammingSolver
from convfy._solvers.ndcg import NDCGSolver
from convfy._solvers.no_strength import NoStrengthSolver
from convfy._solvers.ordinal import OrdinalSolver
from convfy._solvers.precision import PrecisionSolver
from convfy._solvers.reject import RejectSolver
from convfy._solvers.top_k import TopKSolver
from convfy._solvers.zero_one import ZeroOneSolver
from convfy.tasks.row_costs import RowTables

Device: TypeAlias = Literal["array", "cpu", "triton"]
"""Where a kernel runs. Array code runs wherever its arrays are."""


class Row(NamedTuple):
    """A task's solver, and its module in `_kernels.cpu` and in `_kernels.triton`.

    Modules are named and not imported, because Numba and Triton take a second to load.
    """

    solver: type[Solver]
    cpu: str | None = None
    triton: str | None = None


# Types match exactly: a subclass may be another loss, so it goes to the general solver.
TABLE: dict[type[tasks.Task], Row] = {
    tasks.ZeroOne: Row(ZeroOneSolver, "zero_one", "zero_one"),
    tasks.Reject: Row(RejectSolver, "reject"),
    tasks.TopK: Row(TopKSolver, "top_k"),
    tasks.Ordinal: Row(OrdinalSolver, "ordinal"),
    tasks.Defer: Row(DeferSolver, "defer"),
    tasks.Hamming: Row(HammingSolver, "hamming"),
    tasks.PrecisionAtK: Row(PrecisionSolver, "precision"),
    tasks.NDCG: Row(NDCGSolver, "ndcg"),
    tasks.CostMatrix: Row(GeneralSolver, "cost_matrix"),
    RowTables: Row(GeneralSolver, "row_costs"),
    tasks.FBeta: Row(GeneralSolver, "f_beta"),
}


@lru_cache(maxsize=32)
def kernel_for(problem: Problem, device: Device, dtype: str) -> ArrayKernel:
    """Return the kernel for scores of the float type named `dtype`.

    A compiled kernel is the array code with its hot calls replaced. Where the CPU has none, the
    array code serves.
    """
    problem.task.check_size(problem.size)
    if not 0 < problem.spread < math.inf:
        raise ValueError(f"the spread of {problem.task} must be above 0, got {problem.spread}")
    row = TABLE.get(type(problem.task), Row(GeneralSolver))
    solver = NoStrengthSolver(problem) if problem.strength == 0 else row.solver(problem)
    kernel: ArrayKernel | None = None
    if device == "triton":
        module = row.triton and import_module(f"convfy._kernels.triton.{row.triton}")
        if not module or (kernel := module.kernel_for(solver)) is None:
            raise ValueError(
                f"kernel='triton' serves 0-1 loss with Shannon's entropy, got {problem.task} "
                f"with {problem.entropy}"
            )
    elif device == "cpu" and row.cpu:
        kernel = unless_it_fails(partial(_cpu_kernel, solver, row.cpu, dtype))
    return kernel or ArrayKernel(solver)


def _cpu_kernel(solver: Solver, module: str, dtype: str) -> ArrayKernel | None:
    from convfy._kernels.cpu.kernel import CpuKernel

    stages = import_module(f"convfy._kernels.cpu.{module}").stages_for
    return CpuKernel.build(solver, stages, dtype)
