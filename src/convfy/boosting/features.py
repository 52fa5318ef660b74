"""Turning a table into numbers for a booster, the same way for training and prediction."""

from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.validation import check_array

Categories = dict[int, list[str]]
"""For the position of each text or categorical column, its values as text."""


def find_categories(X: Any) -> Categories:
    """Return the categories of a pandas or Dask DataFrame; other input has none."""
    if not hasattr(X, "iloc"):
        return {}
    categories = {}
    for place, dtype in enumerate(X.dtypes):
        if dtype.kind in "OSU":
            values = X.iloc[:, [place]].dropna().drop_duplicates()
            values = values.compute() if is_dask(values) else values
            values = values.iloc[:, 0].tolist()
            # A database gives its numbers as objects. Only a Categorical makes numbers categories.
            if dtype.name == "category" or not all(isinstance(it, Number) for it in values):
                categories[place] = sorted({_text(value) for value in values})
    return categories


def as_numbers(X: Any, categories: Categories) -> Any:
    """Return a float matrix in which a category is its index. Unknown and missing ones are NaN."""
    if is_dask(X):
        if not hasattr(X, "iloc"):
            return X.rechunk({1: -1})
        parts = X.map_partitions(_as_frame, categories, meta=dict.fromkeys(X.columns, float))
        return parts.to_dask_array(lengths=True)
    if categories:
        import pandas as pd  # categories only come from a DataFrame

        X = pd.DataFrame(X).copy(deep=False)
        for place, values in categories.items():
            codes, seen = pd.factorize(X.iloc[:, place])
            known = {value: index for index, value in enumerate(values)}
            lookup = np.array([*(known.get(_text(value), np.nan) for value in seen), np.nan])
            X.isetitem(place, lookup[codes])
    if hasattr(X, "iloc"):
        X = X.copy(deep=False)
        for place in np.flatnonzero(X.dtypes == np.object_).tolist():
            X.isetitem(place, X.iloc[:, place].to_numpy(float, na_value=np.nan))
    X = check_array(
        X,
        accept_sparse="csr",
        dtype=[np.float64, np.float32],
        ensure_all_finite="allow-nan",
        accept_large_sparse=False,
    )
    return sparse.csr_matrix(X) if sparse.issparse(X) else X  # neither predicts a sparse array


def is_dask(X: Any) -> bool:
    return hasattr(X, "__dask_graph__")


def _as_frame(X: Any, categories: Categories) -> Any:
    values = as_numbers(X, categories) if len(X) else np.empty(X.shape)
    return type(X)(values.astype(float), columns=X.columns, index=X.index)


def _text(value: Any) -> str:
    # A column of whole numbers turns into floats when one cell is missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
