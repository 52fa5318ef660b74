"""Reading a taxonomy from columns of a table."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

import pandas as pd

from convfy.tasks import Hierarchy


def read_hierarchy(
    table: pd.DataFrame, label: Any, ancestors: Iterable[Any], back_off: bool = False
) -> Hierarchy:
    """Return the tree in which each label lies under its cells of `ancestors`, from the top down.

    An empty cell, or one that repeats the next, shortens the path. Those columns give the label
    away, so drop them from the features.
    """
    ancestors, paths = list(ancestors), dict[Any, list[Any]]()
    for *cells, name in table[[*ancestors, label]].drop_duplicates().itertuples(index=False):
        # Codes often start anew in each column.
        above = [
            cell if isinstance(cell, str) else f"{column} {cell:.15g}"
            for column, cell in zip(ancestors, cells, strict=True)
            if pd.notna(cell)
        ]
        path = [it for it, _ in groupby([*above, name])]
        if paths.setdefault(name, path) != path:
            raise ValueError(f"the class {name!r} has two paths: {paths[name]} and {path}")
    return Hierarchy(paths.values(), back_off)
