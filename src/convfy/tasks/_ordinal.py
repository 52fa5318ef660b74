"""Ordered classes, where a mistake costs more the further off it is."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np

from convfy._arrays import as_integers, backend_of, dot, namespace, positions, widen
from convfy._arrays.types import Array, SameArray
from convfy._checks import finite_number
from convfy._serialization import register
from convfy.tasks._base import run_built_in_init
from convfy.tasks._names import read_names
from convfy.tasks._single_label import SingleLabelTask

_ERRORS = ("absolute", "squared", "quantile")


@register
@dataclass(frozen=True, init=False)
class Ordinal(SingleLabelTask):
    """The loss is the error between the decided level and the true one. Both are level indices.

    Args:
        error: "absolute", "squared" or "quantile", the pinball loss.
        levels: the levels from lowest to highest. Numbers keep their distances; names are one
            apart, as are the levels when none are given.
        quantile: for "quantile", the cost of a unit too low. One too high costs the rest of 1.

    >>> Ordinal("squared", levels=[1, 2, 5]).loss([0, 2], [1, 1])
    array([1., 9.])
    """

    error: str = "absolute"
    levels: tuple[Hashable, ...] | None = None
    quantile: float | None = None
    can_be_right = _is_ordered = True

    def __post_init__(self) -> None:
        run_built_in_init(self)

    def __init__(
        self,
        error: str = "absolute",
        levels: Iterable[Hashable] | None = None,
        quantile: float | None = None,
    ) -> None:
        if error not in _ERRORS:
            raise ValueError(f"error must be one of {_ERRORS}, got {error!r}")
        if (quantile is None) == (error == "quantile"):
            raise ValueError(f"quantile={quantile} does not go with error={error!r}")
        if quantile is not None and not 0 < (quantile := finite_number("quantile", quantile)) < 1:
            raise ValueError(f"quantile must be above 0 and below 1, got {quantile}")
        vars(self).update(error=error, levels=read_names("levels", levels, None), quantile=quantile)
        if self.levels is not None and len(self.levels) < 2:
            raise ValueError(f"levels must have at least 2 entries, got {list(self.levels)}")
        values = self._numbers
        if values is not None and not (np.isfinite(values).all() and (np.diff(values) > 0).all()):
            raise ValueError(f"numeric levels must be finite and rise, got {values.tolist()}")

    @property
    def class_names(self) -> tuple[Hashable, ...] | None:
        return self.levels

    @cached_property
    def _numbers(self) -> np.ndarray | None:
        """The levels, if they are numbers."""
        if self.levels is None or not all(isinstance(level, Real) for level in self.levels):
            return None
        return np.array(self.levels, np.float64)

    @property
    def size(self) -> int | None:
        return None if self.levels is None else len(self.levels)

    @property
    def _slopes(self) -> tuple[float, float]:
        """The cost of a unit too low, and of a unit too high, unless the error is squared."""
        return (1.0, 1.0) if self.quantile is None else (self.quantile, 1 - self.quantile)

    def _values(self, indices: Array) -> SameArray:
        """Return the number that stands for each level index."""
        if self._numbers is None:
            return widen(indices)
        return backend_of(indices).constant(self._numbers, indices)[indices]

    def _penalty(self, excess: Any) -> SameArray:
        """Return the loss of deciding too high by `excess`."""
        if self.error == "squared":
            return excess * excess
        too_low, too_high = self._slopes
        return namespace(excess).where(excess < 0, -too_low * excess, too_high * excess)

    def spread(self, size: int) -> float:
        lowest, highest = self._values(np.array([0, size - 1]))
        return float(self._penalty(np.array([lowest - highest, highest - lowest])).max())

    def count_decisions(self, size: int) -> int:
        return size

    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        return self._penalty(self._values(decisions) - self._values(classes))

    def best_decision(self, mean: Array) -> Array:
        # The risk is convex, so count the steps up that lower it.
        xp, mean = namespace(mean), widen(mean)
        total = xp.sum(mean, axis=-1, keepdims=True)
        if self.error == "squared":
            values = self._values(positions(mean.shape[-1], mean))
            values = values - values[0]
            falls = (values[:-1] + values[1:]) * total < 2 * dot(mean, values)[..., None]
        else:
            too_low, too_high = self._slopes
            falls = (
                xp.cumulative_sum(mean, axis=-1)[..., :-1] * (too_low + too_high) < too_low * total
            )
        return xp.sum(as_integers(falls), axis=-1)

    def _for_classes(self, names: np.ndarray) -> Self:
        return self._replaced(levels=names)

    def _unseen_class_loss(
        self, decisions: np.ndarray, labels: np.ndarray, size: int
    ) -> Array | None:
        if self._numbers is None:
            return None
        return self._penalty(self._values(decisions) - labels.astype(float))

    def _natural_strengths(self, size: int) -> list[float]:
        # At a strength of the spread, a unit of error counts as a mistake does in 0-1 loss. For
        # levels in any unit, the same holds of the average step between two levels.
        mean_step = np.ptp(self._values(np.arange(size))) / (size - 1)
        step_loss = float(self._penalty(np.array([-mean_step, mean_step])).max())
        strengths = self.spread(size) / step_loss, min(self.spread(size), float(size) ** 2)
        return [float(f"{strength:.12g}") for strength in strengths if strength > 1]
