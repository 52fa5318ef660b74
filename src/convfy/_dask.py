"""Working on the row blocks of a Dask array or DataFrame. Dask is imported only if one is given."""

from collections.abc import Callable
from typing import Any

import numpy as np


def is_dask(X: Any) -> bool:
    return hasattr(X, "__dask_graph__")


def computed(values: Any) -> Any:
    """Return a Dask collection's values, and anything else as it is."""
    return values.compute() if is_dask(values) else values


def _blocks(X: Any) -> list[Any]:
    if hasattr(X, "iloc"):
        return list(X.to_delayed())
    # An optimised graph would not keep the data of a persisted array alive.
    return list(X.rechunk({1: -1}).to_delayed(optimize_graph=False).flat)


def _lengths(X: Any) -> tuple[int, ...]:
    is_known = not hasattr(X, "iloc") and not np.isnan(X.shape[0])
    if is_known:
        return tuple(X.chunks[0])
    import dask

    return tuple(dask.compute(*map(dask.delayed(len), _blocks(X))))


def split_like(X: Any, values: Any) -> Any:
    """Return an array with an entry for each row as a Dask array with the blocks of `X`."""
    import dask.array

    values = values if is_dask(values) else dask.array.from_array(np.asarray(values), chunks=-1)
    return values.rechunk((_lengths(X), *values.shape[1:]))


def map_rows(function: Callable[..., Any], X: Any, empty: np.ndarray, *arrays: Any) -> Any:
    """Return a lazy array of `function(block, *blocks of arrays)`. `empty` is it for no rows."""
    import dask.array

    def call(function: Callable[..., Any], block: Any, *others: Any) -> Any:
        return function(block, *others) if block.shape[0] else empty

    shared, blocks = dask.delayed(function), _blocks(X)  # a model is sent once, not for each block
    others = [_blocks(split_like(X, it)) for it in arrays]
    lengths = [np.nan] * len(blocks) if hasattr(X, "iloc") else X.chunks[0]
    parts = [
        dask.array.from_delayed(
            dask.delayed(call)(shared, *given), (length, *empty.shape[1:]), meta=empty
        )
        for length, *given in zip(lengths, blocks, *others, strict=True)
    ]
    return dask.array.concatenate(parts)


def gathered(function: Callable[[Any], Any], X: Any) -> Any:
    """Return `function(X)` in this process. The blocks of a Dask collection stay where they are."""
    if not is_dask(X):
        return function(X)
    import dask

    call = dask.delayed(lambda block: [function(block)] if block.shape[0] else [])
    return np.concatenate([it for part in dask.compute(*map(call, _blocks(X))) for it in part])


def take_frame_rows(X: Any, rows: np.ndarray) -> Any:
    """Return some rows of a Dask DataFrame, given in rising order."""
    import dask.dataframe

    edges = np.cumsum([0, *_lengths(X)])
    by_block = np.split(rows, np.searchsorted(rows, edges[1:-1]))
    parts = [
        block.take(chosen - start)
        for block, chosen, start in zip(_blocks(X), by_block, edges, strict=False)
    ]
    return dask.dataframe.from_delayed(parts, meta=X._meta)


def local_model(classifier: Any) -> Any:
    """Return one of the boosters' own Dask classifiers as one that predicts a block by itself."""
    if hasattr(classifier, "to_local"):
        return classifier.to_local()
    if not (hasattr(classifier, "get_booster") and hasattr(classifier, "_client_sync")):
        return classifier
    import xgboost

    local = xgboost.XGBClassifier()
    local.load_model(classifier.get_booster().save_raw())
    return local
