"""Any loss that fits in a table."""

import hashlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Self, TypeAlias

import numpy as np

from convfy._core.arrays import argmax, cast, matmul, widen
from convfy._core.backends import Array, backend_of
from convfy.errors import refuse
from convfy.tasks.dominance import undominated
from convfy.tasks.single_label import SingleLabelTask

MAX_SIDE = 8192
"""The most classes, and the most decisions. At this size one copy of the costs takes 512 MiB."""

Names: TypeAlias = tuple[Hashable, ...]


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

    costs: np.ndarray
    classes: Names | None
    decisions: Names | None
    useful: np.ndarray
    """The indices of the decisions that are not dominated."""

    def __init__(
        self,
        costs: Any,
        classes: Iterable[Hashable] | None = None,
        decisions: Iterable[Hashable] | None = None,
    ) -> None:
        matrix = _read_costs(costs)
        rows, columns = read_names("classes", classes), read_names("decisions", decisions)
        if hasattr(costs, "columns") and hasattr(costs, "index"):
            rows, row_order = _align("classes", costs.index, rows)
            if columns is None and set(costs.columns) == set(rows):
                columns = rows
            columns, column_order = _align("decisions", costs.columns, columns)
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
        useful = undominated(matrix)
        if len(useful) == 1:
            winner = int(useful[0]) if columns is None else columns[useful[0]]
            raise ValueError(
                f"costs leave nothing to learn: decision {winner!r} is best for every class"
            )
        matrix.flags.writeable = useful.flags.writeable = False
        vars(self).update(costs=matrix, classes=rows, decisions=columns, useful=useful)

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

    def least_losses(self, size: int | None = None) -> np.ndarray:
        return self._least_losses

    @cached_property
    def _least_losses(self) -> np.ndarray:
        least: np.ndarray = self.costs.min(axis=1)
        least.flags.writeable = False
        return least

    @cached_property
    def _spread(self) -> float:
        return float((self.costs[:, self.useful].max(axis=1) - self._least_losses).max())

    @cached_property
    def useful_regrets(self) -> np.ndarray:
        """Each cost above its class's lowest, in spreads, as [decision in `useful`, class]."""
        return np.ascontiguousarray((self.costs.T[self.useful] - self._least_losses) / self._spread)

    @property
    def class_names(self) -> Names | None:
        return self.classes

    @cached_property
    def _useful_as_floats(self) -> np.ndarray:
        return self.useful.astype(np.float64)

    @cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(self.costs.data).digest()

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
        risks = matmul(widen(mean), backend.constant(self.useful_regrets, mean).T)
        best = argmax(-risks)
        return cast(backend.constant(self._useful_as_floats, mean)[best], best.dtype)

    def _identity(self) -> tuple[Any, ...]:
        return type(self), self._digest, self.costs.shape, self.classes, self.decisions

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
        return cost_matrix_from_bytes, (
            type(self),
            numbers,
            self.size,
            self.classes,
            self.decisions,
        )

    def __repr__(self) -> str:
        small = self.costs.size <= 100
        parts = [
            repr(self.costs.tolist()) if small else "<{} x {} costs>".format(*self.costs.shape)
        ]
        for name, names in (("classes", self.classes), ("decisions", self.decisions)):
            if names is not None:
                shown = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
                parts.append(f"{name}=[{shown}]")
        return f"CostMatrix({', '.join(parts)})"


def cost_matrix_from_bytes(
    kind: type[CostMatrix],
    numbers: bytes,
    size: int,
    classes: Names | None,
    decisions: Names | None,
) -> CostMatrix:
    """Rebuild a pickled task. Pickles name this function, so it must stay here."""
    return kind(np.frombuffer(numbers, "<f8").reshape(size, -1), classes, decisions)


def _read_costs(costs: Any) -> np.ndarray:
    try:
        # Lengths first, so that a matrix past the limit is refused before it is copied.
        shape = tuple(costs.shape) if hasattr(costs, "shape") else (len(costs), len(costs[0]))
        if max(shape, default=0) <= MAX_SIDE:
            values = costs.tolist() if backend_of(costs).xp is not np else costs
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
    refuse(~np.isfinite(matrix), "costs", matrix, "costs must be finite")
    return matrix + 0.0  # -0.0 becomes 0.0, so that equal matrices have equal digests


def read_names(
    argument: str, names: Iterable[Hashable] | None, limit: int | None = MAX_SIDE
) -> Names | None:
    """Check that `names` are distinct, and return them as a tuple of plain values."""
    if names is None:
        return None
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of names, got {names!r}")
    first = islice(names, limit and limit + 1)
    plain = tuple(name.item() if isinstance(name, np.generic) else name for name in first)
    if limit and len(plain) > limit:
        raise ValueError(f"{argument} has more than {limit} names, the limit for a cost matrix")
    for name, count in Counter(plain).items():
        if count > 1:
            raise ValueError(f"{argument} must be distinct, but {name!r} appears {count} times")
    return plain


def _align(argument: str, axis: Iterable[Hashable], names: Names | None) -> tuple[Names, list[int]]:
    """Return the names for one axis of a DataFrame, and where the DataFrame has each."""
    found = {name: place for place, name in enumerate(read_names(argument, axis) or ())}
    if names is None:
        # Classes named 0, 1, ... are their own indices, in whatever order the table lists them.
        indices = tuple(range(len(found)))
        are_indices = set(found) == set(indices) and not any(type(name) is bool for name in found)
        names = indices if are_indices else tuple(found)
    if set(names) != set(found):
        raise ValueError(f"{argument} is {list(names)}, but costs has {list(found)}")
    return names, [found[name] for name in names]
