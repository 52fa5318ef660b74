"""What the tasks with a set of labels in each row have in common."""

import inspect
from abc import abstractmethod
from typing import Any, ClassVar

from convfy._arrays import backend_of, fill_rows, keeps_sharding, namespace, widen
from convfy._arrays.types import Array, ArrayLike, SameArray
from convfy._checks import raise_if_any
from convfy.domains import Cube, Domain
from convfy.tasks._base import NO_DECISION, Task, built_in_parent, overrides, without_ignored


def read_indicators(name: str, values: Array) -> SameArray:
    """Check that `values` are 0 or 1. Where raising is impossible, others become NaN."""
    bad = (values != 0) & (values != 1)
    raise_if_any(bad, name, values, f"{name} must be 0 or 1")
    return fill_rows(bad, float("nan"), widen(values))


def read_pair(decisions: ArrayLike, labels: ArrayLike) -> tuple[SameArray, SameArray, SameArray]:
    """Return rows of decisions and labels of one shape, and a mask of the rows with no decision."""
    backend = backend_of(decisions)
    decisions = backend.asarray(decisions)
    labels = backend.asarray(labels, decisions)
    if decisions.shape != labels.shape or labels.ndim == 0:
        raise ValueError(
            f"decisions and labels must be rows of one shape, got {tuple(decisions.shape)} and "
            f"{tuple(labels.shape)}"
        )
    missing = backend.xp.all(widen(decisions) == NO_DECISION, axis=-1)
    return fill_rows(missing, 0, decisions), labels, missing


class LabelSetTask(Task):
    """A task whose labels and decisions are rows of 0 and 1, with an entry for each label."""

    array_api: ClassVar[bool] = True
    _label_axes = 1

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Sets cannot be listed, so nothing can derive the other methods from a new `set_loss`.
        needed = {"set_loss", "loss_encoding", "spread", "best_decision"}
        changed = overrides(cls, "set_loss", "loss_encoding", "decision_offset")
        missing = needed - overrides(cls, *needed)
        if changed and missing and not inspect.isabstract(built_in_parent(cls)):
            raise TypeError(f"{cls.__name__} has a new loss, so it needs {sorted(missing)} too")

    def domain(self, size: int) -> Domain:
        return Cube()

    @abstractmethod
    def set_loss(self, decisions: Array, labels: Array) -> Array:
        """Return the loss of each row, for checked rows of floats."""

    def label_encoding(self, labels: Array, size: int) -> Array:
        return labels

    def count_scores(self, labels: Array) -> int:
        return int(labels.shape[-1])

    def label_marginals(self, mean: Array) -> SameArray:
        """Return the probability of each label under `mean`."""
        return mean

    @keeps_sharding
    def loss(self, decisions: ArrayLike, labels: ArrayLike, size: int | None = None) -> SameArray:
        """Return the loss of each row. `NO_DECISION` gives NaN.

        A label of -100 counts as neither true nor chosen, and a whole row of them gives 0.
        """
        decisions, labels, missing = read_pair(decisions, labels)
        xp, (labels, ignored) = namespace(missing), without_ignored(labels)
        decisions = read_indicators("decisions", fill_rows(ignored, 0, decisions))
        labels = read_indicators("labels", labels)
        losses = fill_rows(missing, xp.nan, self.set_loss(decisions, labels))
        return fill_rows(xp.all(ignored, axis=-1), 0.0, losses)
