"""The one table of which solver and which kernels serve which task."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from importlib import import_module
from typing import NamedTuple

from convfy import tasks
from convfy._arrays.backend import Device
from convfy._kernels.base import Kernel
from convfy._kernels.compile_errors import unless_it_fails
from convfy._kernels.xla import XlaKernel
from convfy._problem import Problem
from convfy._solvers import hierarchy
from convfy._solvers.active_set.solver import GeneralSolver
from convfy._solvers.base import NoStrengthSolver, Solver
from convfy._solvers.defer import DeferSolver
from convfy._solvers.hamming import HammingSolver
from convfy._solvers.ndcg import NDCGSolver
from convfy._solvers.ordinal import OrdinalSolver
from convfy._solvers.reject import RejectSolver
from convfy._solvers.top_k import PrecisionSolver, TopKSolver
from convfy._solvers.zero_one import ZeroOneSolver
from convfy.entropies import Entropy, Shannon
from convfy.tasks._base import HostTask, built_in_base
from convfy.tasks._row_costs import RowTables


class Implementation(NamedTuple):
    """A task's solver, and its module in `_kernels.cpu` and in `_kernels.triton`.

    Modules are named and not imported, because Numba and Triton take a second to load.
    """

    solver: Callable[[Problem], Solver] = GeneralSolver
    cpu: str | None = None
    triton: str | None = None


TABLE: dict[type[tasks.Task] | None, Implementation] = {
    tasks.ZeroOne: Implementation(ZeroOneSolver, "zero_one", "zero_one"),
    tasks.Reject: Implementation(RejectSolver, "reject", "reject"),
    tasks.TopK: Implementation(TopKSolver, "top_k", "top_k"),
    tasks.Ordinal: Implementation(OrdinalSolver, "ordinal", "ordinal"),
    tasks.Hierarchy: Implementation(hierarchy.solver_for, "hierarchy.stages"),
    tasks.Defer: Implementation(DeferSolver, "defer"),
    tasks.Hamming: Implementation(HammingSolver, "hamming", "hamming"),
    tasks.PrecisionAtK: Implementation(PrecisionSolver, "precision"),
    tasks.NDCG: Implementation(NDCGSolver, "ndcg"),
    tasks.CostMatrix: Implementation(GeneralSolver, "cost_matrix", "cost_matrix"),
    RowTables: Implementation(GeneralSolver, "row_costs", "row_costs"),
    tasks.FBeta: Implementation(GeneralSolver, "f_beta"),
}


def implementation_of(task: tasks.Task) -> Implementation:
    """Return the task's row. A subclass that leaves the loss alone has its parent's."""
    return TABLE.get(built_in_base(type(task)), Implementation())


@lru_cache(maxsize=32)
def kernel_for(problem: Problem, device: Device, dtype: str) -> Kernel:
    """Return the kernel for scores of the float type named `dtype`.

    A compiled kernel is the array code with its hot calls replaced. Where a device has none, the
    array code serves.
    """
    if not 0 < problem.spread < math.inf:
        raise ValueError(f"the spread of {problem.task} must be above 0, got {problem.spread}")
    row = implementation_of(problem.task)
    solver = NoStrengthSolver(problem) if problem.strength == 0 else row.solver(problem)
    kernel: Kernel | None = None
    if device == "triton":
        check_triton(problem.task, problem.entropy)
        kernel = _triton_kernel(solver, row, probes=False)
    elif device == "cuda" and dtype != "float64" and _has_triton(problem.task, problem.entropy):
        build = partial(_triton_kernel, solver, row, probes=True)
        kernel = unless_it_fails((device, row, problem.size), build)
    elif device == "cpu" and row.cpu:
        build = partial(_cpu_kernel, solver, row.cpu, dtype)
        kernel = unless_it_fails((device, row, problem.size), build)
    elif device == "xla" and row.cpu:
        kernel = XlaKernel(solver, _kernel_on_cpu)
    elif row == Implementation() and _calls_back(problem, device):
        kernel = unless_it_fails("oracle", partial(_oracle_kernel, solver))
    return kernel or Kernel(solver)


def check_triton(task: tasks.Task, entropy: Entropy) -> None:
    """Raise ValueError for a loss that has no Triton kernel."""
    if not _has_triton(task, entropy):
        raise ValueError(
            "kernel='triton' serves 0-1 loss, rejection, top-k, ordinal and Hamming loss and "
            f"costs, with Shannon's entropy, got {task} with {entropy}"
        )


def _kernel_on_cpu(problem: Problem, dtype: str) -> Kernel:
    return kernel_for(problem, "cpu", dtype)


def _calls_back(problem: Problem, device: Device) -> bool:
    """Tell whether a user's task is solved by the kernel that calls its `best_decision`."""
    if device == "array" or problem.strength == 0:
        return False
    # Up to about this size, array code for the whole batch is faster than calls for a few rows.
    return isinstance(problem.task, HostTask) or (device == "cpu" and problem.size > 32)


def _has_triton(task: tasks.Task, entropy: Entropy) -> bool:
    return bool(implementation_of(task).triton) and entropy == Shannon()


def _cpu_kernel(solver: Solver, module: str, dtype: str) -> Kernel | None:
    from convfy._kernels.cpu.kernel import CpuKernel

    stages = import_module(f"convfy._kernels.cpu.{module}").stages_for
    return CpuKernel.build(solver, stages, dtype)


def _oracle_kernel(solver: Solver) -> Kernel | None:
    from convfy._kernels.cpu.oracle import OracleKernel

    return OracleKernel(solver) if OracleKernel.serves(solver.problem) else None


def _triton_kernel(solver: Solver, row: Implementation, probes: bool) -> Kernel | None:
    from convfy._kernels.triton.kernel import TritonKernel
    from convfy._kernels.triton.probe import PROBE_STRENGTH, Probe

    stages = import_module(f"convfy._kernels.triton.{row.triton}").stages_for
    if not probes:
        return TritonKernel.build(solver, stages)
    tried = TritonKernel.build(row.solver(replace(solver.problem, strength=PROBE_STRENGTH)), stages)
    return tried and TritonKernel.build(solver, stages, Probe(tried))
