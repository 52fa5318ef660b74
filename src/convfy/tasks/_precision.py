"""Precision at k."""

from dataclasses import dataclass

from convfy._arrays import as_integers, dot, multi_hot, namespace, top_k_indices, widen
from convfy._arrays.types import Array, SameArray
from convfy._checks import raise_if_any, whole_number
from convfy._serialization import register
from convfy.tasks._label_sets import LabelSetTask


@register
@dataclass(frozen=True)
class PrecisionAtK(LabelSetTask):
    """The share of `k` chosen labels that are wrong. A decision is a row with k ones.

    >>> PrecisionAtK(2).loss([1, 1, 0], [1, 0, 1])
    array(0.5)
    """

    k: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number("k", self.k, 1))

    def check_size(self, size: int) -> None:
        if size <= self.k:
            raise ValueError(f"k must be less than the {size} labels, got {self.k}")

    def spread(self, size: int) -> float:
        return 1 / self.k

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return -widen(decisions) / self.k

    def label_offset(self, labels: Array, size: int) -> SameArray:
        return 1.0

    def set_loss(self, decisions: Array, labels: Array) -> Array:
        chosen = namespace(decisions).sum(decisions, axis=-1)
        raise_if_any(chosen > self.k, "the count of ones in decisions", chosen, f"k is {self.k}")
        return 1 - dot(decisions, labels) / self.k

    def best_decision(self, mean: Array) -> Array:
        return as_integers(multi_hot(top_k_indices(mean, self.k), mean.shape[-1]))

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        return self.best_decision(scores)
