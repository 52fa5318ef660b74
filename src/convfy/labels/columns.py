"""Reading one column of classes from NumPy, pandas, Polars or Arrow."""

from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import is_into_dataframe, is_into_series
from sklearn.utils.validation import assert_all_finite, column_or_1d

# Up to this many classes a model is small enough to try, whatever the rows are.
_ALWAYS_FEW_CLASSES = 5000
# A fit holds several arrays of scores, and this many take 16 GiB in each.
_MOST_SCORES = 2**31


def read_column(y: Any) -> np.ndarray:
    """Return the class of each row, refusing a missing one."""
    dtype: Any = getattr(_only_column(y), "dtype", None)
    if hasattr(dtype, "numpy_dtype") and dtype.kind in "biu" and not np.asarray(y.isna()).any():
        y = y.to_numpy(dtype.numpy_dtype)  # pandas' nullable types would become floats
    y = column_or_1d(y, warn=True)
    if y.dtype == object:
        for row in [row for row, name in enumerate(y) if not _is_present(name)][:1]:
            raise ValueError(f"y has a missing value in row {row}")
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
    if (scores := len(found) * len(y)) > _MOST_SCORES:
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
