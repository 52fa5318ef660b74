"""Hashing the features of each row, to tell rows apart whose probabilities tie."""

from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from narwhals.dependencies import is_into_dataframe
from scipy import sparse

from convfy._dask import gathered, is_dask
from convfy.metrics._held_out import as_numpy


def hash_rows(features: Any, count: int) -> np.ndarray:
    """Return a number from 0 to 1 for each of `count` rows, whatever their container and types."""
    if is_dask(features):
        return np.asarray(gathered(lambda block: hash_rows(block, block.shape[0]), features))
    if sparse.issparse(features):
        features = features.tocsr() @ np.sqrt(np.arange(2, features.shape[1] + 2))
    if is_into_dataframe(features):
        columns = [it.to_numpy() for it in nw.from_native(features).iter_columns()]
    else:
        values = np.array(features, object) if isinstance(features, list) else as_numpy(features)
        if count not in np.cumprod(values.shape):
            raise ValueError(f"features of shape {values.shape} do not fit {count} rows")
        columns = list(values.reshape(count, -1).T)
    if len(columns[0]) != count:
        raise ValueError(f"features has {len(columns[0])} rows, not {count}")
    hashes = np.zeros(count, np.uint64)
    for column in columns:
        hashes = pd.util.hash_array(hashes ^ _hash_cells(column))
    return np.asarray(hashes / 2.0**64)


def _hash_cells(column: np.ndarray) -> np.ndarray:
    """Hash each number as a float32, since a column's type can change with its batch."""
    numbers = np.asarray(pd.to_numeric(column, errors="coerce"), np.float64)
    is_nan = np.isnan(numbers)
    with np.errstate(over="ignore"):
        hashes = pd.util.hash_array(np.where(is_nan, np.nan, numbers + 0.0).astype(np.float32))
    is_text = is_nan & ~pd.isna(column)
    hashes[is_text] = pd.util.hash_array(np.array(list(map(str, column[is_text])), object))
    return np.asarray(hashes)
