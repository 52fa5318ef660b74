"""The description of a loss that solvers and kernels work from."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from convfy.backends import Array
from convfy.entropies import Entropy
from convfy.tasks import SingleLabelTask, Task


@dataclass(frozen=True)
class Problem:
    """A loss, together with the number of scores in a row."""

    task: Task
    entropy: Entropy
    strength: float
    size: int

    @cached_property
    def spread(self) -> float:
        return self.task.spread(self.size)

    @property
    def scale(self) -> float:
        """The paper's lambda: what one unit of cost is worth in scores."""
        return self.strength / self.spread

    @cached_property
    def class_entropies(self) -> np.ndarray:
        """`convolved_entropy` at each class, for a task with one class per row."""
        assert isinstance(self.task, SingleLabelTask)
        term = self.entropy.term(np.array([0.0, 1.0]))
        base = term[1] + (self.size - 1) * term[0]
        return np.asarray(base - self.scale * self.task.least_losses(self.size))

    def conjugate(self, shifted: Array) -> tuple[Array, Array]:
        """Return the base entropy's conjugate and its gradient, the mean."""
        return self.task.domain.conjugate(self.entropy, shifted)

    def base_hvp(self, mean: Array, vector: Array) -> Array:
        """Multiply `vector` by the Hessian of `conjugate`, which bounds that of the loss."""
        return self.task.domain.hvp(self.entropy, mean, vector)

    def convolved_entropy(self, mean: Array) -> Array:
        """Return the base entropy less the scaled Bayes risk: the loss's part without scores."""
        value = self.task.domain.entropy(self.entropy, mean)
        if self.strength == 0:
            return value
        return value - self.scale * self.task.risk(self.task.best_decision(mean), mean)
