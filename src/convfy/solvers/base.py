"""The interface of a solver, and the work that all solvers share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from importlib import import_module
from typing import Any, Protocol, Self

import numpy as np

from convfy.arrays import at_least, cast, dot, fill_rows, pick, take
from convfy.backends import Array, backend_of, namespace
from convfy.kernels import compiles
from convfy.problem import Problem
from convfy.solvers.face import face_basis, face_hvp
from convfy.solvers.general_ties import break_ties
from convfy.solvers.newton import tolerances
from convfy.solvers.ties import nudge_for
from convfy.tasks import NO_DECISION
from convfy.tasks.base import ThroughNumPy
from convfy.threads import Threads


class Kernel(Protocol):
    """Compiled CPU code that stands in for a solver's array code.

    Scores are (rows, size), float32 or float64, and need not be centred or valid.
    """

    def search(self, scores: np.ndarray, threads: Threads) -> tuple[np.ndarray, ...]:
        """Do what `Solver.search` does, or return () to leave it to the array code."""

    def optimum(self, scores: np.ndarray, threads: Threads) -> tuple[np.ndarray, ...]:
        """Do what `Solver.optimum` does, or return () likewise."""

    def value_and_grad(
        self, scores: np.ndarray, labels: np.ndarray, with_grad: bool, threads: Threads
    ) -> tuple[np.ndarray, np.ndarray] | None:
        """Return rows of losses and gradients, or None to leave these labels to the array code.

        Here scores and labels keep their batch axes.
        """


@dataclass(frozen=True)
class Solver(ABC):
    """Finds the mixture of decisions that minimises the base conjugate of the shifted scores.

    A subclass writes `search` and the methods that read its result, as array code. Those see
    (rows, size) scores that are centred and valid, and are never differentiated. The methods from
    `optimum` on take any (rows, size) scores, and answer for them less the domain's origin.
    """

    problem: Problem
    kernel_module: str | None = None

    @abstractmethod
    def search(self, scores: Array) -> tuple[Array, ...]:
        """Solve each row, and describe its solution in whatever way suits the other methods."""

    @abstractmethod
    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        """Return the shifted scores, and what to add to their base conjugate."""

    @abstractmethod
    def support(self, scores: Array, found: Any) -> tuple[Array, Array]:
        """Return an optimal mixture as (decisions, weights), heaviest first along axis 1."""

    def link(self, scores: Array) -> Array:
        """Return the heaviest decision if that takes no search, and otherwise None."""
        return None

    def heaviest(self, scores: Array, found: Any) -> Array:
        """Return the heaviest decision."""
        decision = self.link(scores)
        return self.support(scores, found)[0][:, 0] if decision is None else decision

    def heaviest_weight(self, scores: Array, found: Any) -> Array:
        """Return the weight of the heaviest decision."""
        return self.support(scores, found)[1][:, 0]

    @property
    def draws_per_row(self) -> int:
        """How many uniform numbers `draw` needs for a row."""
        return 1

    def draw(self, scores: Array, found: Any, draws: Array) -> Array:
        """Return a random decision of an optimal mixture, from (rows, `draws_per_row`) numbers."""
        xp, (decisions, weights) = namespace(scores), self.support(scores, found)
        passed = xp.cumulative_sum(weights, axis=1) <= draws
        return pick(decisions, xp.sum(passed[:, :-1], axis=1))

    def break_ties(self, scores: Array, found: Any, mean: Array) -> Array:
        """Move `mean` so that its one Bayes decision is the heaviest; see `solvers.ties`."""
        mixture = self.support(scores, found)
        return break_ties(self.problem, mean, *mixture, nudge_for(scores), scores.dtype)

    def mixture_risk(self, scores: Array, found: Any, mean: Array) -> Array:
        """Return the risk under `mean` of a decision drawn from the mixture."""
        decisions, weights = self.support(scores, found)
        return dot(weights, self.problem.task.risk(decisions, mean[:, None]))

    def face(self, scores: Array, found: Any, mean: Array) -> tuple[Array, ...]:
        """Describe the decisions that can carry weight, for `face_hvp`."""
        # A sparse mean can be left a hair above 0, where its curvature would count in full.
        mean = self.problem.domain.snapped(mean, 4 * tolerances(self.problem, mean).gap)
        return face_basis(self.problem, *self.support(scores, found), mean), mean

    def face_hvp(self, face: Any, mean: Array, vector: Array) -> Array:
        """Multiply `vector` by the Hessian, in code that is differentiable in `mean`."""
        # The value of the mean that the basis was made for, with the derivatives of the given one.
        basis, exact = face
        mean = exact + cast(mean - backend_of(mean).detach(mean), exact.dtype)
        return face_hvp(self.problem, basis, mean, cast(vector, exact.dtype))

    @cached_property
    def kernel(self) -> Kernel:
        """The CPU kernel. Importing it loads Numba, so that waits until it is needed."""
        kernel: Kernel = import_module(f"convfy.kernels.{self.kernel_module}").build(self.problem)
        return kernel

    def has_kernel_for(self, scores: Array) -> bool:
        """Tell whether a CPU kernel can take these scores."""
        if self.kernel_module is None or not backend_of(scores).on_host(scores):
            return False
        return compiles(self.kernel_module, max(scores.dtype.itemsize, 4))

    def for_rows(self, table: Array) -> Self:
        """Return the solver for rows with these costs; see `Problem.for_rows`."""
        problem = self.problem.for_rows(table)
        return self if problem is self.problem else replace(self, problem=problem)

    def optimum(self, scores: Array) -> tuple[Array, Array]:
        """Return the convolved conjugate and the mean, which can be differentiated."""
        steps = ("_kernel_optimum",) if self.has_kernel_for(scores) else ("_search", "_optimum")
        return self._with_derivatives(scores, *self._opaque(steps, scores))

    def fused(self, scores: Array, labels: Array, with_grad: bool) -> tuple[Array, Array] | None:
        """Return rows of losses and gradients from one pass of the kernel, if it can give them."""
        backend = backend_of(scores)
        if not self.has_kernel_for(scores) or any(map(backend.is_differentiated, (scores, labels))):
            return None
        views = backend.to_host(scores), backend.to_host(labels)
        results = self.kernel.value_and_grad(*views, with_grad, backend.threads)
        return results and (backend.asarray(results[0]), backend.asarray(results[1]))

    def decide(self, scores: Array) -> Array:
        """Return the link's decision."""
        direct = self._opaque(("_link",), scores)
        return (direct or self._opaque(("_search", "_heaviest"), scores))[0]

    def probabilities(self, scores: Array) -> Array:
        """Return the mean with its ties broken. Its derivatives are those of the exact mean."""
        conjugate, exact, untied = self._opaque(("_search", "_probabilities"), scores)
        return self._with_derivatives(scores, conjugate, exact)[1] + (untied - exact)

    def weighted_decision(self, scores: Array) -> tuple[Array, Array]:
        """Return the link's decision, and its weight in the mixture."""
        decision, weight = self._opaque(("_search", "_weighted_decision"), scores)
        return decision, weight

    def sample(self, scores: Array, draws: Array) -> Array:
        """Return the randomised link's decision; see `draw`."""
        return self._opaque(("_search_with_draws", "_draw"), scores, draws)[0]

    def mixture(self, scores: Array) -> tuple[Array, Array]:
        """Return the optimal mixture as (decisions, weights)."""
        decisions, weights = self._opaque(("_search", "_mixture"), scores)
        return decisions, weights

    def solution(self, scores: Array) -> tuple[Array, Array, Array, Array]:
        """Return the conjugate, the mean, the decision and the duality gap, from one search."""
        conjugate, mean, decision, gap = self._opaque(("_search", "_solution"), scores)
        return *self._with_derivatives(scores, conjugate, mean), decision, gap

    def hvp(self, scores: Array, mean: Array, vector: Array) -> Array:
        """Multiply `vector` by the Hessian of the conjugate at `scores`, whose mean is given."""
        face = self._opaque(("_search", "_face"), scores)
        return cast(self.face_hvp(face, mean, vector), mean.dtype)

    def _opaque(self, steps: tuple[str, ...], scores: Array, *others: Array) -> Any:
        """Call these methods in turn, each on the last one's results, unseen by autodiff."""
        backend, table, task = backend_of(scores), self.problem.table(scores), self.problem.task
        arrays = scores, *others
        if isinstance(task, ThroughNumPy):
            return backend.through_numpy(_Call(self, steps), table, *arrays, name=task.name)
        # One call for each, so that JAX compiles the search once for all that read it.
        for step in steps:
            arrays = backend.opaque(_Call(self.for_rows(None), (step,)), table, *arrays)
        return arrays

    def _with_derivatives(
        self, scores: Array, conjugate: Array, mean: Array
    ) -> tuple[Array, Array]:
        hvp, table = _Call(self.for_rows(None), ("hvp",)), self.problem.table(scores)
        return backend_of(scores).with_derivatives(hvp, table, scores, conjugate, mean)

    def _centre(self, scores: Array) -> tuple[Array, Array]:
        """Subtract the origin, and put zeros in the rows that have no solution."""
        xp = namespace(scores)
        centred = scores - self.problem.domain.origin(scores)
        invalid = ~xp.all(centred < xp.inf, axis=-1)
        return fill_rows(invalid, 0.0, centred), invalid

    def _search(self, scores: Array) -> tuple[Array, ...]:
        scores, invalid = self._centre(scores)
        compiled = self.has_kernel_for(scores) and self.problem.strength > 0
        found = _on_host(self.kernel.search, scores) if compiled else ()
        return scores, invalid, *(found or self.search(scores))

    def _search_with_draws(self, scores: Array, draws: Array) -> tuple[Array, ...]:
        return draws, *self._search(scores)

    def _kernel_optimum(self, scores: Array) -> tuple[Array, ...]:
        return _on_host(self.kernel.optimum, scores) or self._optimum(*self._search(scores))

    def _evaluate(self, scores: Array, found: Any) -> tuple[Array, Array]:
        shifted, offset = self.shift(scores, found)
        conjugate, mean = self.problem.conjugate(shifted)
        return conjugate + offset, mean

    def _optimum(self, scores: Array, invalid: Array, *found: Array) -> tuple[Array, ...]:
        return _reported(scores, invalid, *self._evaluate(scores, found))

    def _link(self, scores: Array) -> tuple[Array, ...]:
        scores, invalid = self._centre(scores)
        decision = self.link(scores)
        return () if decision is None else (fill_rows(invalid, NO_DECISION, decision),)

    def _heaviest(self, scores: Array, invalid: Array, *found: Array) -> tuple[Array, ...]:
        return (fill_rows(invalid, NO_DECISION, self.heaviest(scores, found)),)

    def _probabilities(self, scores: Array, invalid: Array, *found: Array) -> tuple[Array, ...]:
        conjugate, mean = self._evaluate(scores, found)
        return _reported(scores, invalid, conjugate, mean, self.break_ties(scores, found, mean))

    def _weighted_decision(self, scores: Array, invalid: Array, *found: Array) -> tuple[Array, ...]:
        weight = _reported(scores, invalid, self.heaviest_weight(scores, found))
        return *self._heaviest(scores, invalid, *found), *weight

    def _draw(
        self, draws: Array, scores: Array, invalid: Array, *found: Array
    ) -> tuple[Array, ...]:
        return (fill_rows(invalid, NO_DECISION, self.draw(scores, found, draws)),)

    def _mixture(self, scores: Array, invalid: Array, *found: Array) -> tuple[Array, ...]:
        decisions, weights = self.support(scores, found)
        return fill_rows(invalid, NO_DECISION, decisions), *_reported(scores, invalid, weights)

    def _solution(self, scores: Array, invalid: Array, *found: Array) -> tuple[Array, ...]:
        task = self.problem.task
        conjugate, mean = self._evaluate(scores, found)
        gap = self.mixture_risk(scores, found, mean) - task.risk(task.best_decision(mean), mean)
        conjugate, mean, gap = _reported(scores, invalid, conjugate, mean, at_least(gap, 0.0))
        return conjugate, mean, *self._heaviest(scores, invalid, *found), gap

    def _face(self, scores: Array, invalid: Array, *found: Array) -> tuple[Array, ...]:
        return self.face(scores, found, self._evaluate(scores, found)[1])


@dataclass(frozen=True)
class _Call:
    """Methods of a solver as a hashable function, whose only arrays are its arguments."""

    solver: Solver
    steps: tuple[str, ...]

    def __call__(self, table: Array, *arrays: Array) -> Any:
        solver = self.solver.for_rows(table)
        for step in self.steps:
            arrays = getattr(solver, step)(*arrays)
        return arrays


def _on_host(method: Any, scores: Array) -> tuple[Array, ...]:
    backend = backend_of(scores)
    return tuple(map(backend.asarray, method(backend.to_host(scores), backend.threads)))


def _reported(scores: Array, invalid: Array, *results: Array) -> tuple[Array, ...]:
    """Give results the scores' type, and NaN in the rows that have no solution."""
    return tuple(fill_rows(invalid, np.nan, cast(result, scores.dtype)) for result in results)


def heaviest_first(decisions: Array, weights: Array, order: Array) -> tuple[Array, Array]:
    """Put the slots of a mixture in `order`, and cut the slots that no row uses.

    Slots of weight 0 repeat the heaviest decision, so that every slot is a valid decision.
    """
    order = order[:, : used_columns(weights > 0)]
    decisions, weights = take(decisions, order), take(weights, order)
    return fill_rows(weights == 0, decisions[:, :1], decisions), weights


def used_columns(used: Array) -> int:
    """Return the most entries that a row of the mask sets, or its width where shapes are static."""
    backend = backend_of(used)
    if backend.static_shapes or not used.shape[0]:
        return int(used.shape[1])
    return max(1, int(backend.xp.max(backend.xp.sum(used, axis=1))))
