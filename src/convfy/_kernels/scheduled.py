"""The array kernel for a strength that is a JAX scalar, so that a schedule compiles once.

The strength is an argument of each compiled step. Solvers divide by it, so the results at
strength 0 are computed beside theirs, and the strength's value picks between the two.
"""

from dataclasses import dataclass, replace
from typing import Any

from convfy._arrays import backend_of, namespace, pad_slots
from convfy._arrays.types import Array, SameArray
from convfy._kernels.base import Kernel, Reader
from convfy._kernels.xla import CpuKernelFor, XlaKernel
from convfy._problem import Problem, ScoreScale, min_strength, scale_at
from convfy._solvers.base import NoStrengthSolver, Solver


@dataclass(frozen=True)
class ScheduledKernel(Kernel):
    """`solver` says what to solve, and `strength` replaces its strength; see `scheduled`."""

    strength: Array
    cpu_kernel_for: CpuKernelFor | None = None

    @property
    def problem(self) -> Problem:
        return replace(self.solver.problem, strength=self.strength)

    @property
    def _plain(self) -> Kernel:
        return Kernel(NoStrengthSolver(replace(self.solver.problem, strength=0.0)))

    @property
    def _solved(self) -> Kernel:
        positive = namespace(self.strength).where(self.strength > 0, self.strength, 1.0)
        return XlaKernel(self.solver, self.cpu_kernel_for, positive)

    def _rows(self, scores: Array) -> Array:
        # A bad strength is NaN, and this leaves every row without a solution.
        return super()._rows(scores) + 0 * self.strength

    def _either(self, plain: Array, solved: Array) -> Array:
        return namespace(solved).where(self.strength == 0, plain, solved)

    def decide(self, scores: SameArray, costs: SameArray = None) -> SameArray:
        rows = self._rows(scores)
        return self._either(self._plain.decide(rows, costs), self._solved.decide(rows, costs))

    def mixture(self, scores: Array, costs: SameArray = None) -> tuple[Array, ...]:
        rows = self._rows(scores)
        decision, weight = self._plain.mixture(rows, costs)
        decisions, weights = self._solved.mixture(rows, costs)
        weight = pad_slots(weight, weights.shape[1])
        return self._either(decision, decisions), self._either(weight, weights)

    def _read(self, reader: Reader, scores: Array, table: Array, *more: Array) -> tuple[Array, ...]:
        plain = self._plain._read(reader, scores, table, *more)
        return tuple(map(self._either, plain, self._solved._read(reader, scores, table, *more)))

    def _hessian_product(self, table: Array) -> tuple[Any, Any]:
        return _ScheduledProduct(self.solver), (table, self.strength)

    def _hvp(self, table: Array, scores: Array, mean: Array, vector: Array) -> Array:
        arrays = table, scores, mean, vector
        return self._either(self._plain._hvp(*arrays), self._solved._hvp(*arrays))


def scheduled(
    kernel: Kernel, strength: Array, score_scale: ScoreScale, scores: Array
) -> ScheduledKernel:
    """Return `kernel` at this strength. One that is negative or not finite gives NaN."""
    backend = backend_of(scores)
    xp = backend.xp
    strength = backend.undifferentiated(backend.scalar(strength, scores), "strength")
    is_valid = (strength >= 0) & (strength < xp.inf)
    strength = xp.where(strength > min_strength(scores.dtype), strength, 0.0)
    strength = xp.where(is_valid, strength, xp.nan)
    on_cpu = kernel.cpu_kernel_for if isinstance(kernel, XlaKernel) else None
    scale = scale_at(strength, score_scale)
    return ScheduledKernel(kernel.solver, strength, on_cpu, score_scale=scale)


@dataclass(frozen=True)
class _ScheduledProduct:
    """The rule for the mean's derivative. A rule may hold no traced value, so it is given them."""

    solver: Solver

    def __call__(self, given: tuple[Array, Array], *arrays: Array) -> Array:
        table, strength = given
        return ScheduledKernel(self.solver, strength)._hvp(table, *arrays)
