"""The interface that every discrete loss implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from convfy._arrays import Array, backend_of, cast, dot, fill_rows, keeps_sharding, widen
from convfy._checks import raise_if_any
from convfy.domains import Domain
from convfy.tasks._names import in_order_of

NO_DECISION = -1
"""What stands for the decision of a row whose scores are NaN."""


class Task(ABC):
    """A discrete loss, written as an inner product of two encodings and two offsets.

        loss(decision, label) = <label_encoding(label), loss_encoding(decision)>
                                + decision_offset(decision) + label_offset(label)

    A model gives one score for each coordinate of the encodings; `size` is their number. Methods
    take arrays with any batch axes in front. A task is an immutable, hashable, picklable value.
    """

    array_api: ClassVar[bool] = False
    """Whether the methods take torch and JAX arrays as well as NumPy's. If not, convfy copies
    arrays to NumPy and back, which `jax.jit` and `jax.vmap` do not allow."""

    @abstractmethod
    def domain(self, size: int) -> Domain:
        """Return the set in which the label encodings lie."""

    @abstractmethod
    def spread(self, size: int) -> float:
        """Return the most by which one coordinate of the loss encoding varies over decisions."""

    @abstractmethod
    def label_encoding(self, labels: Array, size: int) -> Array:
        """Return the point of the domain that stands for each label."""

    @abstractmethod
    def loss_encoding(self, decisions: Array, size: int) -> Array:
        """Return the vector that stands for each decision."""

    @abstractmethod
    def best_decision(self, mean: Array) -> Array:
        """Return a decision of least risk for each mean, as integers."""

    def decision_offset(self, decisions: Array, size: int) -> Array:
        """Return the part of the loss that depends on the decision alone."""
        return 0.0

    def label_offset(self, labels: Array, size: int) -> Array:
        """Return the part of the loss that depends on the label alone."""
        return 0.0

    @property
    def size(self) -> int | None:
        """The number of scores, or None if the task takes it from its arguments."""
        return None

    def count_scores(self, labels: Array) -> int:
        """Return the number of scores that go with `labels`, for `loss` and the estimators."""
        if self.size is None:
            raise TypeError(
                f"{type(self).__name__} does not say how many scores it has: define "
                "count_scores(labels) on it"
            )
        return self.size

    @keeps_sharding
    def loss(self, decisions: Array, labels: Array, size: int | None = None, /) -> Array:
        """Return the discrete loss of each decision. By default it follows from the encodings."""
        backend = backend_of(decisions)
        decisions = backend.asarray(decisions)
        labels = backend.asarray(labels, decisions)
        task, size = portable(self), size or self.count_scores(labels)
        risk = task.risk(decisions, widen(task.label_encoding(labels, size)))
        return risk + task.label_offset(labels, size)

    @property
    def class_names(self) -> tuple[Hashable, ...] | None:
        """What each score stands for, if the task names them."""
        return None

    def _by_name(self, values: Array, argument: str, is_row: bool = True) -> Array:
        """Put the columns of a table in the order of `class_names`; see `in_order_of`."""
        names = self.class_names
        return values if names is None else in_order_of(names, values, argument, is_row)

    def _read_masks(self, scores: Array) -> Array:
        """Return `scores` with -inf for each mask, if the loss depends on their number."""
        return scores

    def _row_spread(self, scores: Array) -> Array:
        """Return each row's spread if masked scores change it, and otherwise None."""
        return None

    def check_size(self, size: int) -> None:
        """Raise ValueError if the task cannot have `size` scores in a row."""
        if size < 1:
            raise ValueError(f"scores must have at least one value in each row, got {size}")

    def count_decisions(self, size: int) -> int | None:
        """Return the number of decisions if it is small, which lets solvers save memory."""
        return None

    def _read_labels(self, labels: Array, scores: Array) -> Array:
        """Check `labels` against `scores` and encode them. A bad label raises, or gives NaN."""
        encoded = self.label_encoding(labels, scores.shape[-1])
        if encoded.shape != scores.shape:
            raise ValueError(
                f"labels of shape {tuple(labels.shape)} do not fit scores of shape "
                f"{tuple(scores.shape)}: their encoding has shape {tuple(encoded.shape)}"
            )
        return self._read_mean(
            cast(encoded, scores.dtype), "labels" if encoded is labels else "the encoding of labels"
        )

    def _read_mean(self, mean: Array, name: str) -> Array:
        """Check that each row of the argument `name` is in the domain. Else raise, or give NaN."""
        domain = self.domain(mean.shape[-1])
        outside = ~domain.contains(mean)
        raise_if_any(outside, name, mean, domain.rule)
        return domain._rounded_in(fill_rows(outside, float("nan"), mean))

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        """Return a decision of least risk, giving ties in `mean` to the higher score."""
        return self.best_decision(mean)

    @keeps_sharding
    def risk(self, decisions: Array, mean: Array) -> Array:
        """Return the expected loss of each decision under `mean`, less the label offset."""
        size = mean.shape[-1]
        encoding = cast(self.loss_encoding(decisions, size), mean.dtype)
        return cast(dot(mean, encoding) + self.decision_offset(decisions, size), mean.dtype)

    @keeps_sharding
    def decide(self, mean: Array) -> Array:
        """Return the Bayes decision for each mean, such as a row of class probabilities.

        The columns of a table are matched with the task's classes, if it names them. A row that
        holds NaN gets `NO_DECISION`.
        """
        backend = backend_of(mean)
        xp = backend.xp
        mean = backend.asarray(self._by_name(mean, "mean"))
        if mean.ndim == 0:
            raise ValueError(f"mean must have at least one axis, got the scalar {mean}")
        self.check_size(mean.shape[-1])
        mean = widen(mean)
        missing = xp.any(xp.isnan(mean), axis=-1)
        domain = self.domain(mean.shape[-1])
        outside = ~domain.contains(mean)
        raise_if_any(outside & ~missing, "mean", mean, domain.rule)
        decisions = portable(self).best_decision(fill_rows(outside, 0.0, mean))
        return fill_rows(outside, NO_DECISION, decisions)


@dataclass(frozen=True)
class ThroughNumPy(Task):
    """`task`, with each call's array copied to NumPy and the result copied back."""

    task: Task
    array_api: ClassVar[bool] = True

    @property
    def name(self) -> str:
        return type(self.task).__name__

    def _call(self, method: Callable[..., Array], array: Array, *size: int) -> Array:
        def on_numpy(values: np.ndarray) -> tuple[np.ndarray]:
            result = np.asarray(method(values, *size))
            return (result if result.ndim else np.full(len(values), result),)

        # One more batch axis, for vmap to join its own with.
        return backend_of(array).call_on_host(on_numpy, array[None], name=self.name)[0][0]

    def domain(self, size: int) -> Domain:
        return self.task.domain(size)

    def spread(self, size: int) -> float:
        return self.task.spread(size)

    def check_size(self, size: int) -> None:
        self.task.check_size(size)

    def count_decisions(self, size: int) -> int | None:
        return self.task.count_decisions(size)

    def label_encoding(self, labels: Array, size: int) -> Array:
        return self._call(self.task.label_encoding, labels, size)

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return self._call(self.task.loss_encoding, decisions, size)

    def decision_offset(self, decisions: Array, size: int) -> Array:
        return self._call(self.task.decision_offset, decisions, size)

    def label_offset(self, labels: Array, size: int) -> Array:
        return self._call(self.task.label_offset, labels, size)

    def best_decision(self, mean: Array) -> Array:
        return self._call(self.task.best_decision, mean)


def portable(task: Task) -> Task:
    """Return `task` in a form that takes the arrays of every back end."""
    return task if task.array_api else ThroughNumPy(task)
