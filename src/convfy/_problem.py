"""The description of a loss that solvers and kernels work from."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, TypeAlias, TypeVar

import numpy as np

from convfy._arrays import backend_of
from convfy._arrays.types import Array, SameArray
from convfy.domains import Domain
from convfy.entropies import Entropy
from convfy.tasks import SingleLabelTask, Task
from convfy.tasks._row_costs import RowTables

if TYPE_CHECKING:
    import typing_extensions

    TaskType = typing_extensions.TypeVar("TaskType", bound=Task, default=Any, covariant=True)
else:
    TaskType = TypeVar("TaskType")  # a default needs Python 3.13


ScoreScale: TypeAlias = float | Literal["auto"]


def scale_at(strength: float | SameArray, score_scale: ScoreScale) -> float | SameArray:
    """Return the number by which the scores are multiplied.

    The best scores jump by the strength at each boundary between decisions, so they have further
    to go than those of cross-entropy. docs/fine-tuning.md compares this rule with four others.
    """
    return 1.0 + 2 * strength**0.5 if score_scale == "auto" else score_scale


def min_strength(dtype: Any) -> float:
    """Return the strength up to which it counts as 0, since the weights would be 0 / 0."""
    return math.pow(np.finfo(dtype).tiny, 0.75)


def decision_shape(task: Task, size: int) -> tuple[int, ...]:
    """Return the shape of one row's decision. A symbolic `size` is read only if it matters."""
    if isinstance(task, SingleLabelTask):
        return task.decision_shape
    return tuple(task.best_decision(np.zeros((1, int(size)))).shape[1:])


@dataclass(frozen=True)
class Problem(Generic[TaskType]):
    """A loss, together with the number of scores in a row."""

    task: TaskType
    entropy: Entropy
    strength: float | SameArray
    """A number, or the JAX scalar of a `ScheduledKernel`."""
    size: int

    @property
    def is_scheduled(self) -> bool:
        """Whether the strength is an array, which Python must not look at."""
        return not isinstance(self.strength, int | float)

    @cached_property
    def domain(self) -> Domain:
        return self.task.domain(self.size)

    @cached_property
    def spread(self) -> float:
        return float(self.task.spread(self.size))

    @property
    def scale(self) -> float:
        """The paper's lambda: what one unit of cost is worth in scores."""
        return self.strength / self.spread

    def row_scale(self, scores: Array) -> SameArray:
        """Return `scale`, or one for each row where masked scores change the spread."""
        spread = self.task._row_spread(scores)
        return self.scale if spread is None else self.strength / spread

    def table(self, scores: Array) -> Array:
        """Return the rows' own costs, or an array of no columns if they have none."""
        if isinstance(self.task, RowTables):
            return self.task.table
        return backend_of(scores).detach(scores)[:, :0]

    def for_rows(self, table: SameArray) -> Self:
        """Return the problem for the rows whose `table` this is. None leaves out any table.

        A table travels as an array, so that transforms and loops over some rows can follow it.
        """
        if not isinstance(self.task, RowTables):
            return self
        task: Any = replace(self.task, table=table)
        return replace(self, task=task)

    def conjugate(self, shifted: Array) -> tuple[Array, Array]:
        """Return the base entropy's conjugate and its gradient, the mean."""
        return self.domain.conjugate(self.entropy, shifted)

    def base_hvp(self, mean: Array, vector: Array) -> Array:
        """Multiply `vector` by the Hessian of `conjugate`, which bounds that of the loss."""
        return self.domain.hvp(self.entropy, mean, vector)

    def convolved_entropy(self, mean: Array, scores: Array) -> Array:
        """Return the base entropy less the scaled Bayes risk: the loss's part without scores."""
        value = self.domain.entropy(self.entropy, mean)
        if not self.is_scheduled and self.strength == 0:
            return value
        best = self.task.best_decision(backend_of(mean).detach(mean))
        return value - self.row_scale(scores) * self.task.risk(best, mean)

    def class_entropies(self, scores: SameArray) -> SameArray:
        """Return `convolved_entropy` at each class, for a task with one class per row."""
        backend = backend_of(scores)
        if self.is_scheduled:
            entropies = self._entropies_with(backend.constant(self._min_losses, scores))
        else:
            entropies = backend.constant(self._class_entropies, scores)
        if isinstance(self.task, RowTables):
            return entropies - self.strength * backend.xp.min(self.task.table, axis=1)
        return entropies

    @cached_property
    def _class_entropies(self) -> np.ndarray:
        return np.asarray(self._entropies_with(self._min_losses))

    @property
    def _min_losses(self) -> np.ndarray:
        assert isinstance(self.task, SingleLabelTask)
        return self.task._least_losses(self.size)

    def _entropies_with(self, least_losses: Array) -> Array:
        absent, present = np.asarray(self.entropy.term(np.array([0.0, 1.0])))
        return float(present + (self.size - 1) * absent) - self.scale * least_losses
