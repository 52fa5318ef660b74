"""Reading new rows by the rules that a training table was read by."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from convfy.compare._cells import Cells, decimal_marks, shown_marks, units_agree
from convfy.compare._files import FilePath, TableFile


class Reading(NamedTuple):
    """How a table was read."""

    units: dict[Any, str | None]
    """For each column the unit of its numbers, which may be empty, or None if it is text."""
    decimal: str | None = None
    separator: str | None = None
    missing: tuple[str, ...] = ()
    whole: tuple[Any, ...] = ()
    """The columns that held only whole numbers. In them, 5.848 may well have a thousands mark."""

    def apply(self, cells: Cells, marks: set[str]) -> pd.Series:
        """Return a column as text or as numbers, and refuse cells that do not fit its rule."""
        name, unit = cells.name, self.units[cells.name]
        if unit is None:
            return cells.as_text()
        if cells.words:
            line = (cells.as_text() == cells.words[0]).idxmax()
            raise ValueError(
                f"column {name!r} needs numbers, but line {line} has {cells.words[0]!r}"
            )
        if not units_agree({unit, *cells.units}):
            raise ValueError(
                f"column {name!r} needs the unit {unit!r}, but has {sorted(cells.units)}"
            )
        return cells.as_numbers(set() if name in self.whole and len(marks) == 2 else marks)

    def blocks(
        self, file: TableFile, decimal: str | None, cells_at_once: int | None = None
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Yield each block of a new file as it stands, and as these rules read it."""
        shown: set[str] = set()
        for block in file.blocks(cells_at_once):
            columns = [Cells(it, self.missing) for _, it in select(block, list(self.units)).items()]
            shown |= shown_marks(it for it in columns if self.units[it.name] is not None)
            # A file with other separators may well have another decimal mark.
            earlier = self.decimal if file.separator == self.separator else None
            marks = decimal_marks(decimal, shown, file.separator, earlier)
            yield block, pd.DataFrame({it.name: self.apply(it, marks) for it in columns})


def select(table: pd.DataFrame, names: Sequence[Any]) -> pd.DataFrame:
    """Return the columns of these names, in any letter case if that leaves no doubt."""
    folded = np.array([str(name).casefold() for name in table.columns])
    places = {
        name: np.flatnonzero(
            table.columns == name if name in table else folded == str(name).casefold()
        )
        for name in names
    }
    if absent := [name for name, found in places.items() if len(found) != 1]:
        raise ValueError(
            f"the table needs one column for each of {absent}, but has {list(table.columns)}"
        )
    return table.iloc[:, [found[0] for found in places.values()]].set_axis(list(places), axis=1)


def reading_of(table: pd.DataFrame) -> Reading:
    """Return the rules for just the columns of this table. Without any, their types decide."""
    reading: Reading = table.attrs.get("reading", Reading({}))
    by_type = {name: "" if it.kind in "biuf" else None for name, it in table.dtypes.items()}
    return reading._replace(
        units={name: reading.units.get(name, it) for name, it in by_type.items()}
    )


def read_like(
    path: FilePath, like: pd.DataFrame, *, decimal: str | None = None, encoding: str = "utf-8"
) -> pd.DataFrame:
    """Read the columns of `like` from a new file, as `read_table` read them from the first.

    Every row of data is kept, in its order. Other columns, such as the label, need not be there.
    """
    ((_, table),) = reading_of(like).blocks(TableFile(path, like.columns, encoding), decimal)
    return table.reset_index(drop=True)
