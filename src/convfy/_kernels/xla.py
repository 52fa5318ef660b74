"""The kernel for JAX. On a CPU its hot calls run the same compiled kernels as NumPy and torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from convfy._arrays import as_integers, backend_of
from convfy._arrays.types import Array, SameArray
from convfy._kernels.base import Kernel, Reader, Solved, Step
from convfy._kernels.compile_errors import unless_it_fails
from convfy._kernels.target import Reduction, Target
from convfy._problem import Problem, decision_shape
from convfy._solvers.base import Solver
from convfy.tasks import SingleLabelTask
from convfy.tasks._row_costs import RowCosts
from convfy.tasks._single_label import read_indices

CpuKernelFor: TypeAlias = Callable[[Problem, str], Kernel]
"""Gives the kernel for NumPy arrays of the float type that has this name."""
_Output: TypeAlias = Literal["loss", "mean", "probabilities", "decision"]
_READERS: dict[_Output, Reader] = {
    "mean": Solved.conjugate_and_mean,
    "probabilities": Solved.probabilities,
    "decision": Solved.heaviest,
}
_OUTPUTS = {reader: output for output, reader in _READERS.items()}


@dataclass(frozen=True)
class XlaKernel(Kernel):
    cpu_kernel_for: CpuKernelFor | None = field(default=None, repr=False)
    """None always runs the array code."""
    strength: SameArray = None
    """A scalar above 0 that replaces the solver's strength, so that a schedule compiles once."""

    def forward(
        self, scores: SameArray, target: Target, reduction: Reduction, with_grad: bool
    ) -> tuple[SameArray, SameArray]:
        """For plain class indices one call gives the loss and its gradient, which saves passes."""
        labels, task = target.labels, self.problem.task
        options = target.costs, target.ignore_index, target.class_weight
        is_plain = all(it is None for it in options) and not target.smoothing
        is_served = self.cpu_kernel_for and isinstance(task, SingleLabelTask) and labels.ndim == 1
        if not (is_served and is_plain and reduction == "none" and scores.ndim == 2):
            return super().forward(scores, target, reduction, with_grad)
        backend, table = backend_of(scores), self.problem.table(scores)
        classes, is_bad = read_indices("labels", labels, self.problem.size)
        found = self._call("loss", scores, table, as_integers(classes))
        losses, gradients = backend.with_derivatives(self._gradient_hvp, table, scores, *found)
        weights = backend.xp.where(is_bad, np.nan, backend.xp.ones_like(losses))
        return weights * losses, weights[:, None] * gradients if with_grad else None

    def _gradient_hvp(self, table: Array, scores: Array, gradients: Array, vector: Array) -> Array:
        return self.scaled(self.hvp(scores, vector))

    def _read(self, reader: Reader, scores: Array, table: Array, *more: Array) -> tuple[Array, ...]:
        if self.cpu_kernel_for and reader in _OUTPUTS:
            return self._call(_OUTPUTS[reader], scores, table)
        return super()._read(reader, scores, table, *more)

    def _call(self, output: _Output, scores: Array, *arrays: Array) -> tuple[Array, ...]:
        assert self.cpu_kernel_for is not None
        backend, is_scheduled = backend_of(scores), self.strength is not None
        score_scale = self.score_scale if output == "loss" else 1.0
        job = _Job(output, self.solver, is_scheduled, score_scale, self.cpu_kernel_for)
        strength: SameArray = self.strength if is_scheduled else np.float32(0)
        return tuple(backend.call_by_rows(job, strength, scores, *arrays))

    def _run(self, step: Step, table: Array, *arrays: Array) -> tuple[Array, ...]:
        if self.strength is None:
            return super()._run(step, table, *arrays)
        return super()._run(_AtStrength(step), table, self.strength, *arrays)

    def _solver_for(self, table: Array) -> Solver:
        solver = super()._solver_for(table)
        return solver if self.strength is None else _with_strength(solver, self.strength)


def _with_strength(solver: Solver, strength: SameArray) -> Solver:
    return replace(solver, problem=replace(solver.problem, strength=strength))


@dataclass(frozen=True)
class _AtStrength:
    """A step whose first array is the strength."""

    step: Step

    def __call__(self, solver: Solver, strength: Array, *arrays: Array) -> tuple[Array, ...]:
        return self.step(_with_strength(solver, strength), *arrays)


@dataclass(frozen=True)
class _Job:
    """A `RowFunction` of the strength, the scores, their table and, for "loss", the classes."""

    output: _Output
    solver: Solver
    is_scheduled: bool
    score_scale: float
    cpu_kernel_for: CpuKernelFor = field(repr=False)

    def __call__(self, strength: Array, *arrays: Array) -> tuple[Array, ...]:
        kernel = XlaKernel(self.solver, None, strength if self.is_scheduled else None)
        if self.output != "loss":
            return kernel._read(_READERS[self.output], *arrays)
        scores, _, classes = arrays
        kernel = replace(kernel, score_scale=self.score_scale)
        return kernel.forward(scores, Target(classes), "none", True)

    def result_rows(self, dtype: Any) -> list[tuple[tuple[int, ...], Any]]:
        problem = self.solver.problem
        if self.output == "decision":
            return [(decision_shape(problem.task, problem.size), np.int64)]
        by_class = [((problem.size,), dtype)] * (2 if self.output == "probabilities" else 1)
        return [((), dtype), *by_class]

    def runs_on_host(self, dtype: Any) -> bool:
        from convfy._arrays.xla_ffi import registered_target

        has_kernel = type(self.cpu_kernel_for(self.solver.problem, dtype.name)) is not Kernel
        return has_kernel and unless_it_fails("custom call", registered_target) is not None

    @np.errstate(all="ignore")
    def on_host(self, given: list[np.ndarray], results: list[np.ndarray]) -> None:
        strength, scores, table, *classes = given
        problem = self.solver.problem
        if self.is_scheduled:
            problem = replace(problem, strength=float(strength))
        kernel = self.cpu_kernel_for(problem, scores.dtype.name)
        costs = RowCosts(table, np.ones(len(table), table.dtype)) if table.size else None
        found: Sequence[np.ndarray]
        if self.output == "loss":
            kernel = replace(kernel, score_scale=self.score_scale)
            results[1][...] = scores  # the gradient can then be made in XLA's own memory
            found = kernel.losses_and_gradients(results[1], Target(classes[0]), True)
        elif self.output == "decision":
            found = [kernel.decide(scores, costs)]
        else:
            found = kernel.mean(scores, costs)
        if self.output == "probabilities":
            found = *found, kernel.probabilities(scores, costs)
        for result, values in zip(results, found, strict=True):
            result[...] = values
