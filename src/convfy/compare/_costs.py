"""Reading a file of costs."""

from typing import Any

import numpy as np
import pandas as pd

from convfy._labels.names import shown
from convfy.compare._cells import Cells, as_names, decimal_marks, shown_marks, text_of, units_agree
from convfy.compare._files import FilePath, TableFile
from convfy.tasks import CostMatrix


def read_costs(
    path: FilePath, classes: Any, *, decimal: str | None = None, encoding: str = "utf-8"
) -> CostMatrix:
    """Read costs with the true classes down the first column and the decisions across the header.

    The rows must name exactly the distinct values of `classes`.
    """
    classes = np.unique(classes)
    file = TableFile(path, classes, encoding)
    rows = [cells for _, cells in file.rows() if len(cells) - cells.count(None) > 1]  # no titles
    if len(rows) < 2:
        raise ValueError(f"{path} needs a header of decisions, and a row for each class")
    if rows[0][0] is not None and len(rows[0]) < min(map(len, rows[1:])):
        rows[0].insert(0, None)  # R writes no cell above the classes
    table = pd.DataFrame([dict(enumerate(cells)) for cells in rows], dtype=object)
    table = table.dropna(how="all", axis=1)
    header, table = table.iloc[0, 1:], table.iloc[1:]
    if header.isna().any() or table.iloc[:, 0].isna().any():
        raise ValueError(
            f"{path} needs a name above each column of costs, and a class before each row"
        )
    names = as_names(list(map(text_of, table.iloc[:, 0])), classes)
    if unknown := [name for name in names if name not in classes.tolist()]:
        raise ValueError(
            f"{path} has the class {unknown[0]!r}, but the data's classes are {shown(classes)}"
        )
    if absent := [name for name in classes.tolist() if name not in names]:
        raise ValueError(f"{path} has no row for the class {absent[0]!r}")
    columns = [Cells(table[place].rename(name)) for place, name in header.items()]
    marks = decimal_marks(decimal, shown_marks(columns), file.separator)
    costs = np.column_stack([cells.as_numbers(marks) for cells in columns])
    for cells, values in zip(columns, costs.T, strict=True):
        if np.isnan(values).any():
            raise ValueError(
                f"column {cells.name!r} of {path} needs a number for each class, but has "
                f"{cells.as_text()[np.isnan(values)].iloc[0]!r}. Every column is a decision"
            )
    if not units_agree(units := set().union(*(cells.units for cells in columns))):
        raise ValueError(f"{path} has costs in several units: {sorted(units)}")
    decisions = as_names(list(map(text_of, header)), classes)
    return CostMatrix(pd.DataFrame(costs, names, decisions), classes)
