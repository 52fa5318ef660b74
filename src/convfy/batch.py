"""One call's scores, as rows, together with the solver and any costs that go with them."""

import math

from convfy.arrays import at_most, cast, dot_with_scores, one_hot, pick
from convfy.backends import Array, backend_of, namespace
from convfy.solvers import Solver
from convfy.targets import weighted_class_losses
from convfy.tasks import Task
from convfy.tasks.single_label import SingleLabelTask, read_indices


class Batch:
    """Scores with any batch axes, and `rows`, the same with one.

    With costs per row, `stakes` is each row's weight, and the solver works in units of it.
    """

    def __init__(self, task: Task, scores: Array, solver: Solver, stakes: Array = None) -> None:
        self.named = task.by_name
        self.scores, self.rows = scores, as_rows(scores)
        self.solver, self.problem, self.stakes = solver, solver.problem, stakes

    def shaped(self, result: Array) -> Array:
        """Give a result with one axis of rows the batch axes of the scores."""
        if self.scores.ndim == 2:
            return result
        return result.reshape((*self.scores.shape[:-1], *result.shape[1:]))[()]

    def weighted(self, result: Array) -> Array:
        """Like `shaped`, for a result that grows with a row's stakes."""
        if self.stakes is not None:
            stakes = cast(self.stakes, result.dtype)
            result = result * (stakes if result.ndim == 1 else stakes[:, None])
        return self.shaped(result)

    def beside(self, name: str, array: Array) -> Array:
        """Return the rows of an argument that must have the scores' shape."""
        array = self.named(array, name)
        array = read_scores(backend_of(self.scores).asarray(array, self.scores), name)
        if array.shape != self.scores.shape:
            raise ValueError(
                f"{name} must have the shape of scores, {tuple(self.scores.shape)}, "
                f"got {tuple(array.shape)}"
            )
        return as_rows(cast(array, self.scores.dtype))

    def origin(self) -> Array:
        """Return the shift that the solver leaves out of the rows."""
        return self.problem.domain.origin(backend_of(self.rows).detach(self.rows))

    def value_and_grad(self, labels: Array, with_grad: bool) -> tuple[Array, Array]:
        """Return rows of unweighted losses and gradients for the user's labels."""
        labels = self.named(labels, "labels", is_row=self.scores.ndim == 1)
        labels = backend_of(self.scores).asarray(labels, self.scores)
        if fused := self.solver.fused(self.scores, labels, with_grad):
            return fused
        task = self.problem.task
        if isinstance(task, SingleLabelTask) and labels.shape == self.scores.shape[:-1]:
            classes, bad = read_indices("labels", labels, self.problem.size)
            return self._against_indices(classes.reshape(-1), bad.reshape(-1), with_grad)
        return self.against_mean(as_rows(task.read_labels(labels, self.scores)))

    def _against_indices(self, classes: Array, bad: Array, with_grad: bool) -> tuple[Array, Array]:
        """Do what `against_mean` does for one-hot labels, without writing them out."""
        xp, (conjugate, mean) = namespace(self.rows), self.solver.optimum(self.rows)
        entropies = xp.broadcast_to(self.problem.class_entropies(self.rows), self.rows.shape)
        score = pick(self.rows, classes) - self.origin()[:, 0]
        value = _lifted(conjugate - score + cast(pick(entropies, classes), score.dtype))
        # A product, so that the gradient of a bad label's row is NaN too.
        known = xp.where(bad, xp.nan, xp.ones_like(value))
        if not with_grad:
            return known * value, None
        grad = mean - cast(one_hot(classes, mean.shape[1]), mean.dtype)
        return known * value, known[:, None] * grad

    def against_mean(self, target: Array) -> tuple[Array, Array]:
        """Return rows of unweighted losses and gradients for checked, encoded labels."""
        conjugate, mean = self.solver.optimum(self.rows)
        value = conjugate - dot_with_scores(self.rows - self.origin(), target)
        return _lifted(value + self.problem.convolved_entropy(target, self.rows)), mean - target

    def against_classes(self, weights: Array) -> Array:
        """Return the sum of weight times loss over the classes; see `convfy.targets`."""
        conjugate, _ = self.solver.optimum(self.rows)
        entropies = self.problem.class_entropies(self.rows)
        return weighted_class_losses(self.rows, conjugate, entropies, weights)


def _lifted(value: Array) -> Array:
    """Raise a loss that rounding left just under 0, without flattening its derivatives."""
    return value - backend_of(value).detach(at_most(value, 0.0))


def read_scores(scores: Array, name: str = "scores") -> Array:
    """Return `scores` as a float32 or float64 array with at least one axis."""
    backend = backend_of(scores)
    xp = backend.xp
    scores = backend.asarray(scores)
    if scores.ndim == 0:
        raise ValueError(f"{name} must have the classes on a last axis, got the scalar {scores}")
    if scores.dtype == xp.float32 or scores.dtype == xp.float64:
        return scores
    if not xp.isdtype(scores.dtype, ("integral", "real floating")):
        raise TypeError(f"{name} must be real numbers, got values of type {scores.dtype}")
    narrow = xp.isdtype(scores.dtype, "real floating") and xp.finfo(scores.dtype).bits <= 32
    return cast(scores, xp.float32 if narrow else backend.widest(scores))


def as_rows(array: Array) -> Array:
    """Join the batch axes into one."""
    if array.ndim == 2:
        return array
    return array.reshape((math.prod(array.shape[:-1]), array.shape[-1]))
