"""Turning a table as it was found into labelled rows of features.

Only what is certain is left out. Whatever is in doubt goes into one error, with its options.
"""

import re
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from convfy.compare._cells import NO_VALUE, Cells, decimal_marks, folded, shown_marks, text_of
from convfy.compare._files import FilePath, TableFile
from convfy.compare._models import MAX_CATEGORIES
from convfy.compare._reading import Reading
from convfy.compare._splitting import DATE
from convfy.tasks import Hierarchy
from convfy.tasks._paths import SEPARATOR

_SAVED_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0")
_IDENTIFIER = re.compile(r"(?i:(.*[\W_])?(id|uuid))|.*[a-z]I[dD]")
_TOTAL = re.compile(r"((grand |sub[ -]?)?totals?|sum|average|mean):?", re.IGNORECASE)
# With more distinct numbers than this, a column that also has text is no set of categories.
_MAX_NUMERIC_CATEGORIES = 12
# Fewer distinct values than this can be evenly spaced by chance.
_MIN_IDENTIFIERS = 10


def read_table(
    path: FilePath,
    label: str,
    *,
    drop: Iterable[str] = (),
    keep: Iterable[str] = (),
    missing: Iterable[str] = (),
    ancestors: Sequence[str] = (),
    decimal: str | None = None,
    encoding: str = "utf-8",
) -> pd.DataFrame:
    """Read a CSV, TSV, gzip, Excel or Parquet file into the table that `compare` works on.

    The header is the first row that has `label`. `drop`, `keep` and `missing` are as for `compare`.
    With the columns `ancestors`, from the top down, each label becomes its whole path. What was
    left out is listed in `attrs["notes"]`.
    """
    file = TableFile(path, [label], encoding)
    (table,) = file.blocks()
    if ancestors:
        _check_names(table, [label, *ancestors], [])
        paths = _whole_paths(table, [*ancestors, label], missing)
        table = table.drop(columns=list(set(ancestors) - {label, *keep})).assign(**{label: paths})
    table.attrs = {"notes": file.notes, "reading": Reading({}, decimal, file.separator)}
    return tidy(table, label, drop, keep, missing)


def read_hierarchy(
    table: pd.DataFrame, label: Any, ancestors: Iterable[Any], back_off: bool = False
) -> Hierarchy:
    """Return the tree in which each label lies under its cells of `ancestors`, from the top down.

    Those columns give the label away, so drop them from the features.
    """
    rows = table[[*ancestors, label]].drop_duplicates().itertuples(index=False)
    return Hierarchy([[cell for cell in row if pd.notna(cell)] for row in rows], back_off)


def _whole_paths(table: pd.DataFrame, levels: list[str], missing: Iterable[str]) -> list[Any]:
    """Join each row's levels. An empty cell shortens the path."""
    rows = table[list(dict.fromkeys(levels))].replace(list(missing), None).itertuples(index=False)
    return [SEPARATOR.join(text_of(it) for it in row if pd.notna(it)) or None for row in rows]


def tidy(
    table: pd.DataFrame,
    label: Any,
    drop: Iterable[Any],
    keep: Iterable[Any],
    missing: Iterable[str],
) -> pd.DataFrame:
    """Return only float and text columns, and the label. Tidying that again changes nothing."""
    drop, keep, missing = (
        [it] if isinstance(it, str) else list(it) for it in (drop, keep, missing)
    )
    _check_names(table, [label, *keep], drop)
    keep, notes = [*keep, *table.attrs.get("keep", [])], list(table.attrs.get("notes", []))
    earlier = table.attrs.get("reading", Reading({}))
    table = _examples(table.drop(columns=drop), label, label in keep, missing, notes)
    columns = {name: Cells(column, missing) for name, column in table.items()}
    marks = decimal_marks(earlier.decimal, shown_marks(columns.values()), earlier.separator)
    decimal = min(marks) if len(marks) == 1 else None
    reading = Reading({}, decimal, earlier.separator, (*earlier.missing, *missing))
    result, questions = {}, []
    for name, cells in columns.items():
        try:
            if name == label:
                result[name] = _labels(table[name], cells, marks, name in keep)
            elif name in keep or _is_feature(cells, notes):
                reading.units[name] = _unit_of(cells)
                result[name] = reading.apply(cells, marks)
        except ValueError as error:
            questions.append(str(error))
    if questions or not reading.units:
        raise ValueError(
            ". ".join(questions or [f"the table has no feature beside {label!r}", *notes])
        )
    reading.units.update({it: earlier.units[it] for it in reading.units if it in earlier.units})
    notes += [
        f"read column {name!r} as numbers of {it!r}" for name, it in reading.units.items() if it
    ]
    if texts := [name for name, unit in reading.units.items() if unit is None]:
        notes.append(f"read as categories: {texts}")
    labels = columns[label].texts
    if twins := sorted(labels[folded(labels).duplicated(keep=False)]):
        notes.append(f"the labels {twins} look alike, but were taken as separate classes")
    table = pd.DataFrame(result).reset_index(drop=True)
    whole = [name for name, it in table.select_dtypes(float).items() if not (it % 1 > 0).any()]
    reading = reading._replace(whole=tuple(whole))
    table.attrs = {"notes": list(dict.fromkeys(notes)), "keep": keep, "reading": reading}
    return table


def _check_names(table: pd.DataFrame, used: list[Any], drop: list[Any]) -> None:
    for name, count in Counter(table.columns).items():
        if count > 1 and name not in drop:
            raise ValueError(f"{count} columns are named {name!r}")
    for name in (*used, *drop):
        if name not in table.columns:
            raise ValueError(f"there is no column {name!r}; the columns are {list(table.columns)}")
        if name in used and name in drop:
            raise ValueError(f"column {name!r} is dropped, but another option keeps or uses it")


def _examples(
    table: pd.DataFrame, label: Any, is_kept: bool, missing: list[str], notes: list[str]
) -> pd.DataFrame:
    """Leave out the rows that have no label, and those that are called a total."""
    cells = Cells(table[label], missing)
    labels = cells.as_text()
    is_left_out = labels.isna()
    if not is_kept:
        # Among text "NA" may be a class, and so may a "Total" of several rows.
        is_left_out |= labels.str.lower().isin(NO_VALUE if cells.are_numbers else ())
        is_total = table.iloc[:, 0].astype(str).str.fullmatch(_TOTAL) | labels.str.fullmatch(
            _TOTAL, na=False
        )
        is_left_out |= is_total & ~labels.duplicated(keep=False)
    if is_left_out.any():
        notes.append(f"left out {is_left_out.sum()} row(s) without a label, or of totals")
    if is_left_out.all():
        raise ValueError(f"column {label!r} has no labelled rows")
    return table[~is_left_out]


def _labels(column: pd.Series, cells: Cells, marks: set[str], is_kept: bool) -> pd.Series:
    """Return the labels as numbers, unless that would merge classes such as 1.1 and 1.10."""
    texts = cells.as_text()
    unclear = [text for text in cells.texts if text.lower() in NO_VALUE]
    # Only a last row of totals or remarks would have a label of its own where all others repeat.
    if (counts := texts.value_counts()).iloc[:-1].min() > 2 and counts[texts.iloc[-1]] == 1:
        unclear.append(texts.iloc[-1])
    if unclear and not is_kept:
        raise ValueError(
            f"the labels {unclear} may be classes, or mark rows that are no examples: give "
            f"--keep {cells.name} for classes, or --missing {shlex.join(unclear)}"
        )
    if column.dtype.kind not in "biuf" and not getattr(column.dtype, "ordered", False):
        spellings = {re.sub(r"[.,]0+$", "", text) for text in cells.texts}
        are_plain = all(re.fullmatch(r"[-+\d.,eE]*\d", text) for text in cells.texts)
        is_numeric = are_plain and cells.are_numbers and len(spellings) == len(set(cells.numbers))
        column = cells.as_numbers(marks) if is_numeric else texts
    is_whole = column.dtype.kind == "f" and (column % 1 == 0).all()
    return column.astype(np.int64) if is_whole else column


def _unit_of(cells: Cells) -> str | None:
    """Return the unit of a column of numbers, or None for text, such as codes 0110 and 110."""
    codes = {text for text in cells.texts if text.isdecimal()}
    are_codes = len({text.lstrip("0") for text in codes}) < len(codes)
    return max(cells.units, default="") if cells.are_numbers and not are_codes else None


def _is_feature(cells: Cells, notes: list[str]) -> bool:
    """Return False for what is certainly an identifier, and raise for a column that is in doubt."""
    name, distinct, rows = cells.name, len(cells.texts), cells.as_text().count()
    all_differ, steps = distinct == rows >= _MIN_IDENTIFIERS, np.diff(cells.numbers)
    if _SAVED_INDEX.fullmatch(str(name)) or (all_differ and _IDENTIFIER.fullmatch(str(name))):
        notes.append(f"left out column {name!r}, which holds identifiers; --keep {name} keeps it")
        return False
    word = shlex.quote(str(name))
    options = f"give --drop {word}, or --keep {word}"
    if _unit_of(cells) is not None:
        if all_differ and (np.diff(np.sort(cells.numbers)) == 1).all():
            raise ValueError(f"column {name!r} may number the rows: {options}")
        if all_differ and ((steps > 0).all() or (steps < 0).all()):
            notes.append(f"the rows are sorted by {name!r}; if it is an identifier, --drop it")
        return True
    options += " for categories"
    numbers = np.count_nonzero(~np.isnan(cells.numbers))
    if 2 * sum(map(bool, map(DATE.match, cells.texts))) > distinct:
        raise ValueError(f"column {name!r} holds dates: {options}, or --time {word}")
    if numbers > max(_MAX_NUMERIC_CATEGORIES, len(cells.words)) and not cells.are_numbers:
        odd = (
            f"also {cells.words[0]!r}" if cells.words else f"in the units {sorted(cells.units)[:5]}"
        )
        raise ValueError(f"column {name!r} holds numbers, but {odd}: {options}, or --missing WORD")
    if distinct > max(MAX_CATEGORIES, rows / 2):
        raise ValueError(f"column {name!r} holds text that differs in most rows: {options}")
    return True
