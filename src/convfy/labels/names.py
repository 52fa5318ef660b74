"""Arrays of names, which may be text, numbers or a mix."""

from collections.abc import Iterable
from typing import Any

import numpy as np


def name_array(names: Iterable[Any]) -> np.ndarray:
    """Make an array that keeps each name as it is, where NumPy would turn numbers into text."""
    names = list(names)
    all_text = all(isinstance(name, str) for name in names)
    if all_text or all(isinstance(name, int | float) for name in names):
        return np.array(names)
    return np.fromiter(names, object, len(names))


def are_numbers(names: np.ndarray) -> bool:
    return all(isinstance(name, int | float) for name in names.ravel()[:1].tolist())


def places(values: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Return the index of each value among `names`, or -1."""
    place = {name: index for index, name in enumerate(names.tolist())}
    if values.dtype == object:
        found = [place.get(value, -1) for value in values.flat]
        return np.array(found, np.int64).reshape(values.shape)
    distinct, inverse = np.unique(values, return_inverse=True)
    found = [place.get(value, -1) for value in distinct.tolist()]
    return np.array(found, np.int64)[inverse].reshape(values.shape)


def indices(values: Any, names: np.ndarray, argument: str, kind: str) -> np.ndarray:
    """Like `places`, but raise for a value of `argument` that is not among the `kind`."""
    values = np.asarray(values)
    found = places(values, names)
    if (found < 0).any():
        unknown = values[found < 0].tolist()[0]
        message = f"{argument} has {unknown!r}, which is not among {kind}: {shown(names)}"
        if argument == "y" and values.dtype.kind == "i" and values.min() == 0:
            message += (
                ". Some of scikit-learn's tools number the classes first: give those tools "
                "labels 0, 1, ... and a task without names"
            )
        raise ValueError(message)
    return found


def shown(names: np.ndarray) -> str:
    return f"{names[:20].tolist()}{' and more' if len(names) > 20 else ''}"


def with_markers(classes: np.ndarray, words: list[str]) -> np.ndarray:
    """Append a name for each further decision: its word among text, else a negative number."""
    names = classes.tolist()
    for word in words:
        marker: Any = min(-1, int(min(names)) - 1) if are_numbers(classes) else word
        while marker in names:
            marker = f"<{marker}>"
        names.append(marker)
    return name_array(names)


def classes_by_place(found: np.ndarray, size: int) -> np.ndarray:
    """Return the classes of a task that knows their number but not their names."""
    if len(found) == size:
        return found
    # Without a 0, labels 1 and 2 could be the first two of 1, 2, 3 or the last two of 0, 1, 2.
    if are_numbers(found) and found[0] == 0 and found[-1] < size:
        return np.arange(size).astype(found.dtype if found.dtype.kind == "f" else int)
    raise ValueError(
        f"the task has {size} classes, but y has {len(found)}: {shown(found)}. If some are "
        "missing from y, name them all, as in CostMatrix(costs, classes=[...])"
    )
