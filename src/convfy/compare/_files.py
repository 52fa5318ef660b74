"""Reading tables and cost files."""

import glob
import gzip
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import duckdb
import numpy as np
import pandas as pd

from convfy._labels.names import shown
from convfy.compare._cells import as_names, with_numbers
from convfy.compare._delimited import split_cells
from convfy.compare._tidying import tidy
from convfy.tasks import CostMatrix

_PARQUET = "from read_parquet(?, hive_partitioning = false)"
_SHORT_HEADER = (
    "If the first column holds row names, as R writes them, start the header with a separator"
)


def read_table(
    path: str | os.PathLike[str],
    label: str,
    *,
    drop: Iterable[str] = (),
    keep: Iterable[str] = (),
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> pd.DataFrame:
    """Read a CSV, TSV, gzip, Excel or Parquet file into the table that `compare` works on.

    The header is the first row that has `label`. What was left out, such as identifiers, dates or
    rows without a label, is listed in `attrs["notes"]`. `drop` and `keep` are as for `compare`.
    """
    table = cells = _read(path, encoding, label)
    if not _is_parquet(path):
        has_label = (cells == label).any(axis=1) & (cells.notna().sum(axis=1) > 1)
        first = int(has_label.argmax() if has_label.any() else cells.notna().sum(axis=1).argmax())
        table = _under_header(cells, first, path)
    return tidy(table, label, drop, keep, decimal)


def read_costs(
    path: str | os.PathLike[str],
    classes: Any,
    *,
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> CostMatrix:
    """Read costs with the true classes down the first column and the decisions across the header.

    The rows must name exactly the distinct values of `classes`.
    """
    classes, table = np.unique(classes), _read(path, encoding)
    if not _is_parquet(path):
        cells = table[table.notna().sum(axis=1) > 1].dropna(how="all", axis=1)  # not titles
        if len(cells) < 2:
            raise ValueError(f"{path} needs a header of decisions, and a row for each class")
        table = cells.iloc[1:].set_axis(cells.iloc[0], axis=1)
    if table.iloc[:, 0].isna().any():
        raise ValueError(f"{path} has a row that names no class in its first column")
    rows = as_names([str(name) for name in table.iloc[:, 0]], classes)
    for name in rows:
        if name not in classes.tolist():
            raise ValueError(
                f"{path} has the class {name!r}, but the data's classes are {shown(classes)}"
            )
    for name in set(classes.tolist()) - set(rows):
        raise ValueError(f"{path} has no row for the class {name!r}")
    costs = _read_cost_columns(table.iloc[:, 1:], decimal, path)
    columns = as_names([str(name) for name in table.columns[1:]], classes)
    return CostMatrix(pd.DataFrame(costs, rows, columns), classes)


def _read_cost_columns(cells: pd.DataFrame, decimal: str | None, path: Any) -> np.ndarray:
    names = [
        f"column {place}" if pd.isna(name) else f"column {place} ({name!r})"
        for place, name in enumerate(cells.columns, 2)
    ]
    costs = with_numbers(cells.set_axis(names, axis=1), None, decimal)
    for header, (name, column) in zip(cells.columns, costs.items(), strict=True):
        if column.dtype == object and column.notna().any():
            raise ValueError(
                f"{name} of {path} holds text, {shown(column.dropna().to_numpy())}: each column "
                "after the first is a decision, so give it numbers, or remove it if it is remarks"
            )
        if pd.isna(header):
            raise ValueError(f"{name} of {path} has no name in the header. {_SHORT_HEADER}")
        if column.isna().any():
            raise ValueError(f"{name} of {path} needs a number for each class")
    return np.asarray(costs)


def _is_parquet(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


def _read(path: str | os.PathLike[str], encoding: str, label: str | None = None) -> pd.DataFrame:
    """Return a Parquet file's table, or another file's cells with line numbers as the index."""
    # The libraries would also take a URL or a pattern.
    if not Path(path).is_file():
        raise ValueError(f"there is no file {os.fspath(path)!r}")
    try:
        if _is_parquet(path):
            return _read_parquet(Path(path))
        is_workbook = Path(path).suffix.lower() in (".xlsx", ".xlsm")
        cells = (
            _read_workbook(path, label)
            if is_workbook
            else split_cells(_text(path, encoding), label)
        )
    except (ValueError, KeyError, duckdb.Error, EOFError, zlib.error, BadZipFile) as error:
        cause = str(error).partition("\n")[0]
        raise ValueError(f"cannot read {path}: {cause}") from error
    return _without_blanks(cells, path)


def _read_parquet(path: Path) -> pd.DataFrame:
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as connection:
        return connection.execute(_PARQUET, [glob.escape(str(path.resolve()))]).df()


def _read_workbook(path: str | os.PathLike[str], label: str | None) -> pd.DataFrame:
    """Return the cells of the first sheet that has `label`, or else of the first sheet."""
    sheets = pd.read_excel(
        path, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    name, cells = max(sheets.items(), key=lambda sheet: (sheet[1] == label).any(axis=None))
    cells.index += 1
    if len(sheets) > 1:
        cells.attrs["notes"] = [f"read only the sheet {name!r}"]
    return cells


def _text(path: str | os.PathLike[str], encoding: str) -> str:
    opener: Any = gzip.open if Path(path).suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=encoding) as file:
            return str(file.read().removeprefix("\ufeff"))
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"it is not {encoding} text: give its --encoding, or save it as CSV or .xlsx"
        ) from error


def _without_blanks(cells: pd.DataFrame, path: Any) -> pd.DataFrame:
    strip = np.frompyfunc(lambda it: (it.strip() or None) if isinstance(it, str) else it, 1, 1)
    stripped = pd.DataFrame(strip(cells.to_numpy()), cells.index, dtype=object)
    stripped = stripped.dropna(how="all").dropna(how="all", axis=1)
    if stripped.empty:
        raise ValueError(f"{path} is empty")
    stripped.attrs = cells.attrs
    return stripped


def _under_header(cells: pd.DataFrame, first: int, path: Any) -> pd.DataFrame:
    """Return the rows after row `first`, with its cells as their names."""
    cells = cells.iloc[first:].dropna(how="all", axis=1)
    header, rows, notes = cells.iloc[0], cells.iloc[1:], list(cells.attrs.get("notes", []))
    is_header = (rows == header).loc[:, header.notna()].all(axis=1)
    is_remark = (rows.notna().sum(axis=1) == 1) & (header.notna().sum() > 2)
    if (is_header | is_remark).any():
        notes.append(
            f"left out {(is_header | is_remark).sum()} row(s) with one cell or the header's"
        )
    rows = rows[~(is_header | is_remark)]
    for column in cells.columns[header.isna() & rows.notna().any()]:
        if column != cells.columns[0]:
            raise _unnamed_column(rows[column], column > header.last_valid_index(), path)
        notes.append("left out the first column, which has no name")
    table = rows.loc[:, header.notna()].set_axis([str(it) for it in header.dropna()], axis=1)
    table.attrs = cells.attrs | {"notes": notes}
    return table


def _unnamed_column(cells: pd.Series, is_past_header: bool, path: Any) -> ValueError:
    line = cells.first_valid_index()
    place = f"line {line} of {path} has {cells[line]!r} in column {cells.name + 1}"
    if not is_past_header:
        return ValueError(f"{place}, which has no name in the header")
    if cells.notna().mean() > 0.5:
        return ValueError(
            f"{place}, and most rows have more cells than the header. {_SHORT_HEADER}"
        )
    return ValueError(
        f"{place}, so more cells than the header: is a separator inside a cell that lacks quotes?"
    )
