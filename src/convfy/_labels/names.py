"""Names of classes, which may be text, numbers or a mix, from NumPy, pandas, Polars or Arrow."""

from collections.abc import Iterable
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series
from sklearn.utils.validation import assert_all_finite, column_or_1d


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


def positive_place(classes: np.ndarray, pos_label: Any) -> int:
    """Return where the positive one of two classes is. Of numbers, the default is the larger."""
    if len(classes) != 2 or pos_label not in (None, *classes.tolist()):
        raise ValueError(
            f"cost columns and flags need two classes, with pos_label={pos_label!r} among them, "
            f"but the classes are {shown(classes)}. Some of scikit-learn's tools number the "
            "classes first: give those the labels 0 and 1"
        )
    if pos_label is None and not are_numbers(classes):
        raise ValueError(f"say which of {shown(classes)} is the positive class, with pos_label=")
    return int(classes.argmax() if pos_label is None else classes.tolist().index(pos_label))


def level_order(classes: np.ndarray, levels: list[Any] | None) -> np.ndarray:
    """Return the places of the classes from lowest to highest: by `levels`, or as numbers."""
    if levels:
        return np.argsort(indices(classes, name_array(levels), "classes", "the levels"))
    if not are_numbers(classes):
        raise ValueError(
            f"the order of {shown(classes)} is unknown: make the labels an ordered pandas "
            "Categorical or a Polars Enum, or for the ordinal task give "
            "Ordinal(levels=[lowest, ..., highest])"
        )
    return np.argsort(classes)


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


# Up to this many classes a model is small enough to try, whatever the rows are.
_ALWAYS_FEW_CLASSES = 5000
# A fit holds several arrays of scores, and this many take 16 GiB in each.
_MAX_SCORES = 2**31


def read_column(y: Any) -> np.ndarray:
    """Return the class of each row, refusing a missing one."""
    dtype: Any = getattr(_only_column(y), "dtype", None)
    if hasattr(dtype, "numpy_dtype") and dtype.kind in "biu" and not np.asarray(y.isna()).any():
        y = y.to_numpy(dtype.numpy_dtype)  # pandas' nullable types would become floats
    y = column_or_1d(y, warn=True)
    if y.dtype == object:
        is_present = [_is_present(name) for name in y]
        if not all(is_present):
            raise ValueError(f"y has a missing value in row {is_present.index(False)}")
    assert_all_finite(y, input_name="y")
    return np.asarray(y)


def ordered_categories(y: Any) -> list[Any] | None:
    """Return the levels of an ordered Categorical, Arrow dictionary or Polars Enum, or None."""
    y = _only_column(y)
    if getattr(getattr(y, "type", None), "ordered", False):
        y = y.to_pandas()
    if getattr(getattr(y, "dtype", None), "ordered", False):
        return list(y.dtype.categories.tolist())
    dtype = nw.from_native(y, series_only=True).dtype if is_into_series(y) else None
    return list(dtype.categories) if isinstance(dtype, nw.Enum) else None


def distinct_classes(y: np.ndarray) -> np.ndarray:
    """Return the sorted classes of `y`, refusing so many that a fit would exhaust the memory."""
    found = np.unique(y)
    if len(found) <= _ALWAYS_FEW_CLASSES:
        return found
    count = f"y has {len(found):,} distinct values in {len(y):,} rows"
    if 2 * len(found) > len(y):
        raise ValueError(
            f"{count}, as an identifier or a measurement would. Each would be a class: check "
            "that y is the right column, or group its values"
        )
    if (scores := len(found) * len(y)) > _MAX_SCORES:
        raise ValueError(
            f"{count}, and a score for each in every row would take {8 * scores / 2**30:,.0f} "
            "GiB: group its values, or train in batches with convfy.torch or convfy.jax"
        )
    return found


def _only_column(y: Any) -> Any:
    return nw.from_native(y)[:, 0].to_native() if is_into_dataframe(y) else y


def _is_present(name: Any) -> bool:
    """Tell a name from None, NaN and pandas' NA, whose comparisons are not even booleans."""
    return name is not None and str(name == name) == "True"
