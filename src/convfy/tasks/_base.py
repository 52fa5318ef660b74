"""The interface that every discrete loss implements."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self

import numpy as np

from convfy._arrays import backend_of, cast, dot, fill_rows, keeps_sharding, widen
from convfy._arrays.types import Array, ArrayLike, SameArray
from convfy._checks import raise_if_any
from convfy._serialization import attributes_of, is_built_in
from convfy.domains import Domain
from convfy.tasks._names import in_order_of

IGNORED_LABEL = -100
"""The label of a row that counts for nothing, as in torch."""
NO_DECISION = -1
"""What stands for the decision of a row whose scores are NaN."""

# A subclass can override these, and special methods, and still have its parent's loss.
_NOT_THE_LOSS = {
    "check_size",
    "class_names",
    "count_scores",
    "decide",
    "decision_names",
    "loss",
    "size",
}


class Task(ABC):
    """A discrete loss, written as an inner product of two encodings and two offsets.

        loss(decision, label) = <label_encoding(label), loss_encoding(decision)>
                                + decision_offset(decision) + label_offset(label)

    A model gives one score for each coordinate of the encodings; `size` is their number. Methods
    take arrays with any batch axes in front. A task is an immutable, hashable, picklable value.
    """

    array_api: ClassVar[bool] = False
    """Whether the methods take torch and JAX arrays as well as NumPy's. If not, convfy copies
    arrays to the host and back."""
    _has_logits: ClassVar[bool] = False
    """Whether a softmax or a sigmoid gives the mean, and that loss serves the task's labels."""
    _label_axes: ClassVar[int | None] = None
    """How many axes one label has, if that is known."""

    @abstractmethod
    def domain(self, size: int) -> Domain:
        """Return the set in which the label encodings lie."""

    @abstractmethod
    def spread(self, size: int) -> float:
        """Return the most by which one coordinate of the loss encoding varies over decisions."""

    @abstractmethod
    def label_encoding(self, labels: Array, size: int) -> Array:
        """Return the point of the domain that stands for each label."""

    @abstractmethod
    def loss_encoding(self, decisions: Array, size: int) -> Array:
        """Return the vector that stands for each decision."""

    @abstractmethod
    def best_decision(self, mean: Array) -> Array:
        """Return a decision of least risk for each mean, as integers."""

    def decision_offset(self, decisions: Array, size: int) -> SameArray:
        """Return the part of the loss that depends on the decision alone."""
        return 0.0

    def label_offset(self, labels: Array, size: int) -> SameArray:
        """Return the part of the loss that depends on the label alone."""
        return 0.0

    @property
    def size(self) -> int | None:
        """The number of scores, or None if the task takes it from its arguments."""
        return None

    def count_scores(self, labels: Array) -> int:
        """Return the number of scores that go with `labels`, for `loss` and the estimators."""
        if self.size is None:
            raise TypeError(
                f"{type(self).__name__} does not say how many scores it has: define "
                "count_scores(labels) on it"
            )
        return self.size

    @keeps_sharding
    def loss(
        self, decisions: ArrayLike, labels: ArrayLike, size: int | None = None, /
    ) -> SameArray:
        """Return the discrete loss of each decision. By default it follows from the encodings."""
        backend = backend_of(decisions)
        decisions = backend.asarray(decisions)
        labels = backend.asarray(labels, decisions)
        size = size or self.count_scores(labels)
        task = self._for_solvers(size)
        risk = task.risk(decisions, widen(task.label_encoding(labels, size)))
        return risk + task.label_offset(labels, size)

    @property
    def class_names(self) -> tuple[Hashable, ...] | None:
        """What each score stands for, if the task names them."""
        return None

    def _by_name(self, values: ArrayLike, argument: str, is_row: bool = True) -> SameArray:
        """Put the columns of a table in the order of `class_names`; see `in_order_of`."""
        names = self.class_names
        return values if names is None else in_order_of(names, values, argument, is_row)

    def _read_masks(self, scores: Array) -> Array:
        """Return `scores` with -inf for each mask, if the loss depends on their number."""
        return scores

    def _row_spread(self, scores: Array) -> Array | None:
        """Return each row's spread if masked scores change it, and otherwise None."""
        return None

    def check_size(self, size: int) -> None:
        """Raise ValueError if the task cannot have `size` scores in a row."""
        if size < 1:
            raise ValueError(f"scores must have at least one value in each row, got {size}")

    def count_decisions(self, size: int) -> int | None:
        """Return the number of decisions if they are the indices 0, 1, ..., and otherwise None."""
        return None

    def _read_labels(self, labels: Array, scores: Array) -> SameArray:
        """Check `labels` against `scores` and encode them. A bad label raises, or gives NaN."""
        encoded = self.label_encoding(labels, scores.shape[-1])
        if encoded.shape != scores.shape:
            raise ValueError(
                f"labels of shape {tuple(labels.shape)} do not fit scores of shape "
                f"{tuple(scores.shape)}: their encoding has shape {tuple(encoded.shape)}"
            )
        return self._read_mean(
            cast(encoded, scores.dtype), "labels" if encoded is labels else "the encoding of labels"
        )

    def _read_mean(self, mean: Array, name: str) -> SameArray:
        """Check that each row of the argument `name` is in the domain. Else raise, or give NaN."""
        domain = self.domain(mean.shape[-1])
        outside = ~domain.contains(mean)
        raise_if_any(outside, name, mean, domain.rule)
        return domain._rounded_in(fill_rows(outside, float("nan"), mean))

    def _best_decision_by_scores(self, mean: Array, scores: Array) -> Array:
        """Return a decision of least risk, giving ties in `mean` to the higher score."""
        return self.best_decision(mean)

    @keeps_sharding
    def risk(self, decisions: SameArray, mean: SameArray) -> SameArray:
        """Return the expected loss of each decision under `mean`, less the label offset."""
        size = mean.shape[-1]
        task = self._for_solvers(size)
        encoding = cast(task.loss_encoding(decisions, size), mean.dtype)
        return cast(dot(mean, encoding) + task.decision_offset(decisions, size), mean.dtype)

    @keeps_sharding
    def decide(self, mean: ArrayLike) -> SameArray:
        """Return the Bayes decision for each mean, such as a row of class probabilities.

        The columns of a table are matched with the task's classes, if it names them. A row that
        holds NaN gets `NO_DECISION`.
        """
        backend = backend_of(mean)
        xp = backend.xp
        mean = backend.asarray(self._by_name(mean, "mean"))
        if mean.ndim == 0:
            raise ValueError(f"mean must have at least one axis, got the scalar {mean}")
        self.check_size(mean.shape[-1])
        mean = widen(mean)
        missing = xp.any(xp.isnan(mean), axis=-1)
        domain = self.domain(mean.shape[-1])
        outside = ~domain.contains(mean)
        raise_if_any(outside & ~missing, "mean", mean, domain.rule)
        decisions = self._for_solvers(mean.shape[-1]).best_decision(fill_rows(outside, 0.0, mean))
        return fill_rows(outside, NO_DECISION, decisions)

    def _for_solvers(self, size: int) -> "Task":
        """Return the same loss as a task whose methods take the arrays of every library."""
        kind = type(self)
        if is_built_in(kind) or built_in_base(kind):
            return self
        # Kernels are looked up by equality, so two tasks that are equal must have one loss.
        owner = next(it for it in kind.__mro__ if "__eq__" in vars(it))
        if owner not in (kind, object) and kind.__init__ is not owner.__init__:  # type: ignore[misc]
            compared = getattr(owner, "__dataclass_fields__", {})
            if ignored := sorted(attributes_of(self).keys() - compared.keys()):
                raise TypeError(
                    f"the equality that {kind.__name__} inherits ignores its attributes {ignored}: "
                    "declare them as fields, under @dataclass(frozen=True)"
                )
        return self if self.array_api else HostTask(self)

    def _replaced(self, **changes: Any) -> Self:
        """Return a built-in task, or one of a subclass, with other values in some fields."""
        changed = object.__new__(type(self))
        vars(changed).update(attributes_of(self) | changes)
        run_built_in_init(changed)
        return changed

    def __getstate__(self) -> object:
        state = super().__getstate__()
        return attributes_of(self) if isinstance(state, dict) else state

    # The front ends ask the rest, so that none of them needs to know which task it has.

    def _for_labels(self, labels: np.ndarray) -> Self:
        """Return the task with any sizes and names that these training labels settle."""
        return self

    def _extra_decisions(self) -> list[str]:
        """Return the names of the decisions that follow one for each class."""
        return []

    def _natural_strengths(self, size: int) -> list[float]:
        """Return strengths that a tuner should try beside the usual ones."""
        return []

    def _count_row_decisions(self, given: int) -> int:
        """Return how many decisions costs per row must have, if they have `given`."""
        raise ValueError(
            f"costs per row replace a table of costs, so the task must be a CostMatrix or the "
            f"default, got {self}"
        )

    def _checkpoint_costs(self) -> np.ndarray | None:
        """Return the field `costs` if a checkpoint restores it, where it compares all others."""
        return None


def without_ignored(labels: Array, fill: float = 0) -> tuple[SameArray, SameArray]:
    """Return the labels with `fill` in place of each `IGNORED_LABEL`, and a mask of those."""
    xp = backend_of(labels).xp
    if not xp.isdtype(labels.dtype, ("signed integer", "real floating")):
        return labels, xp.zeros_like(labels, dtype=xp.bool)
    ignored = labels == IGNORED_LABEL
    return xp.where(ignored, fill, labels), ignored


def built_in_parent(kind: type[Task]) -> Any:
    """Return `kind` if convfy defines it, and otherwise its nearest parent that convfy defines."""
    return next(filter(is_built_in, kind.__mro__))


def run_built_in_init(task: Task) -> None:
    """Check and convert a task's fields, by the constructor of its built-in class.

    A class that writes its own constructor calls this in `__post_init__`, since @dataclass
    replaces that constructor in a subclass.
    """
    base = built_in_parent(type(task))
    base.__init__(task, **{name: getattr(task, name) for name in base.__match_args__})


def overrides(kind: type[Task], *names: str) -> set[str]:
    """Return those of the methods `names` that `kind` does not take from a built-in class."""
    base = built_in_parent(kind)
    return {name for name in names if getattr(kind, name) is not getattr(base, name)}


def whole_decisions(decisions: Array) -> np.ndarray:
    """Check that a user's `best_decision` gave integers that the kernels' float64 can hold."""
    values = np.asarray(decisions)
    if values.dtype.kind not in "biu" or values.max(initial=0) > 2**53:
        rule = "a decision must be an integer up to 2**53, or a vector of them"
        raise_if_any((values % 1 != 0) | (values > 2**53), "decisions", values, rule)
    return values


@cache
def built_in_base(kind: type[Task]) -> type[Task] | None:
    """Return the built-in task whose loss `kind` has: itself, or a parent that it leaves alone."""
    base = built_in_parent(kind)
    if inspect.isabstract(base):
        return None
    ignored = {*_NOT_THE_LOSS, *getattr(base, "__match_args__", ()), "_abc_impl"}
    names = [name for name in dir(base) if name not in ignored and not name.startswith("__")]
    find = inspect.getattr_static
    return base if all(find(kind, name) is find(base, name) for name in names) else None


@dataclass(frozen=True)
class HostTask(Task):
    """A task that is written for NumPy. Each call's array goes to the host, and its result back."""

    task: Task
    array_api: ClassVar[bool] = True

    def _call(self, method: Callable[..., Array], array: Array, *size: int) -> Array:
        def on_numpy(values: np.ndarray) -> tuple[np.ndarray]:
            result = np.asarray(method(values, *size))
            return (result if result.ndim else np.full(len(values), result),)

        # One more batch axis, for vmap to join its own with.
        return backend_of(array).call_on_host(on_numpy, array[None])[0][0]

    def domain(self, size: int) -> Domain:
        return self.task.domain(size)

    def spread(self, size: int) -> float:
        return self.task.spread(size)

    def check_size(self, size: int) -> None:
        self.task.check_size(size)

    def count_decisions(self, size: int) -> int | None:
        return self.task.count_decisions(size)

    def label_encoding(self, labels: Array, size: int) -> Array:
        return self._call(self.task.label_encoding, labels, size)

    def loss_encoding(self, decisions: Array, size: int) -> Array:
        return self._call(self.task.loss_encoding, decisions, size)

    def decision_offset(self, decisions: Array, size: int) -> SameArray:
        return self._call(self.task.decision_offset, decisions, size)

    def label_offset(self, labels: Array, size: int) -> SameArray:
        return self._call(self.task.label_offset, labels, size)

    def best_decision(self, mean: Array) -> Array:
        return self._call(lambda it: whole_decisions(self.task.best_decision(it)), mean)
