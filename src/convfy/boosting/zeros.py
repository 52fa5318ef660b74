"""Giving XGBoost the zeros of a sparse matrix, which it would take for missing cells."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse

from convfy.boosting.features import is_dask

# As float32 these take 128 MB. Training is also slower for each zero that is written out.
_MOST_CELLS = 2**25
# A matrix that stores this share of its cells grows only about threefold when it is made dense.
_DENSE_SHARE = 0.1


def must_stay_sparse(X: Any) -> bool:
    """Tell whether this training matrix is sparse, and too large to be made dense."""
    cells = X.shape[0] * X.shape[1]
    if is_dask(X):
        from dask.array.utils import meta_from_array

        return bool(cells > _MOST_CELLS and sparse.issparse(meta_from_array(X)))
    return bool(cells > _MOST_CELLS and sparse.issparse(X) and X.nnz < _DENSE_SHARE * cells)


def with_zeros(X: Any) -> Any:
    """Return a dense matrix, or a Dask array of dense blocks."""
    if is_dask(X):
        return X.map_blocks(with_zeros, meta=np.empty((0, 0), np.float32))
    return X.astype(np.float32).toarray() if sparse.issparse(X) else X


def dense_blocks(X: Any) -> Iterator[Any]:
    """Yield the rows of a matrix in dense blocks. A sparse one is never made dense as a whole."""
    step = max(1, _MOST_CELLS // 8 // X.shape[1]) if sparse.issparse(X) else X.shape[0]
    for start in range(0, X.shape[0], step):
        yield with_zeros(X[start : start + step])
