"""Learning to defer to experts."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import ClassVar

import numpy as np

from convfy._arrays import (
    backend_of,
    cast,
    dot,
    fill_rows,
    keeps_sharding,
    namespace,
    one_hot,
    widen,
)
from convfy._arrays.types import Array, ArrayLike, SameArray
from convfy._checks import finite_number, whole_number
from convfy._serialization import register
from convfy.domains import Domain, Product
from convfy.tasks._base import NO_DECISION, Task, run_built_in_init, without_ignored
from convfy.tasks._single_label import read_indices


@register
@dataclass(frozen=True, init=False)
class Defer(Task):
    """Answer, or pay one of several experts to answer. A wrong answer costs 1, whoever gives it.

    A label is the class index followed by each expert's answer. There is a score for each class and
    then for each expert, and the mean holds the class probabilities and each expert's chance of
    being right. A decision is the index of a score.

    Args:
        fees: each expert's fee, from 0 to below 1; or a number, for one expert.
        n_classes: the number of classes. `loss` needs it, here or in the call.

    >>> Defer([0.1, 0.3], n_classes=2).loss([0, 2, 3], [[0, 0, 1]] * 3)
    array([0. , 0.1, 1.3])
    """

    fees: tuple[float, ...]
    n_classes: int | None = None
    array_api: ClassVar[bool] = True
    _label_axes = 1

    def __post_init__(self) -> None:
        run_built_in_init(self)

    def __init__(self, fees: Iterable[float] | float, n_classes: int | None = None) -> None:
        listed = fees if isinstance(fees, Iterable) and not isinstance(fees, Real) else [fees]
        checked = tuple(finite_number("fees", fee) for fee in listed)
        if not checked or not all(0 <= fee < 1 for fee in checked):
            raise ValueError(
                f"fees must be one or more numbers from 0 to below 1, the cost of a mistake, "
                f"got {list(checked)}"
            )
        count = None if n_classes is None else whole_number("n_classes", n_classes, 2)
        vars(self).update(fees=checked, n_classes=count)

    @cached_property
    def _fees(self) -> np.ndarray:
        return np.array(self.fees)

    @property
    def size(self) -> int | None:
        return None if self.n_classes is None else self.n_classes + len(self.fees)

    def check_size(self, size: int) -> None:
        if size < len(self.fees) + 2 or self.size not in (None, size):
            raise ValueError(
                f"scores need a value for each of {self.n_classes or 'at least 2'} classes and "
                f"{len(self.fees)} experts, got {size}"
            )

    def domain(self, size: int) -> Domain:
        return Product(1, size - len(self.fees))

    def spread(self, size: int) -> float:
        return 1.0

    def count_decisions(self, size: int) -> int:
        return size

    def _fee_by_decision(self, size: int, like: Array) -> Array:
        """Return what each decision costs up front, on the device of `like`."""
        backend = backend_of(like)
        fees = backend.constant(self._fees, like)
        free = backend.xp.zeros(size - len(fees), dtype=fees.dtype, device=backend.device(like))
        return backend.xp.concat([free, fees])

    def _extra_decisions(self) -> list[str]:
        return [f"expert {index}" for index in range(len(self.fees))]

    def label_encoding(self, labels: Array, size: int) -> Array:
        xp, n_classes = namespace(labels), size - len(self.fees)
        if labels.shape[-1:] != (1 + len(self.fees),):
            raise ValueError(
                f"labels need the class and {len(self.fees)} experts' answers on their last axis, "
                f"got shape {tuple(labels.shape)}"
            )
        labels, bad = read_indices("labels", labels, n_classes)
        parts = [one_hot(labels[..., 0], n_classes), labels[..., 1:] == labels[..., :1]]
        return fill_rows(xp.any(bad, axis=-1), xp.nan, widen(xp.concat(parts, axis=-1)))

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return -widen(one_hot(decisions, size))

    def decision_offset(self, decisions: Array, size: int) -> SameArray:
        return dot(widen(one_hot(decisions, size)), self._fee_by_decision(size, decisions))

    def label_offset(self, labels: Array, size: int) -> SameArray:
        return 1.0

    def best_decision(self, mean: Array) -> Array:
        fees = cast(self._fee_by_decision(mean.shape[-1], mean), mean.dtype)
        return namespace(mean).argmax(mean - fees, axis=-1)

    @keeps_sharding
    def loss(
        self, decisions: ArrayLike, labels: ArrayLike, n_classes: int | None = None
    ) -> SameArray:
        """Return the loss of each decision. `NO_DECISION` gives NaN, and a row of -100 gives 0."""
        if (n_classes := n_classes or self.n_classes) is None:
            raise ValueError(
                "n_classes is needed to tell an expert from a class, which the labels do not show: "
                "use loss(decisions, labels, n_classes=...) or Defer(fees, n_classes=...)"
            )
        decisions, size = backend_of(decisions).asarray(decisions), n_classes + len(self.fees)
        missing = decisions == NO_DECISION
        decisions, bad = read_indices("decisions", fill_rows(missing, 0, decisions), size)
        labels = backend_of(decisions).asarray(labels, decisions)
        ignored = namespace(labels).all(without_ignored(labels)[1], axis=-1)
        losses = super().loss(decisions, fill_rows(ignored, 0, labels), size)
        return fill_rows(ignored, 0.0, fill_rows(missing | bad, float("nan"), losses))
