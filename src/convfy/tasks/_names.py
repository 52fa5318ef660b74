"""The names of a task's classes, and matching the columns of a table with them."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import islice
from typing import Any, TypeAlias

import numpy as np

MAX_SIDE = 8192
"""The most classes or decisions of a cost matrix, one copy of which then takes 512 MiB."""

Names: TypeAlias = tuple[Hashable, ...]


def column_names(values: Any) -> Any:
    """Return the names of a pandas, Polars or Arrow table's columns, or None."""
    is_arrow = hasattr(type(values), "column_names")
    return values.column_names if is_arrow else getattr(values, "columns", None)


def in_order_of(classes: Sequence[Hashable], values: Any, argument: str, is_row: bool) -> Any:
    """Return a pandas, Polars or Arrow table as an array with its columns in this order.

    With `is_row`, a pandas Series is one row of such a table. Anything else comes back as it is.
    """
    names = column_names(values)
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


def read_names(
    argument: str, names: Iterable[Hashable] | None, limit: int | None = MAX_SIDE
) -> Names | None:
    """Check that `names` are distinct, and return them as a tuple of plain values."""
    if names is None:
        return None
    if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
        raise TypeError(f"{argument} must be a list of names, got {names!r}")
    first = islice(names, limit and limit + 1)
    plain = tuple(name.item() if isinstance(name, np.generic) else name for name in first)
    if limit and len(plain) > limit:
        raise ValueError(f"{argument} has more than {limit} names, the limit for a cost matrix")
    for name, count in Counter(plain).items():
        if count > 1:
            raise ValueError(f"{argument} must be distinct, but {name!r} appears {count} times")
    return plain


def align_axis(
    argument: str, axis: Iterable[Hashable], names: Names | None
) -> tuple[Names, list[int]]:
    """Return the names for one axis of a DataFrame, and where the DataFrame has each."""
    found = {name: place for place, name in enumerate(read_names(argument, axis) or ())}
    if names is None:
        # Classes named 0, 1, ... are their own indices, in whatever order the table lists them.
        indices = tuple(range(len(found)))
        are_indices = set(found) == set(indices) and not any(type(name) is bool for name in found)
        names = indices if are_indices else tuple(found)
    if set(names) != set(found):
        raise ValueError(f"{argument} is {list(names)}, but costs has {list(found)}")
    return names, [found[name] for name in names]
