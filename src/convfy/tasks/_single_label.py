"""Tasks with one class in each row, and the cost matrix, which is their general form."""

import hashlib
import inspect
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from convfy._arrays import (
    NUMPY,
    argmax,
    as_integers,
    backend_of,
    cast,
    dot,
    fill_rows,
    keeps_sharding,
    matmul,
    one_hot,
    positions,
    widen,
)
from convfy._arrays.types import Array, ArrayLike, SameArray
from convfy._checks import raise_if_any
from convfy._serialization import attributes_of, is_built_in, register
from convfy.domains import Domain, Simplex
from convfy.tasks._base import (
    NO_DECISION,
    Task,
    built_in_base,
    overrides,
    run_built_in_init,
    without_ignored,
)
from convfy.tasks._dominance import undominated
from convfy.tasks._names import MAX_SIDE, Names, align_axis, read_names

_FOLLOWS_FROM_CLASS_LOSS = (
    *("spread", "loss_encoding", "best_decision", "_best_decision_by_scores", "can_be_right"),
    *("_is_error_rate", "_is_symmetric", "_natural_strengths", "_unseen_class_loss"),
)


def read_indices(name: str, values: Array, count: int | None) -> tuple[SameArray, SameArray]:
    """Check that `values` are whole numbers from 0 to below `count`.

    Returns them as integers, and a mask of the bad ones (set to 0) where raising is impossible.
    """
    backend = backend_of(values)
    xp = backend.xp
    if not xp.isdtype(values.dtype, ("bool", "integral", "real floating")):
        raise TypeError(
            f"{name} must be indices, got values of type {values.dtype}; "
            "encode names as 0, 1, ... or use convfy.sklearn, which takes names"
        )
    numbers = widen(backend.detach(values))
    good = (numbers >= 0) & (numbers < (count or xp.inf)) & (numbers == xp.floor(numbers))
    limit = "up" if count is None else f"to {count - 1}"
    raise_if_any(~good, name, values, f"{name} must be whole numbers from 0 {limit}")
    return as_integers(xp.where(good, numbers, 0.0)), ~good


class SingleLabelTask(Task):
    """A task with one score per class. A label is a class index or a row of probabilities.

    A subclass needs only `count_decisions` and `class_loss`, which may be written for NumPy. Its
    loss is then written out as a `CostMatrix`, whose solver and kernels serve it.
    """

    array_api: ClassVar[bool] = True
    can_be_right: ClassVar[bool] = False
    """Whether each class is known to have a decision of loss 0, and none of less."""
    _has_logits = True
    _is_error_rate: ClassVar[bool] = False
    """Whether 1 less the mean loss is the accuracy."""
    _is_symmetric: ClassVar[bool] = False
    """Whether the loss treats all classes alike."""
    _is_ordered: ClassVar[bool] = False
    """Whether the scores follow an order of the classes, which the labels may have to give."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # What a built-in parent knows of its own loss does not hold for another one.
        if overrides(cls, "class_loss", "count_decisions"):
            for name in _FOLLOWS_FROM_CLASS_LOSS:
                if is_built_in(next(it for it in cls.__mro__ if name in vars(it))):
                    setattr(cls, name, inspect.getattr_static(SingleLabelTask, name))

    def domain(self, size: int) -> Domain:
        return Simplex()

    @property
    def decision_shape(self) -> tuple[int, ...]:
        """The shape of one decision."""
        return ()

    @abstractmethod
    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        """Return the loss of decisions for class indices. The two arrays broadcast.

        `size` is None only for a built-in task, when `loss` is called without `n_classes`.
        """

    @property
    def decision_names(self) -> Names | None:
        """What each decision stands for, if the task names them and they are not the classes."""
        return None

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return self.class_loss(decisions[..., None], positions(size, decisions), size)

    def spread(self, size: int) -> float:
        return self._as_matrix(size).spread()

    def best_decision(self, mean: Array) -> Array:
        return self._as_matrix(mean.shape[-1]).best_decision(mean)

    def _for_solvers(self, size: int) -> Task:
        task = super()._for_solvers(size)
        return self._as_matrix(size) if self._needs_matrix() and self._can_be_listed(size) else task

    def _needs_matrix(self) -> bool:
        """Tell whether the task has a loss of its own, or no method to find its best decision."""
        kind = type(self)
        return built_in_base(kind) is None or kind.best_decision is SingleLabelTask.best_decision

    def _can_be_listed(self, size: int) -> bool:
        count = self.count_decisions(size)
        return count is not None and max(count, size) <= MAX_SIDE and not self.decision_shape

    @cached_property
    def _matrices(self) -> dict[int, "CostMatrix"]:
        return {}

    def _as_matrix(self, size: int) -> "CostMatrix":
        """Return the loss of every decision for every class."""
        if size in self._matrices:
            return self._matrices[size]
        if not self._can_be_listed(size):
            raise TypeError(
                f"{type(self).__name__} needs count_decisions, with at most {MAX_SIDE} classes and "
                "decisions; or else spread, loss_encoding and best_decision"
            )
        decisions = np.arange(self.count_decisions(size) or 0)
        offsets = np.reshape(self.decision_offset(decisions, size), (-1, 1))
        costs = self.loss_encoding(decisions, size) + offsets
        if overrides(type(self), "loss_encoding", "decision_offset"):
            rest = self.class_loss(decisions[:, None], np.arange(size), size) - widen(costs)
            if np.ptp(rest, axis=0).max() > 1e-6 * np.abs(costs).max():
                raise ValueError(
                    f"in {type(self).__name__}, loss_encoding and decision_offset give another "
                    "loss than class_loss does: define the loss by class_loss alone"
                )
        matrix = CostMatrix(np.transpose(costs))
        if type(self).spread is not SingleLabelTask.spread:  # it sets the scale of the scores
            vars(matrix)["_spread"] = float(self.spread(size))
        return self._matrices.setdefault(size, matrix)

    def _for_classes(self, names: np.ndarray) -> Self:
        """Return the task that an estimator trains, if its scores stand for these classes.

        The result's `class_names` may be in another order, which the estimator then follows.
        """
        return self

    def _unseen_class_loss(
        self, decisions: np.ndarray, labels: np.ndarray, size: int
    ) -> Array | None:
        """Return the loss for named labels that are none of the classes, if the task has one."""
        return self.class_loss(decisions, np.array(-1), size) if self._is_symmetric else None

    def _least_losses(self, size: int) -> np.ndarray:
        """Return the least loss that any decision has for each class."""
        if self.can_be_right:
            return np.zeros(size)
        means = (np.eye(1, size, index)[0] for index in range(size))
        return np.array([self.risk(self.best_decision(mean), mean) for mean in means])

    def check_size(self, size: int) -> None:
        expected = self.size or len(self.class_names or ())
        if expected and size != expected:
            raise ValueError(
                f"the task has {expected} classes, but the last axis has length {size}"
            )
        if size < 2:
            raise ValueError(
                f"scores need one value for each of at least 2 classes on the last axis, got {size}"
            )

    def label_encoding(self, labels: Array, size: int) -> Array:
        return one_hot(labels, size)

    def _read_labels(self, labels: Array, scores: Array) -> SameArray:
        """Read rows of probabilities. Class indices are never written out as rows."""
        if labels.shape != scores.shape:
            raise ValueError(
                f"labels must have shape {tuple(scores.shape[:-1])} (class indices) or "
                f"{tuple(scores.shape)} (probabilities), got {tuple(labels.shape)}"
            )
        return self._read_mean(cast(labels, scores.dtype), "labels")

    @keeps_sharding
    def loss(
        self, decisions: ArrayLike, labels: ArrayLike, n_classes: int | None = None
    ) -> SameArray:
        """Return the loss of each decision, or its expected loss for a row of probabilities.

        `NO_DECISION` gives NaN. The label -100 is ignored, and gives 0. With `n_classes`, indices
        are checked against it.
        """
        backend = backend_of(decisions)
        decisions = backend.asarray(decisions)
        labels = backend.asarray(self._by_name(labels, "labels", is_row=False), decisions)
        xp, batch = backend.xp, decisions.shape[: decisions.ndim - len(self.decision_shape)]
        soft = labels.ndim == len(batch) + 1
        if labels.shape[: labels.ndim - soft] + self.decision_shape != decisions.shape:
            raise ValueError(
                f"labels of shape {tuple(labels.shape)} do not fit decisions of shape "
                f"{tuple(decisions.shape)}"
            )
        size = labels.shape[-1] if soft else n_classes or self.size
        if size is not None:
            self.check_size(size)
        elif self._needs_matrix():
            raise ValueError(
                f"the loss of {type(self).__name__} may depend on the number of classes, which "
                "indices do not show: use loss(decisions, labels, n_classes)"
            )
        labels, ignored = without_ignored(labels, 1 / labels.shape[-1] if soft else 0)
        missing = widen(decisions) == NO_DECISION
        count = size and (self.count_decisions(size) or size)
        decisions, bad = read_indices("decisions", fill_rows(missing, 0, decisions), count)
        unknown = xp.any(missing | bad, axis=-1) if self.decision_shape else missing | bad
        # A user's `class_loss` may take NumPy arrays alone, and its matrix takes any.
        is_derived = not overrides(type(self), "loss_encoding", "decision_offset")
        task = self._for_solvers(size) if size and is_derived else self
        class_loss = task.class_loss if isinstance(task, CostMatrix) else self.class_loss
        if soft:
            mean = self._read_mean(widen(labels), "labels")
            decisions = xp.expand_dims(decisions, axis=len(batch))
            losses = widen(class_loss(decisions, positions(mean.shape[-1], mean), size))
            losses = fill_rows(unknown, xp.nan, dot(losses, mean))
            return fill_rows(xp.all(ignored, axis=-1), 0.0, losses)
        classes, bad_class = read_indices("labels", labels, size)
        losses = widen(class_loss(decisions, classes, size))
        return fill_rows(ignored, 0.0, fill_rows(unknown | bad_class, xp.nan, losses))


@register
@dataclass(frozen=True, init=False, eq=False, repr=False)
class CostMatrix(SingleLabelTask):
    """Deciding `t` when the class is `y` costs `costs[y, t]`, laid out as a confusion matrix.

    A decision is a column index. The matrix need not be square, and its unit does not matter.
    A decision that another beats or equals for every class is never taken.

    Args:
        costs: a matrix or a DataFrame, with at most 8192 rows and 8192 columns.
        classes: the rows' names, in the order of the scores. A DataFrame gives them by its
            index, and is reordered if they are given here too.
        decisions: the columns' names, likewise. If a DataFrame's columns name its classes, they
            are put in the classes' order. A square matrix takes the classes' names by default.

    >>> CostMatrix([[0, 1], [10, 0]]).decide([0.85, 0.15])
    array(1)
    """

    costs: np.ndarray = field(compare=False)
    classes: Names | None = None
    decisions: Names | None = None
    _digest: bytes = field(init=False, repr=False)
    """Stands for `costs` in equality, also in that which @dataclass writes for a subclass."""

    def __post_init__(self) -> None:
        run_built_in_init(self)

    def __init__(
        self,
        costs: Any,
        classes: Iterable[Hashable] | None = None,
        decisions: Iterable[Hashable] | None = None,
    ) -> None:
        matrix = _read_costs(costs)
        rows, columns = read_names("classes", classes), read_names("decisions", decisions)
        if hasattr(costs, "columns") and hasattr(costs, "index"):
            rows, row_order = align_axis("classes", costs.index, rows)
            if columns is None and set(costs.columns) == set(rows):
                columns = rows
            columns, column_order = align_axis("decisions", costs.columns, columns)
            matrix = matrix[np.ix_(row_order, column_order)]
        if columns is None and matrix.shape[0] == matrix.shape[1]:
            columns = rows
        for name, names, count in zip(
            ("classes", "decisions"), (rows, columns), matrix.shape, strict=True
        ):
            if names is not None and len(names) != count:
                raise ValueError(
                    f"{name} has {len(names)} names, {list(names)}, but costs has shape "
                    f"{matrix.shape}: classes go down, decisions across"
                )
        matrix.flags.writeable = False
        digest = hashlib.sha256(matrix.data).digest() + len(matrix).to_bytes(2)
        vars(self).update(costs=matrix, classes=rows, decisions=columns, _digest=digest)
        if len(self.useful) == 1:
            winner = int(self.useful[0]) if columns is None else columns[self.useful[0]]
            raise ValueError(
                f"costs leave nothing to learn: decision {winner!r} is best for every class"
            )

    @classmethod
    def from_function(
        cls,
        loss: Callable[[Any, Any], float],
        classes: Iterable[Hashable],
        decisions: Iterable[Hashable] | None = None,
    ) -> Self:
        """Write out `loss(decision, label)` for these names; decisions are the classes by default.

        >>> CostMatrix.from_function(lambda made, sold: max(made - sold, 3 * (sold - made)),
        ...                          classes=[0, 2])
        CostMatrix([[0.0, 2.0], [6.0, 0.0]], classes=[0, 2], decisions=[0, 2])
        """
        rows = read_names("classes", classes) or ()
        columns = rows if decisions is None else read_names("decisions", decisions) or ()
        return cls(
            [[loss(decision, label) for decision in columns] for label in rows], rows, columns
        )

    @cached_property
    def useful(self) -> np.ndarray:
        """The indices of the decisions that are not dominated."""
        useful = undominated(self.costs)
        useful.flags.writeable = False
        return useful

    def _least_losses(self, size: int | None = None) -> np.ndarray:
        return self._least_costs

    @cached_property
    def _least_costs(self) -> np.ndarray:
        least: np.ndarray = self.costs.min(axis=1)
        least.flags.writeable = False
        return least

    @cached_property
    def _spread(self) -> float:
        return float((self.costs[:, self.useful].max(axis=1) - self._least_costs).max())

    @cached_property
    def _useful_regrets(self) -> np.ndarray:
        """Each cost above its class's lowest, in spreads, as [decision in `useful`, class]."""
        return np.ascontiguousarray((self.costs.T[self.useful] - self._least_costs) / self._spread)

    @property
    def class_names(self) -> Names | None:
        return self.classes

    @property
    def decision_names(self) -> Names | None:
        return None if self.decisions == self.classes else self.decisions

    @cached_property
    def _useful_as_floats(self) -> np.ndarray:
        return self.useful.astype(np.float64)

    @property
    def size(self) -> int:
        return len(self.costs)

    def spread(self, size: int | None = None) -> float:
        return self._spread

    def count_decisions(self, size: int) -> int:
        return int(self.costs.shape[1])

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return backend_of(decisions).constant(self.costs, decisions).T[decisions]

    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        return backend_of(decisions).constant(self.costs, decisions)[classes, decisions]

    def best_decision(self, mean: Array) -> Array:
        backend = backend_of(mean)
        risks = matmul(widen(mean), backend.constant(self._useful_regrets, mean).T)
        best = argmax(-risks)
        return cast(backend.constant(self._useful_as_floats, mean)[best], best.dtype)

    def _for_classes(self, names: np.ndarray) -> Self:
        if not is_built_in(type(self)):  # a subclass's methods may rely on its order
            return self
        order = np.argsort(names)
        costs = self.costs[order]
        if costs.shape[0] == costs.shape[1] and self.decision_names is None:
            return self._replaced(costs=costs[:, order], classes=names[order], decisions=None)
        return self._replaced(costs=costs, classes=names[order])

    def _count_row_decisions(self, given: int) -> int:
        return int(self.costs.shape[1])

    def _checkpoint_costs(self) -> np.ndarray:
        return self.costs

    def _identity(self) -> tuple[Any, ...]:
        return type(self), self._digest, self._spread, self.class_names, self.decisions

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CostMatrix) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash(self._identity())

    def __reduce__(self) -> tuple[Any, ...]:
        # As bytes, because torch's weights-only loading takes no NumPy array.
        numbers = self.costs.astype("<f8", copy=False).tobytes()
        arguments = type(self), numbers, self.size, self.classes, self.decisions
        others = {
            name: it for name, it in attributes_of(self).items() if name not in ("costs", "_digest")
        }
        return cost_matrix_from_bytes, arguments, others

    def __repr__(self) -> str:
        small = self.costs.size <= 100
        parts = [
            repr(self.costs.tolist()) if small else "<{} x {} costs>".format(*self.costs.shape)
        ]
        for name, names in (("classes", self.classes), ("decisions", self.decisions)):
            if names is not None:
                shown = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
                parts.append(f"{name}=[{shown}]")
        return f"{type(self).__name__}({', '.join(parts)})"


def cost_matrix_from_bytes(
    kind: type[CostMatrix],
    numbers: bytes,
    size: int,
    classes: Names | None,
    decisions: Names | None,
) -> CostMatrix:
    """Rebuild a pickled task. A subclass's constructor may take other arguments."""
    task = object.__new__(kind)
    CostMatrix.__init__(task, np.frombuffer(numbers, "<f8").reshape(size, -1), classes, decisions)
    return task


def _read_costs(costs: Any) -> np.ndarray:
    try:
        # Lengths first, so that a matrix past the limit is refused before it is copied.
        shape = tuple(costs.shape) if hasattr(costs, "shape") else (len(costs), len(costs[0]))
        if max(shape, default=0) <= MAX_SIDE:
            values = costs if backend_of(costs) is NUMPY else costs.tolist()
            matrix = np.asarray(values, dtype=np.float64, order="C")
            shape = matrix.shape
    except (TypeError, ValueError, LookupError) as error:
        raise ValueError(f"costs must be a matrix of numbers, got {costs!r:.200}") from error
    if len(shape) != 2 or min(shape) < 2:
        raise ValueError(
            f"costs must be a matrix of at least 2 classes by 2 decisions, got shape {shape}"
        )
    if max(shape) > MAX_SIDE:
        raise ValueError(
            f"costs has shape {shape}, past the limit of {MAX_SIDE} classes by {MAX_SIDE} decisions"
        )
    raise_if_any(~np.isfinite(matrix), "costs", matrix, "costs must be finite")
    return matrix + 0.0  # -0.0 becomes 0.0, so that equal matrices have equal digests
