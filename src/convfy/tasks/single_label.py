"""What the tasks with one class per row have in common."""

from abc import abstractmethod
from typing import ClassVar

import numpy as np

from convfy._core.arrays import as_integers, cast, dot, fill_rows, one_hot, positions, widen
from convfy._core.backends import Array, backend_of, keeps_sharding
from convfy.domains import Domain, Simplex
from convfy.errors import refuse
from convfy.tasks.base import NO_DECISION, Task


def read_indices(name: str, values: Array, count: int | None) -> tuple[Array, Array]:
    """Check that `values` are whole numbers from 0 to below `count`.

    Returns them as integers, and a mask of the bad ones (set to 0) where raising is impossible.
    """
    backend = backend_of(values)
    xp = backend.xp
    if not xp.isdtype(values.dtype, ("bool", "integral", "real floating")):
        raise TypeError(
            f"{name} must be indices, got values of type {values.dtype}; "
            "encode names as 0, 1, ... or use convfy.sklearn, which takes names"
        )
    numbers = widen(backend.detach(values))
    good = (numbers >= 0) & (numbers < (count or xp.inf)) & (numbers == xp.floor(numbers))
    limit = "up" if count is None else f"to {count - 1}"
    refuse(~good, name, values, f"{name} must be whole numbers from 0 {limit}")
    return as_integers(xp.where(good, numbers, 0.0)), ~good


class SingleLabelTask(Task):
    """A task with one score per class. A label is a class index or a row of probabilities."""

    array_api: ClassVar[bool] = True
    can_be_right: ClassVar[bool] = False
    """Whether each class is known to have a decision of loss 0, and none of less."""

    def domain(self, size: int) -> Domain:
        return Simplex()

    @property
    def decision_shape(self) -> tuple[int, ...]:
        """The shape of one decision."""
        return ()

    @abstractmethod
    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        """Return the loss of each decision for a class index; both have been checked."""

    def least_losses(self, size: int) -> np.ndarray:
        """Return the least loss that any decision has for each class."""
        if self.can_be_right:
            return np.zeros(size)
        means = (np.eye(1, size, index)[0] for index in range(size))
        return np.array([self.risk(self.best_decision(mean), mean) for mean in means])

    def check_size(self, size: int) -> None:
        if self.size is not None and size != self.size:
            raise ValueError(
                f"the task has {self.size} classes, but the last axis has length {size}"
            )
        if size < 2:
            raise ValueError(
                f"scores need one value for each of at least 2 classes on the last axis, got {size}"
            )

    def label_encoding(self, labels: Array, size: int) -> Array:
        return one_hot(labels, size)

    def read_labels(self, labels: Array, scores: Array) -> Array:
        """Read rows of probabilities. Class indices are never written out as rows."""
        if labels.shape != scores.shape:
            raise ValueError(
                f"labels must have shape {tuple(scores.shape[:-1])} (class indices) or "
                f"{tuple(scores.shape)} (probabilities), got {tuple(labels.shape)}"
            )
        return self.read_mean(cast(labels, scores.dtype), "labels")

    @keeps_sharding
    def loss(self, decisions: Array, labels: Array, n_classes: int | None = None) -> Array:
        """Return the loss of each decision, or its expected loss for a row of probabilities.

        `NO_DECISION` gives NaN. With `n_classes`, indices are checked against it.
        """
        backend = backend_of(decisions)
        decisions = backend.asarray(decisions)
        labels = backend.asarray(self.by_name(labels, "labels", is_row=False), decisions)
        xp, batch = backend.xp, decisions.shape[: decisions.ndim - len(self.decision_shape)]
        soft = labels.ndim == len(batch) + 1
        if labels.shape[: labels.ndim - soft] + self.decision_shape != decisions.shape:
            raise ValueError(
                f"labels of shape {tuple(labels.shape)} do not fit decisions of shape "
                f"{tuple(decisions.shape)}"
            )
        size = labels.shape[-1] if soft else n_classes or self.size
        if size is not None:
            self.check_size(size)
        missing = widen(decisions) == NO_DECISION
        count = size and (self.count_decisions(size) or size)
        decisions, bad = read_indices("decisions", fill_rows(missing, 0, decisions), count)
        unknown = xp.any(missing | bad, axis=-1) if self.decision_shape else missing | bad
        if soft:
            mean = self.read_mean(widen(labels), "labels")
            decisions = xp.expand_dims(decisions, axis=len(batch))
            losses = widen(self.class_loss(decisions, positions(mean.shape[-1], mean), size))
            return fill_rows(unknown, xp.nan, dot(losses, mean))
        classes, bad_class = read_indices("labels", labels, size)
        losses = widen(self.class_loss(decisions, classes, size))
        return fill_rows(unknown | bad_class, xp.nan, losses)
