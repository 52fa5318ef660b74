"""The array kernel for a strength that is a JAX scalar, so that a schedule compiles once.

The strength is an argument of each compiled step. Solvers divide by it, so the results at
strength 0 are computed beside theirs, and the strength's value picks between the two.
"""

from dataclasses import dataclass, replace
from typing import Any

from convfy._arrays import backend_of, namespace, pad_slots
from convfy._arrays.types import Array, SameArray
from convfy._kernels.base import Kernel, Reader, Step
from convfy._problem import Problem, ScoreScale, min_strength, scale_at
from convfy._solvers.base import NoStrengthSolver, Solver


@dataclass(frozen=True)
class ScheduledKernel(Kernel):
    """`solver` says what to solve, and `strength` replaces its strength; see `scheduled`."""

    strength: Array

    @property
    def problem(self) -> Problem:
        return replace(self.solver.problem, strength=self.strength)

    @property
    def _plain(self) -> Kernel:
        return Kernel(NoStrengthSolver(replace(self.solver.problem, strength=0.0)))

    @property
    def _solved(self) -> "_PositiveKernel":
        is_positive = self.strength > 0
        return _PositiveKernel(
            self.solver, namespace(is_positive).where(is_positive, self.strength, 1.0)
        )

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
    return ScheduledKernel(kernel.solver, strength, score_scale=scale_at(strength, score_scale))


@dataclass(frozen=True)
class _PositiveKernel(Kernel):
    """Runs the solver's steps at a strength above 0."""

    strength: Array

    def _run(self, step: Step, table: Array, *arrays: Array) -> tuple[Array, ...]:
        return super()._run(_AtStrength(step), table, self.strength, *arrays)

    def _solver_for(self, table: Array) -> Solver:
        return _with_strength(super()._solver_for(table), self.strength)


def _with_strength(solver: Solver, strength: Array) -> Solver:
    return replace(solver, problem=replace(solver.problem, strength=strength))


@dataclass(frozen=True)
class _AtStrength:
    """A step whose first array is the strength."""

    step: Step

    def __call__(self, solver: Solver, strength: Array, *arrays: Array) -> tuple[Array, ...]:
        return self.step(_with_strength(solver, strength), *arrays)


@dataclass(frozen=True)
class _ScheduledProduct:
    """The rule for the mean's derivative. A rule may hold no traced value, so it is given them."""

    solver: Solver

    def __call__(self, given: tuple[Array, Array], *arrays: Array) -> Array:
        table, strength = given
        return ScheduledKernel(self.solver, strength)._hvp(table, *arrays)
