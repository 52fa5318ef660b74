"""The top-k error."""

from dataclasses import dataclass

from convfy._arrays import multi_hot, namespace, top_k_indices
from convfy._arrays.types import Array
from convfy._checks import whole_number
from convfy._serialization import register
from convfy.tasks._single_label import SingleLabelTask


@register
@dataclass(frozen=True)
class TopK(SingleLabelTask):
    """It costs 1 if the class is not among `k` guesses. A decision is k class indices, best first.

    >>> TopK(2).decide([0.2, 0.1, 0.7])
    array([2, 0])
    """

    k: int
    can_be_right = _is_symmetric = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "k", whole_number("k", self.k, 1))

    @property
    def decision_shape(self) -> tuple[int, ...]:
        return (self.k,)

    def check_size(self, size: int) -> None:
        if size <= self.k:
            raise ValueError(f"k must be less than the {size} classes, got {self.k}")

    def spread(self, size: int) -> float:
        return 1.0

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return ~multi_hot(decisions, size)

    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        return ~namespace(decisions).any(decisions == classes[..., None], axis=-1)

    def best_decision(self, mean: Array) -> Array:
        return top_k_indices(mean, self.k)

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        return self.best_decision(scores)
