"""The one route of a request through a CPU kernel, until no row is left open.

A row is open if the kernel cannot vouch for its result. Its status says what takes it next:

    UNSOLVED    float64 tiles, with a surer method if there is one, and after those the array code
    OUT_OF_SLOTS     four times the slots, until every decision has one; or `LargeSupportSolver`
    TIED        the array code's way to break ties, from the kernel's mixture
    UNWRITTEN   the same kernel, with room of its own for the gradient

Every stage starts from the caller's scores, as floats, and may leave rows open in its turn. A
task's `dtype` is that of its results, and stays; that of its `effort` is the tiles', and rises.
"""

import numpy as np

from convfy._arrays.types import SameArray
from convfy._kernels.base import Kernel, centre
from convfy._kernels.cpu.compiled_task import Attempt, CompiledTask
from convfy._kernels.cpu.request import FLOAT32, Request, with_mixture_rows, with_rows
from convfy._kernels.cpu.tile import BAD_LABEL, OUT_OF_SLOTS, SOLVED, TIED, UNWRITTEN
from convfy._solvers.active_set.large_supports import LargeSupportSolver
from convfy._solvers.active_set.solver import Mixture
from convfy._solvers.base import Solver
from convfy.tasks._row_costs import RowCosts, read_row_costs


def solve(task: CompiledTask, request: Request) -> Attempt | None:
    """Return the results for every row, or None to leave the whole request to the array code.

    The array code serves where no program compiles, and names a bad label or cost.
    """
    if (costs := request.target.costs) is not None and _would_round(costs):
        task = task.in_float64()
    if (attempt := task.attempt(request)) is None:
        return None
    results, statuses, scale = attempt
    if statuses is None:
        return attempt
    if BAD_LABEL in statuses:
        return None
    put = with_mixture_rows if request.output == "mixture" else with_rows
    for status in np.unique(statuses[statuses != SOLVED]):
        rows = np.flatnonzero(statuses == status)
        parts = _next_stage(task, status, request.for_rows(rows, task.dtype))
        if request.with_gradient:
            parts[1] = parts[1] * (scale * request.score_scale)
        results = [put(result, rows, part) for result, part in zip(results, parts, strict=True)]
    return results, None, scale


def results_of(task: CompiledTask, request: Request) -> list[np.ndarray]:
    """Like `solve`, for a request of rows whose results the array code gives if no kernel does."""
    solved = solve(task, request)
    return solved[0] if solved else by_array_code(task.solver, request)


def mixtures(task: CompiledTask, request: Request) -> list[np.ndarray]:
    """Return what `Solver.search` finds for centred scores. Float32 could not tell a tie."""
    return results_of(task.in_float64(), request._replace(output="mixture"))


def _would_round(costs: RowCosts | np.ndarray) -> bool:
    """Tell whether float32 would change these costs per row, whose differences count."""
    return bool((costs.table if isinstance(costs, RowCosts) else costs).dtype != FLOAT32)


def _next_stage(task: CompiledTask, status: int, request: Request) -> list[np.ndarray]:
    problem = task.solver.problem
    if status == UNWRITTEN:
        return results_of(task, request)
    if status == TIED:
        return _with_ties_broken(task, request)
    if status == OUT_OF_SLOTS and LargeSupportSolver.serves(problem, task.stages.slots):
        to_float32 = task.dtype is FLOAT32 and request.output in ("loss", "mean")
        return by_array_code(LargeSupportSolver(problem, to_float32), request)
    if status == OUT_OF_SLOTS:
        return results_of(task.in_float64(more_room=4), request)
    retry = task.in_float64(is_retry=True)
    if task.effort.dtype is FLOAT32 or retry.stages.solve is not task.stages.solve:
        return results_of(retry, request)
    return by_array_code(task.solver, request)


@np.errstate(all="ignore")
def _with_ties_broken(task: CompiledTask, request: Request) -> list[SameArray]:
    solver, scores = _solver_for(task.solver, request), centre(task.solver, request.scores)[0]
    found = Mixture(*mixtures(task, request._replace(scores=scores)))
    if request.output == "logits":
        return [solver.logits(scores, found)]
    return [solver.break_ties(scores, found, solver.evaluate(scores, found)[1])]


@np.errstate(all="ignore")
def by_array_code(solver: Solver, request: Request) -> list[np.ndarray]:
    kernel, scores, target = Kernel(solver), request.scores, request.target
    if request.output == "loss":
        values, gradient = kernel.forward(scores, target, "none", request.with_gradient)
        return [values, gradient] if request.with_gradient else [values]
    if request.output == "mean":
        return list(kernel.mean(scores, target.costs))
    if request.output == "mixture":
        return list(_solver_for(solver, request).search(scores))
    methods = {
        "probabilities": kernel.probabilities,
        "logits": kernel.logits,
        "decision": kernel.decide,
    }
    return [methods[request.output](scores, target.costs)]


def _solver_for(solver: Solver, request: Request) -> Solver:
    costs = request.target.costs
    return solver if costs is None else solver.for_rows(read_row_costs(costs).table)
