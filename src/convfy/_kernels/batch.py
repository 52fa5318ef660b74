"""One call's arrays, with any batch axes, as the rows that a kernel takes."""

from functools import cached_property

from convfy._arrays import backend_of, cast
from convfy._arrays.scores import join_axes, read_scores
from convfy._arrays.types import Array, ArrayLike, SameArray
from convfy._kernels.base import Kernel
from convfy._kernels.target import Target
from convfy._problem import Problem
from convfy.tasks import SingleLabelTask, Task
from convfy.tasks._row_costs import RowCosts, read_row_costs
from convfy.tasks._single_label import read_indices


class Batch:
    """Checked scores and `rows`, the same with one batch axis; their kernel; and any costs."""

    def __init__(self, task: Task, scores: Array, kernel: Kernel, costs: SameArray) -> None:
        self.task, self.scores, self.kernel, self.costs = task, scores, kernel, costs
        self.rows = join_axes(scores, scores.ndim - 1)

    @cached_property
    def row_costs(self) -> RowCosts | None:
        """The costs per row, checked and in units of each row's spread."""
        return None if self.costs is None else read_row_costs(self.costs)

    @property
    def problem(self) -> Problem:
        """The kernel's problem, with the rows' own costs."""
        return self.kernel.problem.for_rows(self.row_costs and self.row_costs.table)

    def shaped(self, result: Array) -> SameArray:
        """Give a result with one axis of rows the batch axes of the scores."""
        if self.scores.ndim == 2:
            return result
        return result.reshape((*self.scores.shape[:-1], *result.shape[1:]))[()]

    def weighted(self, result: Array) -> SameArray:
        """Like `shaped`, for a result that grows with the spread of a row's own costs."""
        if self.row_costs is not None:
            row_weights = cast(self.row_costs.spread, result.dtype)
            result = result * (row_weights if result.ndim == 1 else row_weights[:, None])
        return self.shaped(result)

    def matching_rows(self, name: str, array: ArrayLike) -> Array:
        """Return the rows of an argument that must have the scores' shape."""
        array = backend_of(self.scores).asarray(self.task._by_name(array, name), self.scores)
        array = read_scores(array, name)
        if array.shape != self.scores.shape:
            raise ValueError(
                f"{name} must have the shape of scores, {tuple(self.scores.shape)}, "
                f"got {tuple(array.shape)}"
            )
        return join_axes(cast(array, self.scores.dtype), array.ndim - 1)

    def losses(
        self, labels: ArrayLike, with_grad: bool, mixes_classes: bool = False
    ) -> tuple[SameArray, SameArray]:
        """Return the losses for the user's labels, and their gradients or None."""
        scores, axes = self.scores, self.scores.ndim - 1
        labels = self.task._by_name(labels, "labels", is_row=not axes)
        labels = backend_of(scores).asarray(labels, scores)
        fits = labels.shape[:axes] == scores.shape[:-1]
        if isinstance(self.task, SingleLabelTask):
            fits = labels.shape in (scores.shape, scores.shape[:-1])
        if not fits:
            self._check_labels(labels)
        target = Target(join_axes(labels, axes), self.costs, mixes_classes=mixes_classes)
        try:
            if with_grad:
                values, grads = self.kernel.losses_and_gradients(self.rows, target, False)
            else:
                values, grads = self.kernel.forward(self.rows, target, "none", False)
        except ValueError:
            if axes != 1 and not mixes_classes:
                self._check_labels(labels)
            raise
        return self.shaped(values), self.shaped(grads) if with_grad else None

    def _check_labels(self, labels: Array) -> None:
        """Raise for bad labels in the user's own axes, which a kernel does not know."""
        task, scores = self.kernel.problem.task, self.scores
        if isinstance(self.task, SingleLabelTask) and labels.shape == scores.shape[:-1]:
            read_indices("labels", labels, scores.shape[-1])
        else:
            task._read_labels(labels, task._read_masks(scores))
