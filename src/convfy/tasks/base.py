"""The interface that every discrete loss implements."""

from abc import ABC, abstractmethod

from convfy.arrays import cast, dot, fill_rows, widen
from convfy.backends import Array, backend_of
from convfy.domains import Domain
from convfy.errors import refuse

NO_DECISION = -1
"""What stands for the decision of a row whose scores are NaN."""


class Task(ABC):
    """A discrete loss, written as an inner product of two encodings and two offsets.

        loss(decision, label) = <label_encoding(label), loss_encoding(decision)>
                                + decision_offset(decision) + label_offset(label)

    A model gives one score for each coordinate of the encodings; `size` is their number. Methods
    take arrays with any batch axes in front. A task is an immutable, hashable, picklable value.
    """

    @property
    @abstractmethod
    def domain(self) -> Domain:
        """The set in which the label encodings lie."""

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

    @abstractmethod
    def loss(self, decisions: Array, labels: Array) -> Array:
        """Return the discrete loss of each decision."""

    def decision_offset(self, decisions: Array, size: int) -> Array:
        """Return the part of the loss that depends on the decision alone."""
        return 0.0

    def label_offset(self, labels: Array, size: int) -> Array:
        """Return the part of the loss that depends on the label alone."""
        return 0.0

    def check_size(self, size: int) -> None:
        """Raise ValueError if the task cannot have `size` scores in a row."""
        if size < 1:
            raise ValueError(f"scores must have at least one value in each row, got {size}")

    def count_decisions(self, size: int) -> int | None:
        """Return the number of decisions if it is small, which lets solvers save memory."""
        return None

    def read_labels(self, labels: Array, scores: Array) -> Array:
        """Check `labels` against `scores` and encode them. A bad label raises, or gives NaN."""
        encoded = backend_of(scores).asarray(self.label_encoding(labels, scores.shape[-1]), scores)
        if encoded.shape != scores.shape:
            raise ValueError(
                f"labels of shape {tuple(labels.shape)} do not fit scores of shape "
                f"{tuple(scores.shape)}: their encoding has shape {tuple(encoded.shape)}"
            )
        return self.read_mean(cast(encoded, scores.dtype), "the encoding of labels")

    def read_mean(self, mean: Array, name: str) -> Array:
        """Check that each row of the argument `name` is in the domain. Else raise, or give NaN."""
        outside = ~self.domain.contains(mean)
        refuse(outside, name, mean, self.domain.rule)
        return self.domain.rounded_in(fill_rows(outside, float("nan"), mean))

    def best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        """Return a decision of least risk, giving ties in `mean` to the higher score."""
        return self.best_decision(mean)

    def risk(self, decisions: Array, mean: Array) -> Array:
        """Return the expected loss of each decision under `mean`, less the label offset."""
        size = mean.shape[-1]
        encoding = cast(self.loss_encoding(decisions, size), mean.dtype)
        return cast(dot(mean, encoding) + self.decision_offset(decisions, size), mean.dtype)

    def decide(self, mean: Array) -> Array:
        """Return the Bayes decision for each mean, such as a row of class probabilities.

        A row that holds NaN gets `NO_DECISION`.
        """
        backend = backend_of(mean)
        xp = backend.xp
        mean = backend.asarray(mean)
        if mean.ndim == 0:
            raise ValueError(f"mean must have at least one axis, got the scalar {mean}")
        self.check_size(mean.shape[-1])
        mean = widen(mean)
        missing = xp.any(xp.isnan(mean), axis=-1)
        outside = ~self.domain.contains(mean)
        refuse(outside & ~missing, "mean", mean, self.domain.rule)
        return fill_rows(outside, NO_DECISION, self.best_decision(fill_rows(outside, 0.0, mean)))
