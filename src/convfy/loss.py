"""The convolutional Fenchel-Young loss, on NumPy, torch and JAX arrays."""

from collections.abc import Hashable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from convfy._arrays import (
    Method,
    at_least,
    backend_of,
    cast,
    dot,
    fill_rows,
    keeps_sharding,
    namespace,
)
from convfy._arrays.backend import Device
from convfy._arrays.scores import join_axes, read_scores
from convfy._arrays.types import ArrayLike, SameArray
from convfy._checks import finite_number, positive_number
from convfy._kernels.base import Kernel
from convfy._kernels.batch import Batch
from convfy._kernels.label_step import soft_label_loss
from convfy._kernels.scheduled import scheduled
from convfy._kernels.table import kernel_for
from convfy._problem import Problem, ScoreScale, min_strength, scale_at
from convfy.entropies import Entropy, as_entropy
from convfy.tasks import Task, ZeroOne
from convfy.tasks._row_costs import RowCosts, RowTables

# Lists to rank come in any number of lengths, and each length has a kernel.
_MAX_KERNELS = 32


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

    conjugate: SameArray
    mean: SameArray
    decision: SameArray
    gap: SameArray


class Regret(NamedTuple):
    """The two sides of the regret bound, for each row: `target <= bound`.

    Attributes:
        target: the expected discrete loss of the link's decision, above that of the Bayes decision.
        surrogate: the expected value of this loss, above its minimum.
        bound: `surrogate * spread / (strength * heaviest weight)`; infinite at strength 0.
    """

    target: SameArray
    surrogate: SameArray
    bound: SameArray


@dataclass(frozen=True, init=False)
class ConvFY:
    """A convex, smooth loss whose regret bounds the regret of `task` linearly.

    For an encoded label q, with base the entropy's conjugate and scale = strength / spread,

        loss = min over mixtures of decisions of  base(scores + scale * E[loss_encoding])
               + entropy(q) - scale * (least risk under q) - <scores, q>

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
            costs does not matter. It can be a JAX scalar, traced or not, so that a schedule
            compiles once. A traced one that is negative gives NaN.
        entropy: "shannon", "squared", "tsallis" or an `Entropy`.
        score_scale: every method reads `score_scale * scores`. It is a number above 0, or "auto"
            for 1 + 2 sqrt(strength), with which Adam can keep its learning rate.
        kernels: False always runs the array code, in place of the compiled kernels.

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
    score_scale: ScoreScale = 1.0
    _schedule: ClassVar[SameArray] = None
    """The strength, in an instance that was given it as a JAX scalar."""

    def __init__(
        self,
        task: Task | None = None,
        strength: float | SameArray = 1.0,
        entropy: str | Entropy = "shannon",
        *,
        score_scale: ScoreScale = 1.0,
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
        if backend_of(strength).static_shapes:
            vars(self).update(_schedule=_scalar("strength", strength))
        is_traced = self._schedule is not None and backend_of(strength).is_differentiated(strength)
        if not is_traced and (strength := finite_number("strength", strength)) < 0:
            raise ValueError(f"strength must be 0 or more, got {strength}")
        vars(self).update(
            task=ZeroOne() if task is None else task,
            strength=strength,
            entropy=as_entropy(entropy),
            kernels=kernels,
            score_scale=read_score_scale(score_scale),
        )

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @_on_rows
    def __call__(
        self, scores: ArrayLike, labels: ArrayLike, *, costs: ArrayLike | None = None
    ) -> SameArray:
        """Return the loss of each row. For a soft label its minimum over scores is 0."""
        return self._batch(scores, costs).losses(labels, with_grad=False)[0]

    def grad(
        self, scores: ArrayLike, labels: ArrayLike, *, costs: ArrayLike | None = None
    ) -> SameArray:
        """Return the gradient of each row's loss: its mean less its encoded label, scaled."""
        return self.value_and_grad(scores, labels, costs=costs)[1]

    @_on_rows
    def value_and_grad(
        self, scores: ArrayLike, labels: ArrayLike, *, costs: ArrayLike | None = None
    ) -> tuple[SameArray, SameArray]:
        """Return the losses and their gradients from one solve."""
        return self._batch(scores, costs).losses(labels, with_grad=True)

    @_on_rows
    def hvp(
        self, scores: ArrayLike, vector: ArrayLike, *, costs: ArrayLike | None = None
    ) -> SameArray:
        """Multiply each row of `vector` by the Hessian of that row's loss, for any label."""
        batch = self._batch(scores, costs)
        vector = batch.matching_rows("vector", vector)
        product = batch.kernel.hvp(batch.rows, vector, batch.row_costs)
        return batch.weighted(batch.kernel.scaled(product))

    @_on_rows
    def predict_proba(self, scores: ArrayLike, *, costs: ArrayLike | None = None) -> SameArray:
        """Return the estimated probabilities. They are not the softmax of the scores.

        They are the mean, moved by under 1e-8 (1e-5 in float32) so that `task.decide` of them is
        `predict`. `solve` gives the exact mean.
        """
        batch = self._batch(scores, costs)
        return batch.shaped(batch.kernel.probabilities(batch.rows, batch.costs))

    @_on_rows
    def predict(self, scores: ArrayLike, *, costs: ArrayLike | None = None) -> SameArray:
        """Return the heaviest decision of the mixture; a tie goes to the lower index."""
        batch = self._batch(scores, costs)
        return batch.shaped(batch.kernel.decide(batch.rows, batch.costs))

    @_on_rows
    def mixture(
        self, scores: ArrayLike, *, costs: ArrayLike | None = None
    ) -> tuple[SameArray, SameArray]:
        """Return the optimal mixture as (decisions, weights), along an axis after the batch axes.

        The heaviest decision comes first, and rows are padded with it at weight 0. The decisions
        that carry weight are affinely independent. The weights are not differentiable.
        """
        batch = self._batch(scores, costs)
        decisions, weights = batch.kernel.mixture(batch.rows, batch.costs)
        return batch.shaped(decisions), batch.shaped(weights)

    @_on_rows
    def sample(
        self, scores: ArrayLike, rng: Any = None, *, costs: ArrayLike | None = None
    ) -> SameArray:
        """Draw a decision from an optimal mixture of each row: the randomised link.

        `rng` is a seed, a NumPy or torch generator, or a JAX key.
        """
        batch = self._batch(scores, costs)
        shape = batch.rows.shape[0], batch.kernel.solver.draws_per_row
        draws = backend_of(batch.rows).uniform(rng, shape, batch.rows)
        return batch.shaped(batch.kernel.sample(batch.rows, draws, batch.costs))

    @_on_rows
    def solve(self, scores: ArrayLike, *, costs: ArrayLike | None = None) -> Solution:
        """Return the conjugate, the mean, the decision and the duality gap."""
        batch = self._batch(scores, costs)
        conjugate, mean, decision, gap = batch.kernel.solution(batch.rows, batch.row_costs)
        detach = backend_of(mean).detach
        origin = batch.problem.domain.origin(batch.kernel.scaled(detach(batch.rows)))
        conjugate = conjugate + dot(origin, detach(mean))
        conjugate, mean, decision = map(batch.shaped, (conjugate, mean, decision))
        return Solution(conjugate, mean, decision, batch.weighted(gap))

    @_on_rows
    def regret(
        self, scores: ArrayLike, mean: ArrayLike, *, costs: ArrayLike | None = None
    ) -> Regret:
        """Return both regrets and the bound, when the true expected label encoding is `mean`."""
        batch = self._batch(scores, costs)
        xp, problem, task = namespace(batch.rows), batch.problem, batch.problem.task
        rows, costs = task._read_masks(batch.kernel.scaled(batch.rows)), batch.row_costs
        mean = task._read_mean(batch.matching_rows("mean", mean), "mean")
        surrogate = soft_label_loss(problem, rows, batch.kernel.mean(batch.rows, costs)[0], mean)
        decision, weight = batch.kernel.weighted_decision(batch.rows, costs)
        invalid, best = xp.isnan(surrogate), task.best_decision(mean)
        target = task.risk(fill_rows(invalid, best, decision), mean) - task.risk(best, mean)
        target = fill_rows(invalid, xp.nan, at_least(target, 0.0))
        rate = problem.row_scale(rows) * weight
        bound = xp.where(rate == 0, xp.inf, surrogate / rate)
        if costs is not None:
            bound = xp.where(costs.spread == 0, 0.0, bound)
        return Regret(*map(batch.weighted, (target, surrogate, bound)))

    @_on_rows
    def scores_for(self, mean: ArrayLike, *, costs: ArrayLike | None = None) -> SameArray:
        """Return scores whose mean is `mean`; they minimise the loss for that soft label.

        >>> loss = ConvFY()
        >>> loss.predict_proba(loss.scores_for([0.7, 0.2, 0.1])).round(6)
        array([0.7, 0.2, 0.1])
        """
        batch = self._batch(read_scores(self.task._by_name(mean, "mean"), "mean"), costs)
        problem, task = batch.problem, batch.problem.task
        mean = task._read_mean(batch.rows, "mean")
        encoding = cast(task.loss_encoding(task.best_decision(mean), problem.size), mean.dtype)
        scores = problem.domain.scores(self.entropy, mean) - problem.scale * encoding
        return batch.shaped(scores / batch.kernel.score_scale)

    def _batch(self, scores: ArrayLike, costs: ArrayLike | None = None) -> Batch:
        """Check one call's scores and costs, and pair them with their kernel. For front ends."""
        scores = read_scores(self.task._by_name(scores, "scores"))
        if self._is_traced:
            scores = read_scores(backend_of(self.strength).asarray(scores))
        backend, n_decisions = backend_of(scores), None
        if isinstance(costs, RowCosts):
            n_decisions = costs.table.shape[1]
        elif costs is not None:
            check_row_costs(self.task, np.shape(costs), scores.shape)
            costs = join_axes(backend.asarray(costs, scores), scores.ndim - 1)
            n_decisions = costs.shape[-1]
        device = backend.kernel_device(scores) if self.kernels else "array"
        dtype = "float64" if scores.dtype.itemsize == 8 else "float32"
        key = scores.shape[-1], dtype, device, n_decisions
        if self._schedule is not None and backend.static_shapes:
            # The same kernel, and so the same compiled code, serves every strength.
            template = ConvFY(self.task, 1.0, self.entropy)._kernel(*key)
            kernel: Kernel = scheduled(template, self._schedule, self.score_scale, scores)
        else:
            kernel = self._kernel(*key)
        return Batch(self.task, scores, kernel, costs)

    @property
    def _is_traced(self) -> bool:
        """Whether the strength has no value yet. One that has is stored as a float."""
        return self.strength is self._schedule

    def _kernel(
        self, size: int, dtype: str, device: Device, n_decisions: int | None = None
    ) -> Kernel:
        """Return the kernel for rows of `size` scores of the type named `dtype`. For front ends.

        With `n_decisions` it is the kernel for costs per row.
        """
        kernels, key = self._recent_kernels, (size, dtype, device, n_decisions)
        if (kernel := kernels.get(key)) is None:
            if len(kernels) >= _MAX_KERNELS:
                kernels.clear()
            least = min_strength("float64" if dtype == "float64" else "float32")
            strength = self.strength if self.strength > least else 0.0
            self.task.check_size(size)
            task = self.task._for_solvers(size) if n_decisions is None else RowTables(n_decisions)
            problem = Problem(task, self.entropy, strength, size)
            scale = scale_at(self.strength, self.score_scale)
            kernel = kernel_for(problem, device, dtype)
            kernel = kernels[key] = kernel if scale == 1 else replace(kernel, score_scale=scale)
        return kernel

    @cached_property
    def _recent_kernels(self) -> dict[tuple[Any, ...], Kernel]:
        return {}


def read_score_scale(value: object) -> ScoreScale:
    """Check the argument `score_scale`."""
    if not isinstance(value, str):
        return positive_number("score_scale", value)
    if value != "auto":
        raise ValueError(f"score_scale must be a number above 0 or 'auto', got {value!r}")
    return "auto"


def _scalar(name: str, value: SameArray) -> SameArray:
    if value.ndim or not namespace(value).isdtype(value.dtype, ("integral", "real floating")):
        raise TypeError(f"{name} must be a number, got {value.dtype} of shape {value.shape}")
    return value


def check_row_costs(task: Task, costs: tuple[int, ...], scores: tuple[int, ...]) -> None:
    """Raise ValueError unless costs of this shape can go with `task` and scores of that shape."""
    count = task._count_row_decisions(costs[-1] if len(costs) > len(scores) else scores[-1])
    task.check_size(scores[-1])
    if tuple(costs) != (*scores, count):
        raise ValueError(
            f"costs must have shape {(*scores, count)}, as [..., true class, decision], "
            f"got {tuple(costs)}"
        )
