"""The description of a loss that solvers and kernels work from."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from convfy._core.backends import Array, backend_of
from convfy.domains import Domain
from convfy.entropies import Entropy
from convfy.tasks import SingleLabelTask, Task
from convfy.tasks.row_costs import RowTables


@dataclass(frozen=True)
class Problem:
    """A loss, together with the number of scores in a row."""

    task: Task
    entropy: Entropy
    strength: float
    size: int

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

    def row_scale(self, scores: Array) -> Array:
        """Return `scale`, or one for each row where masked scores change the spread."""
        spread = self.task.row_spread(scores)
        return self.scale if spread is None else self.strength / spread

    def table(self, scores: Array) -> Array:
        """Return the rows' own costs, or an array of no columns if they have none."""
        if isinstance(self.task, RowTables):
            return self.task.table
        return backend_of(scores).detach(scores)[:, :0]

    def for_rows(self, table: Array) -> Self:
        """Undo `table`: return the problem for the rows that have it. None leaves out any table.

        A table travels as an array, so that transforms and loops over some rows can follow it.
        """
        if not isinstance(self.task, RowTables):
            return self
        return replace(self, task=replace(self.task, table=table))

    def conjugate(self, shifted: Array) -> tuple[Array, Array]:
        """Return the base entropy's conjugate and its gradient, the mean."""
        return self.domain.conjugate(self.entropy, shifted)

    def base_hvp(self, mean: Array, vector: Array) -> Array:
        """Multiply `vector` by the Hessian of `conjugate`, which bounds that of the loss."""
        return self.domain.hvp(self.entropy, mean, vector)

    def convolved_entropy(self, mean: Array, scores: Array) -> Array:
        """Return the base entropy less the scaled Bayes risk: the loss's part without scores."""
        value = self.domain.entropy(self.entropy, mean)
        if self.strength == 0:
            return value
        best = self.task.best_decision(backend_of(mean).detach(mean))
        return value - self.row_scale(scores) * self.task.risk(best, mean)

    def class_entropies(self, scores: Array) -> Array:
        """Return `convolved_entropy` at each class, for a task with one class per row."""
        backend = backend_of(scores)
        entropies = backend.constant(self._class_entropies, scores)
        if isinstance(self.task, RowTables):
            return entropies - self.strength * backend.xp.min(self.task.table, axis=1)
        return entropies

    @cached_property
    def _class_entropies(self) -> np.ndarray:
        assert isinstance(self.task, SingleLabelTask)
        term = self.entropy.term(np.array([0.0, 1.0]))
        base = term[1] + (self.size - 1) * term[0]
        return np.asarray(base - self.scale * self.task.least_losses(self.size))
