"""The 0-1 loss."""

from dataclasses import dataclass

from convfy._arrays import namespace
from convfy._arrays.types import Array
from convfy._serialization import register
from convfy.tasks._single_label import SingleLabelTask


@register
@dataclass(frozen=True)
class ZeroOne(SingleLabelTask):
    """Every mistake costs 1: the task for accuracy. A decision is a class index.

    >>> ZeroOne().loss([0, 2], [0, 1])
    array([0., 1.])
    """

    can_be_right = _is_error_rate = _is_symmetric = True

    def spread(self, size: int) -> float:
        return 1.0

    def count_decisions(self, size: int) -> int:
        return size

    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        return decisions != classes

    def best_decision(self, mean: Array) -> Array:
        return namespace(mean).argmax(mean, axis=-1)

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        return self.best_decision(scores)

    def _count_row_decisions(self, given: int) -> int:
        return max(2, given)
