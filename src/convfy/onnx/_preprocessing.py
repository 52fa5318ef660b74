"""The two transformers that meet missing cells, as functions of their (rows, 1) columns.

skl2onnx's imputer has no float64 and no missing text. Its encoder cuts floats to integers, and
miscounts infrequent categories.
"""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder

from convfy._arrays import fill_rows
from convfy._arrays.onnx import functions as xp
from convfy._arrays.onnx.array import Symbolic, astype, constant
from convfy._arrays.types import SameArray
from convfy.onnx._features import category_indices, is_missing, is_text


def impute(imputer: SimpleImputer, columns: list[Symbolic]) -> list[Symbolic]:
    """Return the columns that have a fill value, filled in, and then any indicators."""
    marker, filled, masks = imputer.missing_values, [], []
    for column, fill in zip(columns, imputer.statistics_, strict=True):
        if pd.isna(marker):
            masks.append(is_missing(column))
        else:
            masks.append(category_indices(column, [str(marker)]) == 0)
        if not pd.isna(fill):
            fill = np.array(str(fill), object) if is_text(column) else float(fill)
            filled.append(xp.where(masks[-1], fill, column))
    flagged = imputer.indicator_.features_ if imputer.add_indicator else []
    return filled + [astype(masks[place], np.float64) for place in flagged]


def encode_one_hot(encoder: OneHotEncoder, columns: list[Symbolic]) -> list[Symbolic]:
    """Return each column's indicators. A category that Python would refuse gives NaN."""
    parts: list[SameArray] = []
    for place, (column, categories) in enumerate(zip(columns, encoder.categories_, strict=True)):
        unknown, is_known = len(categories), ~pd.isna(categories)
        # The categories for a missing cell come last.
        missing = unknown if is_known.all() else is_known.sum()
        index = category_indices(column, [str(it) for it in categories[is_known]])
        index = xp.where(xp.isnan(index), xp.where(is_missing(column), missing, unknown), index)
        width, hot_places = _hot_places(encoder, place)
        part = astype(constant(hot_places)[astype(index, np.int64)] == np.arange(width), np.float64)
        is_refused = encoder.handle_unknown == "error"
        parts.append(fill_rows(index[:, 0] == unknown, np.nan, part) if is_refused else part)
    return parts


def _hot_places(encoder: Any, place: int) -> tuple[int, np.ndarray]:
    """Return a column's width, and where the 1 is for each category and then an unknown one.

    The encoder itself is asked, so that dropped and infrequent categories need no logic here.
    """
    cells = [*encoder.categories_[place]]
    if encoder.handle_unknown == "error":
        cells.append(cells[0])
    else:
        cells.append("\N{REPLACEMENT CHARACTER}" if isinstance(cells[0], str) else -np.pi)
    rows = pd.DataFrame([[it[0] for it in encoder.categories_]] * len(cells))
    rows[place] = pd.Series(cells, dtype=object if isinstance(cells[0], str) else float)
    rows.columns = getattr(encoder, "feature_names_in_", rows.columns)
    with warnings.catch_warnings(action="ignore"):
        encoded = sparse.csr_array(encoder.transform(rows))
    start, width = sum(encoder._n_features_outs[:place]), encoder._n_features_outs[place]
    return width, (encoded[:, start : start + width] @ np.arange(1, width + 1)).astype(int) - 1
