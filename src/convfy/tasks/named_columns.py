"""Matching the columns of a table with a task's classes."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np


def in_order_of(classes: Sequence[Hashable], values: Any, argument: str, is_row: bool) -> Any:
    """Return a pandas, Polars or Arrow table as an array with its columns in this order.

    With `is_row`, a pandas Series is one row of such a table. Anything else comes back as it is.
    """
    is_arrow = hasattr(type(values), "column_names")
    names = values.column_names if is_arrow else getattr(values, "columns", None)
    if names is None and is_row and hasattr(values, "iloc"):
        names = values.index
    if names is None:
        return values
    # Polars and Arrow name every column with text, also where the classes are numbers.
    places: dict[Hashable, int] = {str(name): place for place, name in enumerate(names)}
    places |= {name: place for place, name in enumerate(names)}
    order = [places.get(name, places.get(str(name), -1)) for name in classes]
    if sorted(order) == list(range(len(names))):
        return np.asarray(values)[..., order]
    if type(names).__name__ == "RangeIndex" and names.start == 0:  # what pandas gives a bare array
        return values
    raise ValueError(
        f"{argument} has the columns {list(names)!r:.300}, but the task's classes are "
        f"{list(classes)!r:.300}. Name them so, or pass an array in the task's order"
    )
