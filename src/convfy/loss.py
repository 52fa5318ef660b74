"""The convolutional Fenchel-Young loss, on NumPy, torch and JAX arrays."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from convfy.arrays import at_least, cast, dot, fill_rows
from convfy.backends import Array, Method, backend_of, keeps_sharding, namespace
from convfy.batch import Batch, read_scores
from convfy.entropies import Entropy, as_entropy
from convfy.errors import finite_number
from convfy.problem import Problem
from convfy.solvers import Solver, solver_for
from convfy.tasks import CostMatrix, Task, ZeroOne
from convfy.tasks.base import portable
from convfy.tasks.row_costs import RowCosts, RowTables, read_row_costs

# Lists to rank come in any number of lengths, and each length has a solver.
_MOST_SOLVERS = 32


def _on_rows(method: Method) -> Method:
    # Masked classes and NaN rows are part of the contract, so NumPy has nothing to warn of.
    return np.errstate(all="ignore")(keeps_sharding(method))


class Solution(NamedTuple):
    """Everything that one solve gives, for each row.

    Attributes:
        conjugate: the convolved conjugate of the scores.
        mean: its gradient, the estimate of the expected label encoding.
        decision: the link's decision.
        gap: the duality gap in units of cost. Times strength / spread, it bounds the error of
            `conjugate`.
    """

    conjugate: Array
    mean: Array
    decision: Array
    gap: Array


class Regret(NamedTuple):
    """The two sides of the regret bound, for each row: `target <= bound`.

    Attributes:
        target: the expected discrete loss of the link's decision, above that of the Bayes decision.
        surrogate: the expected value of this loss, above its minimum.
        bound: `surrogate * spread / (strength * heaviest weight)`; infinite at strength 0.
    """

    target: Array
    surrogate: Array
    bound: Array


@dataclass(frozen=True, init=False)
class ConvFY:
    """A convex, smooth loss whose regret bounds the regret of `task` linearly.

    Scores have the classes on their last axis and any batch axes in front. Results have the
    scores' array type and device, in float64 or, for narrower scores, float32. Under torch and JAX
    they can be differentiated to any order.

    A score of -inf masks its class. A row with NaN or +inf, or with every class masked, gives NaN
    and the decision `tasks.NO_DECISION`.

    Every method takes `costs`, a cost matrix for each row, as [..., true class, decision], in place
    of the task's. A row's loss is then that of its own `CostMatrix`, times that matrix's spread.

    Args:
        task: the discrete loss; `ZeroOne()` by default.
        strength: how far the task shapes the loss, from 0 (cross-entropy) up. The unit of the
            costs does not matter.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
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
        for name, value in (("task", task), ("entropy", entropy)):
            if not isinstance(value, Hashable):
                raise TypeError(f"{name} must be hashable, as a frozen dataclass is, got {value!r}")
        if (strength := finite_number("strength", strength)) < 0:
            raise ValueError(f"strength must be 0 or more, got {strength}")
        vars(self).update(
            task=ZeroOne() if task is None else task,
            strength=strength,
            entropy=as_entropy(entropy),
            kernels=kernels,
            _solvers={},
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_solvers": {}}

    @_on_rows
    def __call__(self, scores: Array, labels: Array, *, costs: Array = None) -> Array:
        """Return the loss of each row. For a soft label its minimum over scores is 0."""
        batch = self.batch(scores, costs)
        return batch.weighted(batch.value_and_grad(labels, with_grad=False)[0])

    def grad(self, scores: Array, labels: Array, *, costs: Array = None) -> Array:
        """Return the gradient of each row's loss: its mean less its encoded label."""
        return self.value_and_grad(scores, labels, costs=costs)[1]

    @_on_rows
    def value_and_grad(
        self, scores: Array, labels: Array, *, costs: Array = None
    ) -> tuple[Array, Array]:
        """Return the losses and their gradients from one solve."""
        batch = self.batch(scores, costs)
        value, grad = batch.value_and_grad(labels, with_grad=True)
        return batch.weighted(value), batch.weighted(grad)

    @_on_rows
    def hvp(self, scores: Array, vector: Array, *, costs: Array = None) -> Array:
        """Multiply each row of `vector` by the Hessian of that row's loss, for any label."""
        batch = self.batch(scores, costs)
        vector, (_, mean) = batch.beside("vector", vector), batch.solver.optimum(batch.rows)
        return batch.weighted(batch.solver.hvp(batch.rows, mean, vector))

    @_on_rows
    def predict_proba(self, scores: Array, *, costs: Array = None) -> Array:
        """Return the estimated probabilities. They are not the softmax of the scores.

        They are the mean, moved by under 1e-8 (1e-5 in float32) so that `task.decide` of them is
        `predict`. `solve` gives the exact mean.
        """
        batch = self.batch(scores, costs)
        return batch.shaped(batch.solver.probabilities(batch.rows))

    @_on_rows
    def predict(self, scores: Array, *, costs: Array = None) -> Array:
        """Return the heaviest decision of the mixture; a tie goes to the lower index."""
        batch = self.batch(scores, costs)
        return batch.shaped(batch.solver.decide(batch.rows))

    @_on_rows
    def mixture(self, scores: Array, *, costs: Array = None) -> tuple[Array, Array]:
        """Return the optimal mixture as (decisions, weights), along an axis after the batch axes.

        The heaviest decision comes first, and rows are padded with it at weight 0. The decisions
        that carry weight are affinely independent. The weights are not differentiable.
        """
        batch = self.batch(scores, costs)
        decisions, weights = batch.solver.mixture(batch.rows)
        return batch.shaped(decisions), batch.shaped(weights)

    @_on_rows
    def sample(self, scores: Array, rng: Any = None, *, costs: Array = None) -> Array:
        """Draw a decision from an optimal mixture of each row: the randomised link.

        `rng` is a seed, a NumPy or torch generator, or a JAX key.
        """
        batch = self.batch(scores, costs)
        shape = batch.rows.shape[0], batch.solver.draws_per_row
        draws = backend_of(batch.rows).uniform(rng, shape, batch.rows)
        return batch.shaped(batch.solver.sample(batch.rows, draws))

    @_on_rows
    def solve(self, scores: Array, *, costs: Array = None) -> Solution:
        """Return the conjugate, the mean, the decision and the duality gap."""
        batch = self.batch(scores, costs)
        conjugate, mean, decision, gap = batch.solver.solution(batch.rows)
        conjugate = conjugate + dot(batch.origin(), backend_of(mean).detach(mean))
        conjugate, mean, decision = map(batch.shaped, (conjugate, mean, decision))
        return Solution(conjugate, mean, decision, batch.weighted(gap))

    @_on_rows
    def regret(self, scores: Array, mean: Array, *, costs: Array = None) -> Regret:
        """Return both regrets and the bound, when the true expected label encoding is `mean`."""
        batch = self.batch(scores, costs)
        xp, problem, task = namespace(batch.rows), batch.problem, batch.problem.task
        mean = task.read_mean(batch.beside("mean", mean), "mean")
        surrogate, _ = batch.against_mean(mean)
        decision, weight = batch.solver.weighted_decision(batch.rows)
        invalid, best = xp.isnan(surrogate), task.best_decision(mean)
        target = task.risk(fill_rows(invalid, best, decision), mean) - task.risk(best, mean)
        target = fill_rows(invalid, xp.nan, at_least(target, 0.0))
        rate = problem.row_scale(batch.rows) * weight
        bound = xp.where(rate == 0, xp.inf, surrogate / rate)
        if batch.stakes is not None:
            bound = xp.where(batch.stakes == 0, 0.0, bound)
        return Regret(*map(batch.weighted, (target, surrogate, bound)))

    @_on_rows
    def scores_for(self, mean: Array, *, costs: Array = None) -> Array:
        """Return scores whose mean is `mean`; they minimise the loss for that soft label.

        >>> loss = ConvFY()
        >>> loss.predict_proba(loss.scores_for([0.7, 0.2, 0.1])).round(6)
        array([0.7, 0.2, 0.1])
        """
        batch = self.batch(read_scores(self.task.by_name(mean, "mean"), "mean"), costs)
        problem, task = batch.problem, batch.problem.task
        mean = task.read_mean(batch.rows, "mean")
        encoding = cast(task.loss_encoding(task.best_decision(mean), problem.size), mean.dtype)
        return batch.shaped(problem.domain.scores(self.entropy, mean) - problem.scale * encoding)

    def batch(self, scores: Array, costs: Array = None) -> Batch:
        """Check one call's scores and costs, and pair them with their solver. For front ends."""
        scores = self.task.read_masks(read_scores(self.task.by_name(scores, "scores")))
        size, itemsize = scores.shape[-1], scores.dtype.itemsize
        if costs is None:
            return Batch(self.task, scores, self.solver(size, itemsize))
        table, spread = costs if isinstance(costs, RowCosts) else self._read_costs(costs, scores)
        solver = self.solver(size, itemsize, table.shape[1]).for_rows(table)
        return Batch(self.task, scores, solver, spread)

    def solver(self, size: int, itemsize: int, n_decisions: int | None = None) -> Solver:
        """Return the solver for rows of `size` floats of `itemsize` bytes. For front ends.

        With `n_decisions` it is the solver for costs per row.
        """
        solvers: dict[Any, Solver] = vars(self)["_solvers"]
        if (solver := solvers.get(key := (size, itemsize, n_decisions))) is None:
            if len(solvers) >= _MOST_SOLVERS:
                solvers.clear()
            # A strength that vanishes in the scores' type would make the weights 0 / 0.
            tiny = float(np.finfo(f"f{itemsize}").smallest_normal) ** 0.75
            strength = self.strength if self.strength > tiny else 0.0
            task = portable(self.task) if n_decisions is None else RowTables(n_decisions)
            problem = Problem(task, self.entropy, strength, size)
            solver = solvers[key] = solver_for(problem, self.kernels)
        return solver

    def _read_costs(self, costs: Array, scores: Array) -> RowCosts:
        check_row_costs(self.task, np.shape(costs), scores.shape)
        backend = backend_of(scores)
        costs = backend.undifferentiated(backend.asarray(costs, scores), "costs")
        return read_row_costs(costs.reshape((math.prod(costs.shape[:-2]), *costs.shape[-2:])))


def check_row_costs(task: Task, costs: tuple[int, ...], scores: tuple[int, ...]) -> None:
    """Raise ValueError unless costs of this shape can go with `task` and scores of that shape."""
    if not isinstance(task, ZeroOne | CostMatrix):
        raise ValueError(
            f"costs per row replace a table of costs, so the task must be a CostMatrix or the "
            f"default, got {task}"
        )
    task.check_size(scores[-1])
    count = max(2, costs[-1]) if len(costs) > len(scores) else scores[-1]
    count = task.costs.shape[1] if isinstance(task, CostMatrix) else count
    if tuple(costs) != (*scores, count):
        raise ValueError(
            f"costs must have shape {(*scores, count)}, as [..., true class, decision], "
            f"got {tuple(costs)}"
        )
