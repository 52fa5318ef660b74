"""Classification with a reject option."""

from dataclasses import dataclass

from convfy._arrays import namespace, widen
from convfy._arrays.types import Array
from convfy._checks import finite_number, whole_number
from convfy._serialization import register
from convfy.tasks._single_label import SingleLabelTask


@register
@dataclass(frozen=True)
class Reject(SingleLabelTask):
    """A mistake costs 1, and declining to answer costs `cost`, between 0 and 1.

    A decision is a class index, or the number of classes for "reject". Scores and probabilities
    show that number, but class indices do not, so `loss` needs `n_classes`, here or in the call.

    >>> Reject(0.2).decide([[0.9, 0.1], [0.6, 0.4]])
    array([0, 2])
    >>> Reject(0.2, n_classes=2).loss([0, 2, 1], [0, 0, 0])
    array([0. , 0.2, 1. ])
    """

    cost: float
    n_classes: int | None = None
    can_be_right = _is_symmetric = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "cost", finite_number("cost", self.cost))
        if not 0 < self.cost < 1:
            raise ValueError(
                f"cost must be above 0 and below 1, the cost of a mistake, got {self.cost}"
            )
        if self.n_classes is not None:
            object.__setattr__(self, "n_classes", whole_number("n_classes", self.n_classes, 2))

    def __repr__(self) -> str:
        count = "" if self.n_classes is None else f", n_classes={self.n_classes}"
        return f"{type(self).__name__}(cost={self.cost}{count})"

    @property
    def size(self) -> int | None:
        return self.n_classes

    def spread(self, size: int) -> float:
        return 1.0

    def count_decisions(self, size: int) -> int:
        return size + 1

    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        if size is None:
            raise ValueError(
                'n_classes is needed to tell "reject" from a class, which class indices do not '
                f"show: use loss(decisions, labels, n_classes=...) or Reject({self.cost}, "
                "n_classes=...)"
            )
        xp = namespace(decisions)
        return xp.where(decisions == size, self.cost, widen(decisions != classes))

    def best_decision(self, mean: Array) -> Array:
        return self._best_decision_by_scores(mean, mean)

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        xp = namespace(mean)
        sure = xp.max(mean, axis=-1) >= 1 - self.cost
        return xp.where(sure, xp.argmax(scores, axis=-1), mean.shape[-1])

    def _extra_decisions(self) -> list[str]:
        return ["reject"]
