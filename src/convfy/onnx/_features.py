"""A graph's features, which are one matrix or a table of named columns."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from convfy._arrays.onnx import functions as xp
from convfy._arrays.onnx.array import Symbolic, astype, record

Features: TypeAlias = Symbolic | dict[str, Symbolic]
"""Each column of a table has the shape (rows, 1)."""


def is_text(array: Symbolic) -> bool:
    return bool(array.dtype == object)


def is_missing(column: Symbolic) -> Symbolic:
    """Text is missing if it is empty, or what `astype(str)` makes of a missing cell."""
    if is_text(column):
        return ~xp.isnan(category_indices(column, ["", "nan", "None", "<NA>"]))
    return xp.isnan(astype(column, np.float64))


def columns_of(features: Features, names: Sequence[Any] | None) -> list[Symbolic]:
    """Return a table's columns of these names, or else all columns in their order."""
    if isinstance(features, Symbolic):
        return [features[:, place : place + 1] for place in range(features.shape[1])]
    return list(features.values()) if names is None else [features[name] for name in names]


def as_matrix(
    features: Features, model: Any, dtype: Any, categories: dict[int, list[str]] | None = None
) -> Symbolic:
    """Return the model's columns as floats. A category becomes its index, or NaN if unknown."""
    if isinstance(features, Symbolic) and not categories and not is_text(features):
        return astype(features, dtype)
    parts = []
    for place, column in enumerate(columns_of(features, getattr(model, "feature_names_in_", None))):
        if categories and place in categories:
            column = category_indices(column, categories[place])
        elif is_text(column):
            raise NotImplementedError(
                f"column {place} holds text, which {type(model).__name__} cannot take in ONNX: "
                "put an encoder before it"
            )
        parts.append(astype(column, dtype))
    return xp.concat(parts, axis=1)


def category_indices(column: Symbolic, categories: list[str]) -> Symbolic:
    """Return each cell's place among the categories as a float, or NaN if it is not among them."""
    if is_text(column):
        return record(
            "LabelEncoder",
            [column],
            np.zeros((0, 1), np.float32),
            domain="ai.onnx.ml",
            keys_strings=categories,
            values_floats=[float(place) for place in range(len(categories))],
            default_float=np.nan,
        )
    numbers = [float({"False": 0, "True": 1}.get(text, text)) for text in categories]
    matches = astype(column == np.array(numbers), np.int64)
    return xp.where(xp.max(matches, axis=1) > 0, xp.argmax(matches, axis=1), np.nan)[:, None]
