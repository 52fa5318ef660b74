"""The 0-1 loss."""

from dataclasses import dataclass

from convfy._arrays import Array, namespace, one_hot
from convfy.tasks._single_label import SingleLabelTask


@dataclass(frozen=True)
class ZeroOne(SingleLabelTask):
    """Every mistake costs 1: the task for accuracy. A decision is a class index.

    >>> ZeroOne().loss([0, 2], [0, 1])
    array([0., 1.])
    """

    can_be_right = True

    def spread(self, size: int) -> float:
        return 1.0

    def count_decisions(self, size: int) -> int:
        return size

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return ~one_hot(decisions, size)

    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        return decisions != classes

    def best_decision(self, mean: Array) -> Array:
        return namespace(mean).argmax(mean, axis=-1)

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        return self.best_decision(scores)
