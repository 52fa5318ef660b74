"""The F-measure of each row."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from convfy._arrays import (
    argsort_descending,
    as_integers,
    cast,
    dot,
    fill_rows,
    matmul,
    namespace,
    one_hot,
    positions,
    widen,
)
from convfy._arrays.types import Array, SameArray
from convfy._checks import finite_number, positive_number, raise_if_any, whole_number
from convfy._serialization import register
from convfy.domains import Domain, Product
from convfy.tasks._label_sets import LabelSetTask, read_indicators


@register
@dataclass(frozen=True)
class FBeta(LabelSetTask):
    """1 less the F-measure of each row's label set, as scikit-learn's `average="samples"`.

    The best set depends on how many labels a row has. So each label has a softmax of its own, over
    "absent" and "present in a set of 1, 2, ..., `max_labels`", and one last score stands for the
    empty set. `n_scores` gives their number.

    Args:
        beta: how many times as much recall matters as precision.
        zero_division: the F-measure of an empty set against an empty set, from 0 to 1.
        max_labels: the most labels that a row can have; by default, all of them.

    >>> FBeta().loss([1, 1, 0], [1, 0, 0]).round(4)
    np.float64(0.3333)
    >>> FBeta(max_labels=2).n_scores(5)
    16
    """

    beta: float = 1.0
    zero_division: float = 1.0
    max_labels: int | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "beta", positive_number("beta", self.beta))
        object.__setattr__(
            self, "zero_division", finite_number("zero_division", self.zero_division)
        )
        if not 0 <= self.zero_division <= 1:
            raise ValueError(f"zero_division must be from 0 to 1, got {self.zero_division}")
        if self.max_labels is not None:
            object.__setattr__(self, "max_labels", whole_number("max_labels", self.max_labels, 1))

    def n_scores(self, n_labels: int) -> int:
        """Return how many scores a model must give for `n_labels` labels."""
        return n_labels * ((self.max_labels or n_labels) + 1) + 1

    def count_scores(self, labels: Array) -> int:
        return self.n_scores(labels.shape[-1])

    def _for_labels(self, labels: np.ndarray) -> Self:
        if self.max_labels is not None:
            return self
        return self._replaced(max_labels=max(1, int(read_indicators("y", labels).sum(1).max())))

    def _layout(self, size: int) -> tuple[int, int]:
        """Return the number of labels, and the number of scores for each."""
        if self.max_labels is None:
            return math.isqrt(size), math.isqrt(size) + 1
        return (size - 1) // (self.max_labels + 1), self.max_labels + 1

    def check_size(self, size: int) -> None:
        if size < 3 or self.n_scores(self._layout(size)[0]) != size:
            raise ValueError(
                f"{self} needs task.n_scores(number of labels) scores in a row, such as "
                f"{self.n_scores(3)} for 3 labels, got {size}"
            )

    def domain(self, size: int) -> Domain:
        return Product(*self._layout(size))

    def spread(self, size: int) -> float:
        return 1.0  # one right label out of one, against none

    def _blocks(self, mean: Array) -> Array:
        return mean[..., :-1].reshape((*mean.shape[:-1], *self._layout(mean.shape[-1])))

    def _joined(self, blocks: Array, empty: Array) -> Array:
        flat = blocks.reshape((*blocks.shape[:-2], blocks.shape[-2] * blocks.shape[-1]))
        return namespace(flat).concat([flat, cast(empty, flat.dtype)], axis=-1)

    def _credit(self, chosen: Array, width: int) -> Array:
        """Return what a right label adds to F, by the true set's size, among `chosen` labels."""
        xp, counts = namespace(chosen), widen(positions(width, chosen))
        shared = (1 + self.beta**2) / (self.beta**2 * xp.where(counts > 0, counts, 1.0) + chosen)
        return xp.where(counts > 0, shared, 0.0)

    def label_encoding(self, labels: Array, size: int) -> Array:
        (n_labels, width), xp = self._layout(size), namespace(labels)
        if labels.shape[-1:] != (n_labels,):
            raise ValueError(
                f"{size} scores stand for {n_labels} labels, but labels has shape "
                f"{tuple(labels.shape)}; see task.n_scores"
            )
        labels = read_indicators("labels", labels)
        count = xp.sum(labels, axis=-1)
        raise_if_any(count >= width, "the count of labels", count, f"max_labels is {width - 1}")
        blocks = widen(one_hot(labels * count[..., None], width))
        return fill_rows(~(count < width), xp.nan, self._joined(blocks, count[..., None] == 0))

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        decisions = widen(decisions)
        chosen = namespace(decisions).sum(decisions, axis=-1, keepdims=True)
        credit = self._credit(chosen, self._layout(size)[1])
        blocks = decisions[..., None] * credit[..., None, :]
        return -self._joined(blocks, self.zero_division * widen(chosen == 0))

    def label_offset(self, labels: Array, size: int) -> SameArray:
        return 1.0

    def label_marginals(self, mean: Array) -> SameArray:
        return namespace(mean).sum(self._blocks(mean)[..., 1:], axis=-1)

    def set_loss(self, decisions: Array, labels: Array) -> Array:
        xp = namespace(labels)
        total = xp.sum(self.beta**2 * labels + decisions, axis=-1)
        measure = (1 + self.beta**2) * dot(decisions, labels) / xp.where(total == 0, 1.0, total)
        return 1 - xp.where(total == 0, self.zero_division, measure)

    def best_decision(self, mean: Array) -> Array:
        # For each size of decision the best labels are the top ones (Dembczynski et al., 2011).
        xp, blocks = namespace(mean), self._blocks(widen(mean))
        n_labels, width = blocks.shape[-2:]
        places = positions(n_labels, mean)
        credit = self._credit(widen(places[:, None] + 1), width)
        gains = matmul(
            credit, xp.matrix_transpose(blocks)
        )  # [..., size of the decision - 1, label]
        ranked = xp.sort(-gains, axis=-1, stable=False)
        totals = -dot(ranked, widen(places <= places[:, None]))
        empty = self.zero_division * widen(mean[..., -1:])
        chosen = xp.argmax(xp.concat([empty, totals], axis=-1), axis=-1)[..., None]
        best_gains = matmul(widen(places + 1 == chosen)[..., None, :], gains)[..., 0, :]
        return as_integers(xp.argsort(argsort_descending(best_gains), axis=-1) < chosen)
