"""The Hamming loss."""

from dataclasses import dataclass

from convfy._core.arrays import as_integers, widen
from convfy._core.backends import Array, namespace
from convfy.errors import positive_number
from convfy.tasks.label_sets import LabelSetTask


@dataclass(frozen=True)
class Hamming(LabelSetTask):
    """The mean over labels of the cost of a false positive or a false negative.

    >>> Hamming(false_negative=4).decide([0.1, 0.3])
    array([0, 1])
    """

    false_positive: float = 1.0
    false_negative: float = 1.0

    def __post_init__(self) -> None:
        for name in ("false_positive", "false_negative"):
            object.__setattr__(self, name, positive_number(name, getattr(self, name)))

    @property
    def threshold(self) -> float:
        """The probability above which a label is worth predicting."""
        return self.false_positive / (self.false_positive + self.false_negative)

    def spread(self, size: int) -> float:
        return (self.false_positive + self.false_negative) / size

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return self.false_negative / size - self.spread(size) * widen(decisions)

    def decision_offset(self, decisions: Array, size: int) -> Array:
        return self.false_positive * namespace(decisions).mean(widen(decisions), axis=-1)

    def set_loss(self, decisions: Array, labels: Array) -> Array:
        wrongly_in, wrongly_out = decisions * (1 - labels), (1 - decisions) * labels
        costs = self.false_positive * wrongly_in + self.false_negative * wrongly_out
        return namespace(costs).mean(costs, axis=-1)

    def best_decision(self, mean: Array) -> Array:
        return as_integers(mean > self.threshold)
