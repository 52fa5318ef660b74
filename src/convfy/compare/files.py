"""Reading tables and cost files. DuckDB finds the separators."""

import glob
import gzip
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import numpy as np
import pandas as pd

from convfy.compare.cells import as_names, with_numbers
from convfy.labels.names import shown
from convfy.tasks import CostMatrix

# Every cell as text and every line as a row, so that nothing is dropped unseen.
_CSV = """from read_csv(?, all_varchar = true, header = false, skip = 0, null_padding = true,
    comment = '', quote = '"', escape = '"', sample_size = -1, parallel = false{})"""
_ROW_NUMBERS = r"__index_level_\d+__|Unnamed: 0"
_SEPARATOR = r"[,;\t|]"
_PARQUET = "from read_parquet(?, hive_partitioning = false)"


def read_table(
    path: str | os.PathLike[str],
    label: str,
    *,
    drop: Iterable[str] = (),
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> pd.DataFrame:
    """Read a CSV, TSV, gzip or Parquet file into the table that `compare` works on.

    The header is the first row that has `label`. See `tidy` for the rest.
    """
    table = cells = _query(path, encoding, label)
    if not _is_parquet(path):
        has_label = (cells == label).any(axis=1) & (cells.notna().sum(axis=1) > 1)
        first = int(has_label.argmax() if has_label.any() else cells.notna().sum(axis=1).argmax())
        table = _under_header(cells, first, path)
    return tidy(table, label, drop, decimal)


def tidy(
    table: pd.DataFrame, label: Any, drop: Iterable[Any] = (), decimal: str | None = None
) -> pd.DataFrame:
    """Leave out the `drop` columns and the rows without a label, and read the numbers.

    What was left out, or read as categories, is listed in `attrs["notes"]`.
    """
    drop = [drop] if isinstance(drop, str) else list(drop)
    notes = list(table.attrs.get("notes", []))
    for name, count in Counter(table.columns).items():
        if count > 1 and name not in drop:
            raise ValueError(f"{count} columns are named {name!r}")
    for name in (label, *drop):
        if name not in table.columns:
            raise ValueError(f"there is no column {name!r}; the columns are {list(table.columns)}")
    if label in drop or table.drop(columns=drop).shape[1] < 2:
        raise ValueError(f"the table needs the column {label!r} and at least one feature")
    # pandas saves a shuffled table's row numbers, which give a sorted label away.
    if numbering := [name for name in table.columns if re.fullmatch(_ROW_NUMBERS, str(name))]:
        drop = list({*drop, *numbering})
        notes.append(f"left out the row numbers {numbering}")
    labelled = table[label].notna()
    table = with_numbers(table.drop(columns=drop)[labelled], label, decimal)
    table = table[table[label].notna()].reset_index(drop=True)
    if len(table) < len(labelled):
        notes.append(f"left out {len(labelled) - len(table)} row(s) without a label")
    if table[label].dtype.kind == "f" and (table[label] % 1 == 0).all():
        table[label] = table[label].astype(np.int64)
    for name in table.columns[table.dtypes == np.float64]:
        if np.isinf(table[name]).any():
            raise ValueError(f"column {name!r} has an infinite value")
    if texts := [name for name in table.columns[table.dtypes == np.object_] if name != label]:
        notes.append(f"read as categories: {texts}")
    table.attrs = {"notes": list(dict.fromkeys(notes))}
    return table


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
    classes, table = np.unique(classes), _query(path, encoding)
    if not _is_parquet(path):
        cells = table[table.notna().sum(axis=1) > 1]  # not titles
        table = cells[1:].set_axis(cells.iloc[0] if len(cells) else cells.columns, axis=1)
    rows, columns = (
        as_names([str(n) for n in names], classes)
        for names in (table.iloc[:, 0], table.columns[1:])
    )
    for name in rows:
        if name not in classes.tolist():
            raise ValueError(
                f"{path} has the class {name!r}, but the data's classes are {shown(classes)}"
            )
    for name in set(classes.tolist()) - set(rows):
        raise ValueError(f"{path} has no row for the class {name!r}")
    costs = with_numbers(table.iloc[:, 1:].set_axis(range(len(columns)), axis=1), None, decimal)
    for place, column in costs.items():
        if column.dtype == object or column.isna().any():
            raise ValueError(f"{path} needs a number for each class under {columns[place]!r}")
    return CostMatrix(pd.DataFrame(costs.to_numpy(), rows, columns), classes)


def _is_parquet(path: str | os.PathLike[str]) -> bool:
    return Path(path).suffix.lower() in (".parquet", ".pq")


def _query(path: str | os.PathLike[str], encoding: str, label: str | None = None) -> pd.DataFrame:
    """Return a Parquet file's table, or a text file's cells from the line that has `label` on."""
    # DuckDB would also take a URL or a pattern, and install what it needs to fetch them.
    if not Path(path).is_file():
        raise ValueError(f"there is no file {os.fspath(path)!r}")
    settings: Any = {"autoinstall_known_extensions": False}
    try:
        with duckdb.connect(config=settings) as connection, TemporaryDirectory() as folder:
            if _is_parquet(path):
                return connection.execute(_PARQUET, [glob.escape(str(Path(path).resolve()))]).df()
            opener: Any = gzip.open if Path(path).suffix.lower() == ".gz" else open
            with opener(path, "rt", encoding=encoding) as file:
                text = file.read().removeprefix("\ufeff")
            # A title can mislead DuckDB about the separator.
            body = Path(folder, "table.csv")
            start, separator = _header(text, label)
            body.write_text(text[start:], "utf-8")
            query = _CSV.format(separator and f", delim = '{separator}'")
            cells = _without_blanks(connection.execute(query, [str(body)]).df(), path)
            cells.attrs["separator"] = separator
            return cells
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} is not {encoding} text: give its --encoding, or save it as CSV"
        ) from error
    except (duckdb.Error, EOFError, zlib.error) as error:
        unfit = "a row has more cells than the header, or a quote is not closed"
        cause = unfit if "sniffing" in str(error) else str(error).split("\n")[0]
        raise ValueError(f"cannot read {path}: {cause}") from error


def _header(text: str, label: str | None) -> tuple[int, str]:
    """Return where the first line with `label` as a cell starts, and the separator beside it.

    If there is none, that is the first line with two cells, and no separator.
    """
    cell = rf' *"?{re.escape(label or "")}"? *'
    beside = rf"^{cell}({_SEPARATOR})|({_SEPARATOR}){cell}(?:\2|$)"
    named = label and re.search(beside, text, re.MULTILINE)
    found = named or re.search(rf"{_SEPARATOR}.", text)
    start = text.rfind("\n", 0, found.start()) + 1 if found else 0
    return start, (named[1] or named[2]) if named else ""


def _without_blanks(cells: pd.DataFrame, path: Any) -> pd.DataFrame:
    cells = cells.apply(lambda column: column.astype("string").str.strip().replace("", None))
    cells = cells.dropna(how="all").dropna(how="all", axis=1)
    if cells.empty:
        raise ValueError(f"{path} is empty")
    return cells


def _under_header(cells: pd.DataFrame, first: int, path: Any) -> pd.DataFrame:
    """Return the rows after row `first`, with its cells as their names."""
    header, rows, notes = cells.iloc[first], cells.iloc[first + 1 :], []
    is_header = (rows == header).fillna(False).loc[:, header.notna()].all(axis=1)
    is_remark = (rows.notna().sum(axis=1) == 1) & (header.notna().sum() > 2)
    if (is_header | is_remark).any():
        notes.append(
            f"left out {(is_header | is_remark).sum()} row(s) with one cell or the header's"
        )
    rows = rows[~(is_header | is_remark)]
    for place in np.flatnonzero(header.isna() & rows.notna().any()):
        if place > 0:
            cell = rows.iloc[:, place].dropna().iloc[0]
            raise ValueError(
                f"{path} has a row with {cell!r} in column {place + 1}, which has no name in the "
                "header: is a separator inside a cell that lacks quotes?"
            )
        notes.append("left out the first column, which has no name")
    table = rows.loc[:, header.notna()].set_axis(header.dropna().tolist(), axis=1)
    table.attrs = cells.attrs | {"notes": notes}
    return table
