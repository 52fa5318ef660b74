"""The labels and options of a kernel's call, and the two layouts of its scores.

Scores are (N, C) or (N, C, L), with the C classes on axis 1, as in torch. The second has N * L
rows, numbered with L running fastest. A result with several numbers for each row has the scores'
layout. One with a single number is flat, as are class indices. Costs are always (rows, classes,
decisions).
"""

from typing import Literal, NamedTuple, TypeAlias

from convfy._arrays import namespace
from convfy._arrays.types import SameArray

Reduction: TypeAlias = Literal["none", "sum", "mean"]


class Target(NamedTuple):
    """What scores are scored against, with cross-entropy's options for tasks of one class a row."""

    labels: SameArray
    """Class indices, or a row of the task's labels for each row of scores."""
    costs: SameArray = None
    """A cost matrix for each row, or `RowCosts`."""
    ignore_index: int | None = None
    """The label of a row that counts for nothing, or every entry of its row of labels. On the cube
    a single such entry is a missing label, which counts as a masked score with the label 0."""
    smoothing: float = 0.0
    class_weight: SameArray = None
    mixes_classes: bool = False
    """Whether a row of probabilities weighs the classes' losses, as in cross-entropy. Otherwise
    it is a soft label, whose loss is less by a constant and has the minimum 0."""

    def is_ignored(self) -> SameArray:
        """Return a mask of the rows that count for nothing. There must be an `ignore_index`."""
        matches = self.labels == self.ignore_index
        if matches.ndim == 1:
            return matches
        return namespace(matches).all(matches, axis=1).reshape((-1,))

    def count(self, like: SameArray) -> SameArray:
        """Return what the rows count for in a mean, in the type of `like`, for adding up parts.

        A label that is out of range counts as the nearest class; its loss is NaN or an error.
        """
        xp, labels = namespace(like), self.labels
        counts = xp.ones_like(labels if labels.ndim == 1 else labels[:, 0], dtype=like.dtype)
        if self.class_weight is not None and labels.ndim == 1:
            counts = self.class_weight[xp.clip(labels, 0, len(self.class_weight) - 1)]
        if self.ignore_index is not None:
            counts = xp.where(self.is_ignored(), 0.0, counts.reshape((-1,)))
        return xp.sum(counts, dtype=like.dtype)


def to_rows(array: SameArray) -> SameArray:
    """Turn an (N, C, L) array into (N * L, C), and return any other as it is."""
    if array.ndim != 3:
        return array
    outer, size, inner = array.shape
    return namespace(array).matrix_transpose(array).reshape((outer * inner, size))


def laid_out_like(scores: SameArray, result: SameArray) -> SameArray:
    """Undo `to_rows` for a result with several numbers for each row, if the scores need it."""
    if scores.ndim != 3 or result.ndim != 2:
        return result
    outer, _, inner = scores.shape
    return namespace(result).matrix_transpose(result.reshape((outer, inner, result.shape[1])))
