"""Ranking by normalised discounted cumulative gain."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from convfy._arrays import (
    argsort_descending,
    backend_of,
    cast,
    dot,
    fill_rows,
    keeps_sharding,
    namespace,
    positions,
    widen,
)
from convfy._arrays.scores import is_masked
from convfy._arrays.types import Array, ArrayLike, SameArray
from convfy._checks import raise_if_any, whole_number
from convfy._serialization import register
from convfy.domains import Cube, Domain
from convfy.tasks._base import Task, without_ignored
from convfy.tasks._label_sets import read_pair
from convfy.tasks._single_label import read_indices


@register
@dataclass(frozen=True)
class NDCG(Task):
    """1 less the NDCG of the first `k` places, or of all. A label is a gain for each item.

    A decision is all item indices, best first. A list without any gain has loss 1. To pad a list,
    give the extra items the score -inf, or any from -1e4 down: their gains are not read, and the
    row has the loss of the shorter list.

    >>> NDCG().loss([1, 0], [3, 0]).round(4)
    np.float64(0.3691)
    """

    k: int | None = None
    array_api: ClassVar[bool] = True
    _label_axes = 1

    def __post_init__(self) -> None:
        if self.k is not None:
            object.__setattr__(self, "k", whole_number("k", self.k, 1))

    def domain(self, size: int) -> Domain:
        return Cube()

    def check_size(self, size: int) -> None:
        if size < 2:
            raise ValueError(f"scores need at least 2 items on the last axis, got {size}")

    def count_scores(self, labels: Array) -> int:
        return int(labels.shape[-1])

    def _discounts(self, places: Array) -> SameArray:
        """Return the weight of each place, counted from 0."""
        xp = namespace(places)
        return xp.where(places < (self.k or xp.inf), 1 / xp.log2(widen(places) + 2), 0.0)

    def spread(self, size: int) -> float:
        return 1 - float(self._discounts(np.array(size - 1)))

    def _read_masks(self, scores: Array) -> Array:
        return namespace(scores).where(is_masked(scores), -np.inf, scores)

    def _row_spread(self, scores: Array) -> Array:
        xp = namespace(scores)
        length = xp.sum(widen(scores != -xp.inf), axis=-1)
        # With one item there is nothing to rank, and the task drops out of the loss.
        return cast(xp.where(length > 1, 1 - self._discounts(length - 1), xp.inf), scores.dtype)

    def label_encoding(self, labels: Array, size: int) -> Array:
        xp, gains = namespace(labels), widen(labels)
        bad = ~((gains >= 0) & (gains < xp.inf))
        raise_if_any(bad, "labels", labels, "gains must be finite and not negative")
        gains = xp.where(bad, xp.nan, gains)
        discounts = self._discounts(positions(gains.shape[-1], gains))
        ideal = -dot(xp.sort(-gains, axis=-1, stable=False), discounts)[..., None]
        return gains / xp.where(ideal == 0, 1.0, ideal)

    def _read_labels(self, labels: Array, scores: Array) -> SameArray:
        if labels.shape == scores.shape:
            labels = namespace(scores).where(scores == -np.inf, 0, labels)
        return super()._read_labels(labels, scores)

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return -self._discounts(namespace(decisions).argsort(decisions, axis=-1, stable=False))

    def label_offset(self, labels: Array, size: int) -> SameArray:
        return 1.0

    def best_decision(self, mean: Array) -> Array:
        return argsort_descending(mean)

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        return argsort_descending(scores)

    @keeps_sharding
    def loss(self, decisions: ArrayLike, labels: ArrayLike, size: int | None = None) -> SameArray:
        """Return the loss of each ranking. `NO_DECISION` gives NaN.

        A label of -100 is no gain, and a whole row of them gives 0.
        """
        decisions, labels, missing = read_pair(decisions, labels)
        xp, size = backend_of(decisions).xp, decisions.shape[-1]
        decisions, _ = read_indices("decisions", decisions, size)
        repeats = xp.any(xp.sort(decisions, axis=-1) != positions(size, decisions), axis=-1)
        raise_if_any(repeats & ~missing, "decisions", decisions, "a ranking lists each item once")
        labels, ignored = without_ignored(labels)
        gain = -dot(self.label_encoding(labels, size), self.loss_encoding(decisions, size))
        losses = fill_rows(repeats | missing, xp.nan, 1 - gain)
        return fill_rows(xp.all(ignored, axis=-1), 0.0, losses)
