"""The Hamming loss."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from convfy._arrays import as_integers, backend_of, cast, namespace, widen
from convfy._arrays.types import Array, SameArray
from convfy._checks import positive_number
from convfy._serialization import register
from convfy.tasks._base import run_built_in_init
from convfy.tasks._label_sets import LabelSetTask


class LabelCosts(NamedTuple):
    """Each is a number if all labels cost the same, and otherwise has an entry for each label."""

    false_positive: Any
    false_negative: Any
    threshold: Any
    relative_cost: Any
    """The sum of the label's two costs, as a share of the largest such sum."""


@register
@dataclass(frozen=True, init=False)
class Hamming(LabelSetTask):
    """The mean over labels of the cost of a false positive or a false negative.

    Each cost is a number, or a list with one for each label. `false_negative=pos_weight` gives
    the decisions that `BCEWithLogitsLoss(pos_weight)` aims at, and keeps true probabilities.

    >>> Hamming(false_negative=4).decide([0.1, 0.3])
    array([0, 1])
    >>> Hamming(false_negative=[20, 1]).decide([0.1, 0.3])
    array([1, 0])
    """

    false_positive: float | tuple[float, ...] = 1.0
    false_negative: float | tuple[float, ...] = 1.0
    _has_logits = True

    def __post_init__(self) -> None:
        run_built_in_init(self)

    def __init__(
        self,
        false_positive: float | Iterable[float] = 1.0,
        false_negative: float | Iterable[float] = 1.0,
    ) -> None:
        vars(self).update(
            false_positive=_read_cost("false_positive", false_positive),
            false_negative=_read_cost("false_negative", false_negative),
        )
        if len(lengths := self._lengths) > 1:
            raise ValueError(
                f"false_positive and false_negative must have one length, got {sorted(lengths)}"
            )

    @property
    def _lengths(self) -> set[int]:
        costs = self.false_positive, self.false_negative
        return {len(cost) for cost in costs if isinstance(cost, tuple)}

    @property
    def size(self) -> int | None:
        return max(self._lengths, default=None)

    def check_size(self, size: int) -> None:
        super().check_size(size)
        if self.size not in (None, size):
            raise ValueError(f"the task has costs for {self.size} labels, but a row has {size}")

    @cached_property
    def _costs(self) -> LabelCosts:
        wrongly_in, wrongly_out = np.broadcast_arrays(self.false_positive, self.false_negative)
        both = wrongly_in + wrongly_out
        parts = wrongly_in.copy(), wrongly_out.copy(), wrongly_in / both, both / both.max()
        return LabelCosts(*(parts if self.size else map(float, parts)))

    def _label_costs(self, like: Array) -> LabelCosts:
        """Return the costs in the float type of `like`, and on its device."""
        if self.size is None:
            return self._costs
        backend = backend_of(like)
        return LabelCosts(*(cast(backend.constant(it, like), like.dtype) for it in self._costs))

    @property
    def threshold(self) -> Any:
        """The probability above which a label is worth predicting, or an array of them."""
        return self._costs.threshold

    def spread(self, size: int) -> float:
        return float(np.max(self._costs.false_positive + self._costs.false_negative)) / size

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        wrongly_in, wrongly_out, _, _ = self._label_costs(decisions := widen(decisions))
        return wrongly_out / size - (wrongly_in + wrongly_out) / size * decisions

    def decision_offset(self, decisions: Array, size: int) -> SameArray:
        costs = self._label_costs(decisions := widen(decisions))
        return namespace(decisions).mean(costs.false_positive * decisions, axis=-1)

    def set_loss(self, decisions: Array, labels: Array) -> Array:
        self.check_size(labels.shape[-1])
        wrongly_in, wrongly_out, _, _ = self._label_costs(labels)
        costs = wrongly_in * decisions * (1 - labels) + wrongly_out * (1 - decisions) * labels
        return namespace(costs).mean(costs, axis=-1)

    def best_decision(self, mean: Array) -> Array:
        return as_integers(mean > self._label_costs(mean).threshold)


def _read_cost(name: str, cost: Any) -> float | tuple[float, ...]:
    if np.ndim(cost) == 0:
        return positive_number(name, cost)
    costs = cost.tolist() if hasattr(cost, "tolist") else cost
    if not costs:
        raise ValueError(f"{name} must have a cost for each label, got none")
    return tuple(positive_number(f"{name}[{place}]", it) for place, it in enumerate(costs))
