"""Translating between the names in a user's data and a task's indices, for all estimators."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from convfy.tasks import CostMatrix, Reject, SingleLabelTask, Task, ZeroOne


@dataclass(frozen=True, eq=False)
class Names:
    """A task whose scores follow the sorted `classes`, with a name for each decision."""

    task: SingleLabelTask
    classes: np.ndarray
    decisions: np.ndarray

    def encode_labels(self, labels: Any) -> np.ndarray:
        """Return the index of each class name."""
        return _indices(labels, self.classes, "y", "classes")

    def encode_decisions(self, decisions: Any) -> np.ndarray:
        """Return the index of each decision name."""
        return _indices(decisions, self.decisions, "the prediction", "decisions")

    def loss(self, decisions: Any, labels: Any) -> np.ndarray:
        """Return the task's loss for named decisions and labels."""
        decisions, labels = np.asarray(decisions), np.asarray(labels)
        if isinstance(self.task, CostMatrix):
            return np.asarray(
                self.task.loss(self.encode_decisions(decisions), self.encode_labels(labels))
            )
        # Held-out rows may have a class that training lacked. Any answer for it is a mistake.
        unseen = ~_among(labels, self.classes)
        if unseen.all() and _is_text(labels) != _is_text(self.classes):
            self.encode_labels(labels)
        answers = self.encode_decisions(decisions)
        truths = self.encode_labels(np.where(unseen, self.classes[0], labels))
        truths[unseen] = (answers[unseen] + 1) % len(self.classes)
        return np.asarray(self.task.loss(answers, truths, len(self.classes)))


def bind_names(task: Task | None, labels: Any, reject_label: Any = None) -> Names:
    """Match `task` with the classes found in `labels`."""
    task = ZeroOne() if task is None else task
    if not isinstance(task, SingleLabelTask):
        raise TypeError(f"task must be a Task, such as tasks.CostMatrix(costs), got {task!r:.200}")
    found = np.unique(labels)
    if isinstance(task, CostMatrix):
        return _bind_matrix(task, found)
    classes = found if task.size is None else _classes_by_place(found, task.size)
    if len(classes) < 2:
        raise ValueError(f"y needs at least 2 classes, but has only one class: {found.tolist()}")
    if isinstance(task, Reject):
        return Names(task, classes, _with_marker(classes, reject_label))
    count = task.count_decisions(len(classes))
    return Names(task, classes, classes if count == len(classes) else np.arange(count or 0))


def _bind_matrix(task: CostMatrix, found: np.ndarray) -> Names:
    if task.classes is None:
        named = _classes_by_place(found, task.size)
    else:
        named = _array(task.classes)
        _indices(found, named, "y", "the cost matrix's classes")
    order = np.argsort(named)
    classes = found if len(found) == len(named) else named[order]
    square = task.costs.shape[0] == task.costs.shape[1]
    if task.decisions is None and not square:
        bound = CostMatrix(task.costs[order], classes)
        return Names(bound, classes, np.arange(task.costs.shape[1]))
    if task.decisions is None or task.decisions == task.classes:
        return Names(CostMatrix(task.costs[np.ix_(order, order)], classes), classes, classes)
    return Names(
        CostMatrix(task.costs[order], classes, task.decisions), classes, _array(task.decisions)
    )


def _classes_by_place(found: np.ndarray, size: int) -> np.ndarray:
    """Return the classes of a task that knows their number but not their names."""
    if len(found) == size:
        return found
    # Without a 0, labels 1 and 2 could be the first two of 1, 2, 3 or the last two of 0, 1, 2.
    if not _is_text(found) and found[0] == 0 and found[-1] < size:
        return np.arange(size).astype(found.dtype if found.dtype.kind == "f" else int)
    raise ValueError(
        f"the task has {size} classes, but y has {len(found)}: {_shown(found)}. If some are "
        "missing from y, name them all, as in CostMatrix(costs, classes=[...])"
    )


def _with_marker(classes: np.ndarray, marker: Any) -> np.ndarray:
    """Append the name of the decision to reject."""
    names = classes.tolist()
    if marker is None:
        marker = "reject" if _is_text(classes) else min(-1, int(names[0]) - 1)
        while marker in names:
            marker = f"<{marker}>"
    elif marker in names:
        raise ValueError(f"reject_label is {marker!r}, which is one of the classes")
    return _array([*names, marker])


def _array(names: Any) -> np.ndarray:
    """Make an array that keeps each name as it is, where NumPy would turn numbers into text."""
    if len({isinstance(name, str) for name in names}) > 1:
        return np.array(list(names), dtype=object)
    return np.array(list(names))


def _is_text(names: np.ndarray) -> bool:
    return isinstance(names.flat[0], str | bytes)


def _among(values: np.ndarray, names: np.ndarray) -> np.ndarray:
    return _places(values, names) >= 0


def _places(values: np.ndarray, names: np.ndarray) -> np.ndarray:
    place = {name: index for index, name in enumerate(names.tolist())}
    if values.dtype == object:
        return np.array([place.get(value, -1) for value in values], dtype=np.int64)
    distinct, inverse = np.unique(values, return_inverse=True)
    return np.array([place.get(value, -1) for value in distinct.tolist()], dtype=np.int64)[inverse]


def _indices(values: Any, names: np.ndarray, argument: str, kind: str) -> np.ndarray:
    values = np.asarray(values)
    places = _places(values, names)
    if (places < 0).any():
        unknown = values[places < 0].tolist()[0]
        raise ValueError(f"{argument} has {unknown!r}, which is not among {kind}: {_shown(names)}")
    return places


def _shown(names: np.ndarray) -> str:
    return f"{names[:20].tolist()}{' and more' if len(names) > 20 else ''}"
