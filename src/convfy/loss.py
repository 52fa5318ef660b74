"""The convolutional Fenchel-Young loss, on NumPy, torch and JAX arrays."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from convfy.arrays import at_most, cast, dot_with_scores, fill_rows, pick
from convfy.backends import Array, backend_of, namespace
from convfy.entropies import Entropy, as_entropy
from convfy.errors import finite_number
from convfy.problem import Problem
from convfy.solvers import Solver, solver_for
from convfy.tasks import Task, ZeroOne

# Masked classes and NaN rows are part of the contract, so NumPy has nothing to warn of.
_quiet = np.errstate(all="ignore")


class Solution(NamedTuple):
    """Everything that one solve gives, for each row."""

    conjugate: Array
    """The convolved conjugate of the scores."""
    mean: Array
    """Its gradient: the estimate of the expected label encoding."""
    decision: Array
    """The link's decision."""
    gap: Array
    """The duality gap in units of cost. Times strength / spread, it bounds `conjugate`'s error."""


class Regret(NamedTuple):
    """The two sides of the regret bound, for each row: `target <= bound`."""

    target: Array
    """The expected discrete loss of the link's decision, above that of the Bayes decision."""
    surrogate: Array
    """The expected value of this loss, above its minimum."""
    bound: Array
    """`surrogate * spread / (strength * heaviest weight)`; infinite at strength 0."""


@dataclass(frozen=True, init=False)
class ConvFY:
    """A convex, smooth loss whose regret bounds the regret of `task` linearly.

    Scores have the classes on their last axis and any batch axes in front. Results have the
    scores' array type and device, in float64 or, for narrower scores, float32. Under torch and JAX
    they can be differentiated to any order.

    A score of -inf masks its class. A row with NaN or +inf, or with every class masked, gives NaN
    and the decision `tasks.NO_DECISION`.

    Args:
        task: the discrete loss; `ZeroOne()` by default.
        strength: how far the task shapes the loss, from 0 (cross-entropy) up. The unit of the
            costs does not matter.
        entropy: "shannon", "squared" or an `Entropy`.
        kernels: False runs the array code on the CPU too, in place of the compiled kernels.

    >>> loss = ConvFY()
    >>> loss([0.0, 0.4, -2.0], 0).round(4)
    np.float64(1.4806)
    >>> loss.predict_proba([0.0, 0.4, -2.0]).round(4)
    array([0.4582, 0.4582, 0.0837])
    >>> loss.predict([0.0, 0.4, -2.0])
    np.int64(1)
    """

    task: Task
    strength: float
    entropy: Entropy
    kernels: bool = field(repr=False)

    def __init__(
        self,
        task: Task | None = None,
        strength: float = 1.0,
        entropy: str | Entropy = "shannon",
        *,
        kernels: bool = True,
    ) -> None:
        if task is not None and not isinstance(task, Task):
            raise TypeError(
                f"task must be a Task, such as tasks.ZeroOne() or tasks.CostMatrix(costs), "
                f"got {task!r:.200}"
            )
        if finite_number("strength", strength) < 0:
            raise ValueError(f"strength must be 0 or more, got {strength}")
        vars(self).update(
            task=ZeroOne() if task is None else task,
            strength=float(strength),
            entropy=as_entropy(entropy),
            kernels=kernels,
            _solvers={},
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_solvers": {}}

    def __call__(self, scores: Array, labels: Array) -> Array:
        """Return the loss of each row. For a soft label its minimum over scores is 0."""
        return self._value_and_grad(scores, labels, with_grad=False)[0]

    def grad(self, scores: Array, labels: Array) -> Array:
        """Return the gradient of each row's loss: its mean less its encoded label."""
        return self._value_and_grad(scores, labels, with_grad=True)[1]

    def value_and_grad(self, scores: Array, labels: Array) -> tuple[Array, Array]:
        """Return the losses and their gradients from one solve."""
        return self._value_and_grad(scores, labels, with_grad=True)

    @_quiet
    def hvp(self, scores: Array, vector: Array) -> Array:
        """Multiply each row of `vector` by the Hessian of that row's loss, for any label."""
        scores = read_scores(scores)
        vector = _read_beside("vector", vector, scores)
        rows = as_rows(scores)
        solver = self.solver(scores)
        return from_rows(solver.hvp(rows, solver.optimum(rows)[1], as_rows(vector)), scores)

    @_quiet
    def predict_proba(self, scores: Array) -> Array:
        """Return the mean: the estimated probabilities. This is not the softmax of the scores."""
        scores = read_scores(scores)
        return from_rows(self.solver(scores).optimum(as_rows(scores))[1], scores)

    @_quiet
    def predict(self, scores: Array) -> Array:
        """Return the heaviest decision of the mixture; a tie goes to the lower index."""
        scores = read_scores(scores)
        return from_rows(self.solver(scores).decide(as_rows(scores)), scores)

    @_quiet
    def mixture(self, scores: Array) -> tuple[Array, Array]:
        """Return the optimal mixture as (decisions, weights), along an axis after the batch axes.

        The heaviest decision comes first, and rows are padded with it at weight 0. The decisions
        that carry weight are affinely independent. The weights are not differentiable.
        """
        scores = read_scores(scores)
        decisions, weights = self.solver(scores).mixture(as_rows(scores))
        return from_rows(decisions, scores), from_rows(weights, scores)

    @_quiet
    def sample(self, scores: Array, rng: Any = None) -> Array:
        """Draw a decision from each row's mixture: the randomised link.

        `rng` is a seed, a NumPy or torch generator, or a JAX key.
        """
        scores = read_scores(scores)
        backend = backend_of(scores)
        xp = backend.xp
        decisions, weights = self.mixture(as_rows(scores))
        passed = xp.cumulative_sum(weights, axis=1) <= backend.uniform(rng, weights[:, :1])
        return from_rows(pick(decisions, xp.sum(passed[:, :-1], axis=1)), scores)

    @_quiet
    def solve(self, scores: Array) -> Solution:
        """Return the conjugate, the mean, the decision and the duality gap."""
        scores = read_scores(scores)
        rows = as_rows(scores)
        conjugate, mean, decision, gap = self.solver(scores).solution(rows)
        conjugate = conjugate + self._origin(rows)[:, 0]
        return Solution(*(from_rows(part, scores) for part in (conjugate, mean, decision, gap)))

    @_quiet
    def regret(self, scores: Array, mean: Array) -> Regret:
        """Return both regrets and the bound, when the true expected label encoding is `mean`."""
        scores = read_scores(scores)
        xp, task, problem = namespace(scores), self.task, self.solver(scores).problem
        mean = as_rows(task.read_mean(_read_beside("mean", mean, scores), "mean"))
        rows = as_rows(scores)
        surrogate, _ = self.against_mean(rows, mean)
        decisions, weights = self.mixture(rows)
        invalid = xp.isnan(surrogate)
        best = task.best_decision(mean)
        target = task.risk(fill_rows(invalid, best, decisions[:, 0]), mean) - task.risk(best, mean)
        if problem.strength > 0:
            bound = surrogate / (problem.scale * weights[:, 0])
        else:
            bound = surrogate + xp.inf
        parts = (fill_rows(invalid, xp.nan, target - at_most(target, 0.0)), surrogate, bound)
        return Regret(*(from_rows(part, scores) for part in parts))

    @_quiet
    def scores_for(self, mean: Array) -> Array:
        """Return scores whose mean is `mean`; they minimise the loss for that soft label.

        >>> loss = ConvFY()
        >>> loss.predict_proba(loss.scores_for([0.7, 0.2, 0.1])).round(6)
        array([0.7, 0.2, 0.1])
        """
        mean = self.task.read_mean(read_scores(mean, "mean"), "mean")
        problem = self.solver(mean).problem
        encoding = self.task.loss_encoding(self.task.best_decision(mean), problem.size)
        shifted = self.task.domain.scores(self.entropy, mean)
        return shifted - problem.scale * cast(encoding, mean.dtype)

    def solver(self, scores: Array) -> Solver:
        """Return the solver for scores of this width and type. For front ends."""
        return self.solver_by_width(scores.shape[-1], scores.dtype.itemsize)

    def solver_by_width(self, size: int, itemsize: int) -> Solver:
        """Return the solver for rows of `size` floats of `itemsize` bytes. For front ends."""
        solvers: dict[Any, Solver] = vars(self)["_solvers"]
        if (size, itemsize) not in solvers:
            # A strength that vanishes in the scores' type would make the weights 0 / 0.
            tiny = float(np.finfo(f"f{itemsize}").smallest_normal) ** 0.75
            strength = self.strength if self.strength > tiny else 0.0
            problem = Problem(self.task, self.entropy, strength, size)
            solvers[size, itemsize] = solver_for(problem, self.kernels)
        return solvers[size, itemsize]

    @_quiet
    def against_mean(self, rows: Array, target: Array) -> tuple[Array, Array]:
        """Return losses and gradients for (rows, size) scores and checked, encoded labels."""
        conjugate, mean = self.solver(rows).optimum(rows)
        value = conjugate - dot_with_scores(rows - self._origin(rows), target)
        value = value + self.solver(rows).problem.convolved_entropy(target)
        # Rounding can leave a loss just under 0. Lifting it must not flatten its derivatives.
        return value - backend_of(rows).detach(at_most(value, 0.0)), mean - target

    def _value_and_grad(self, scores: Array, labels: Array, with_grad: bool) -> tuple[Array, Array]:
        scores = read_scores(scores)
        labels = backend_of(scores).asarray(labels, scores)
        value, grad = self.solver(scores).fused(scores, labels, with_grad) or self.against_mean(
            as_rows(scores), as_rows(self.task.read_labels(labels, scores))
        )
        return from_rows(value, scores), from_rows(grad, scores) if with_grad else None

    def _origin(self, rows: Array) -> Array:
        return self.task.domain.origin(backend_of(rows).detach(rows))


def read_scores(scores: Array, name: str = "scores") -> Array:
    """Return `scores` as a float32 or float64 array with at least one axis."""
    backend = backend_of(scores)
    xp = backend.xp
    scores = backend.asarray(scores)
    if scores.ndim == 0:
        raise ValueError(f"{name} must have the classes on a last axis, got the scalar {scores}")
    if scores.dtype == xp.float32 or scores.dtype == xp.float64:
        return scores
    if not xp.isdtype(scores.dtype, ("integral", "real floating")):
        raise TypeError(f"{name} must be real numbers, got values of type {scores.dtype}")
    narrow = xp.isdtype(scores.dtype, "real floating") and xp.finfo(scores.dtype).bits <= 32
    return cast(scores, xp.float32 if narrow else backend.widest(scores))


def as_rows(array: Array) -> Array:
    """Join the batch axes into one."""
    if array.ndim == 2:
        return array
    return array.reshape((math.prod(array.shape[:-1]), array.shape[-1]))


def from_rows(result: Array, scores: Array) -> Array:
    """Give a result with one axis of rows the batch axes of `scores`."""
    if scores.ndim == 2:
        return result
    return result.reshape((*scores.shape[:-1], *result.shape[1:]))[()]


def _read_beside(name: str, array: Array, scores: Array) -> Array:
    array = read_scores(backend_of(scores).asarray(array, scores), name)
    if array.shape != scores.shape:
        raise ValueError(
            f"{name} must have the shape of scores, {tuple(scores.shape)}, got {tuple(array.shape)}"
        )
    return cast(array, scores.dtype)
