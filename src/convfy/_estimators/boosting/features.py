"""Turning a table into numbers for a booster, the same way for training and prediction."""

import re
from collections.abc import Iterator
from decimal import Decimal, InvalidOperation
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.utils.validation import check_array

from convfy._dask import is_dask

Categories = dict[int, list[str]]
"""For the position of each text or categorical column, its values as text."""


def as_pandas(X: Any) -> Any:
    """Return a Polars or Arrow table as a pandas one, and other input as it is."""
    # A pandas frame would answer for any attribute that is the name of a column.
    kind = type(X)
    if hasattr(kind, "column_names"):
        return X.to_pandas(date_as_object=False)
    if hasattr(kind, "iter_columns"):  # Polars' own to_pandas needs pyarrow
        return pd.DataFrame({column.name: column.to_numpy() for column in X.iter_columns()})
    if hasattr(kind, "collect"):
        raise TypeError("X is a lazy frame: pass the result of its collect()")
    return X


def find_categories(X: Any) -> dict[int, dict[str, Any]]:
    """Return each category of a pandas or Dask DataFrame by its text, in sorted order."""
    if not hasattr(X, "iloc"):
        return {}
    categories = {}
    for place, dtype in enumerate(X.dtypes):
        if dtype.kind in "OSU":
            values = X.iloc[:, [place]].dropna()
            values = values.drop_duplicates().compute() if is_dask(values) else values
            values = _factorized(values.iloc[:, 0])[1]
            # A database gives its numbers as objects. Only a Categorical makes numbers categories.
            if dtype.name == "category" or not all(isinstance(it, Number) for it in values):
                by_text = {_text(value): value for value in values}
                categories[place] = {text: by_text[text] for text in sorted(by_text)}
    return categories


def as_numbers(X: Any, categories: Categories) -> Any:
    """Return a float matrix in which a category is its index. Unknown and missing ones are NaN."""
    if is_dask(X):
        if not hasattr(X, "iloc"):
            return X.rechunk({1: -1})
        parts = X.map_partitions(_as_frame, categories, meta=dict.fromkeys(X.columns, float))
        return parts.to_dask_array(lengths=True)
    if categories or hasattr(X, "iloc"):
        X = pd.DataFrame(X.toarray() if sparse.issparse(X) else X).copy(deep=False)
        for place, dtype in enumerate(X.dtypes):
            if place in categories:
                X.isetitem(place, _category_indices(X.iloc[:, place], categories[place]))
            elif dtype.kind in "OSU":
                X.isetitem(place, _floats(X.iloc[:, place]))
    X = check_array(
        X,
        accept_sparse="csr",
        dtype=[np.float64, np.float32],
        ensure_all_finite="allow-nan",
    )
    # Neither library predicts a sparse array. This call also narrows indices of 64 bits.
    return sparse.csr_matrix((X.data, X.indices, X.indptr), X.shape) if sparse.issparse(X) else X


def allowed_names(names: Any, refused: str) -> list[str]:
    """Return distinct names, with "_" for each character that matches the pattern `refused`."""
    taken, allowed = set(names), []
    for name in names:
        if (changed := re.sub(refused, "_", name) or "_") != name:
            while changed in taken:
                changed += "_"
            taken.add(changed)
        allowed.append(changed)
    return allowed


def _as_frame(X: Any, categories: Categories) -> Any:
    values = as_numbers(X, categories) if len(X) else np.empty(X.shape)
    return type(X)(values.astype(float), columns=X.columns, index=X.index)


def _factorized(column: Any) -> tuple[np.ndarray, list[Any]]:
    try:
        codes, values = pd.factorize(column)
    except TypeError as error:
        raise TypeError(
            f"column {column.name!r} must hold one number or category in each cell: {error}"
        ) from error
    return codes, values.tolist()


def _floats(column: Any) -> np.ndarray:
    try:
        return np.asarray(column.astype(object).to_numpy(float, na_value=np.nan))
    except ValueError as error:
        raise ValueError(f"column {column.name!r} held numbers in training: {error}") from error


def _category_indices(column: Any, known: list[str]) -> np.ndarray:
    codes, values = _factorized(column)
    _refuse_parsed_categories(column.name, values, known)
    indices = {text: index for index, text in enumerate(known)}
    lookup = np.array([*(indices.get(_text(value), np.nan) for value in values), np.nan])
    return np.asarray(lookup[codes])


def _refuse_parsed_categories(name: Any, values: list[Any], known: list[str]) -> None:
    """Raise for a value such as 1 or True, if a category such as "01" or "TRUE" is read as it."""
    parsed = {_parsed(_text(value)): value for value in values if not isinstance(value, str)}
    for text in known if parsed else ():
        if (value := parsed.get(_parsed(text))) is not None and _text(value) != text:
            raise ValueError(
                f"column {name!r} has {value!r} where training had the text {text!r}: read the "
                "column as text, as with dtype=str"
            )


def _parsed(text: str) -> Decimal | str:
    """Return something that is equal for all spellings of one number or truth value."""
    try:
        number = Decimal(text)
    except InvalidOperation:
        return text.lower()
    return text if number.is_nan() else number


def _text(value: Any) -> str:
    # A column of whole numbers turns into floats when one cell is missing.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


# As float32 these take 128 MB. Training is also slower for each zero that is written out.
_MAX_CELLS = 2**25
# A matrix that stores this share of its cells grows only about threefold when it is made dense.
_DENSE_SHARE = 0.1


def must_stay_sparse(X: Any) -> bool:
    """Tell whether a training matrix is sparse, and too large to be made dense."""
    cells = X.shape[0] * X.shape[1]
    if is_dask(X):
        from dask.array.utils import meta_from_array

        return bool(cells > _MAX_CELLS and sparse.issparse(meta_from_array(X)))
    return bool(cells > _MAX_CELLS and sparse.issparse(X) and X.nnz < _DENSE_SHARE * cells)


def with_zeros(X: Any) -> Any:
    """Return a dense matrix or Dask array. XGBoost takes sparse zeros for missing cells."""
    if is_dask(X):
        return X.map_blocks(with_zeros, meta=np.empty((0, 0), np.float32))
    return X.astype(np.float32).toarray() if sparse.issparse(X) else X


def dense_blocks(X: Any) -> Iterator[Any]:
    """Yield the rows of a matrix in dense blocks. A sparse one is never made dense as a whole."""
    step = max(1, _MAX_CELLS // 8 // X.shape[1]) if sparse.issparse(X) else X.shape[0]
    for start in range(0, X.shape[0], step):
        yield with_zeros(X[start : start + step])
