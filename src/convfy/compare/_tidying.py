"""Turning a table as it was found into labelled rows of features."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd

from convfy.compare._cells import with_numbers
from convfy.compare._suspects import ends_with_sums, lookalikes, named_summaries, why_no_feature

_ROW_NUMBERS = r"__index_level_\d+__|Unnamed: 0"


def tidy(
    table: pd.DataFrame,
    label: Any,
    drop: Iterable[Any] = (),
    keep: Iterable[Any] = (),
    decimal: str | None = None,
) -> pd.DataFrame:
    """Read the numbers, and leave out `drop` and whatever is no example or no feature.

    What was left out, or read as categories, is listed in `attrs["notes"]`. `attrs["keep"]` holds
    `keep`, so that tidying the result again loses nothing.
    """
    drop, keep = ([names] if isinstance(names, str) else list(names) for names in (drop, keep))
    _check_names(table, label, drop, keep)
    keep = [*keep, *table.attrs.get("keep", [])]
    notes = list(table.attrs.get("notes", []))
    # pandas saves a shuffled table's row numbers, which give a sorted label away.
    numbering = [name for name in table.columns if re.fullmatch(_ROW_NUMBERS, str(name))]
    if numbering := [name for name in numbering if name not in (label, *keep)]:
        notes.append(f"left out the row numbers {numbering}")
    if label not in keep and (summaries := named_summaries(table, label)).any():
        notes.append(f"left out {summaries.sum()} row(s) of totals or averages")
        table = table[~summaries]
    table = _labelled_rows(table.drop(columns=[*drop, *numbering]), label, keep, decimal, notes)
    table = _features_only(table, label, keep, notes)
    if twins := lookalikes(table[label]):
        notes.append(f"the labels {twins} look alike, but were taken as separate classes")
    if texts := [name for name in table.columns[table.dtypes == np.object_] if name != label]:
        notes.append(f"read as categories: {texts}")
    table.attrs = {"notes": list(dict.fromkeys(notes)), "keep": keep}
    return table


def _check_names(table: pd.DataFrame, label: Any, drop: list[Any], keep: list[Any]) -> None:
    for name, count in Counter(table.columns).items():
        if count > 1 and name not in drop:
            raise ValueError(f"{count} columns are named {name!r}")
    for name in (label, *drop, *keep):
        if name not in table.columns:
            raise ValueError(f"there is no column {name!r}; the columns are {list(table.columns)}")
    for name in set(drop) & set(keep):
        raise ValueError(f"column {name!r} is dropped, but another option keeps or uses it")
    if label in drop or table.drop(columns=drop).shape[1] < 2:
        raise ValueError(f"the table needs the column {label!r} and at least one feature")


def _labelled_rows(
    table: pd.DataFrame, label: Any, keep: list[Any], decimal: str | None, notes: list[str]
) -> pd.DataFrame:
    """Return the rows that are examples, with their numbers read, and add to `notes`."""
    rows, cells = len(table), table[table[label].notna()]
    table = with_numbers(cells, label, decimal, keep)
    notes += table.attrs["units"]
    labelled = table[label].notna().to_numpy()
    if unlabelled := rows - labelled.sum():
        note = f"left out {unlabelled} row(s) without a label"
        if marks := sorted({str(cell).strip() for cell in cells[label][~labelled]} - {""}):
            note += f", counting {marks}; --keep {label} makes those classes"
        notes.append(note)
    table = table[labelled].reset_index(drop=True)
    for name in table.columns[table.dtypes == np.float64]:
        if np.isinf(table[name]).any():
            raise ValueError(f"column {name!r} has an infinite value")
    if label not in keep and ends_with_sums(table):
        notes.append("left out the last row, which holds totals of the rows above it")
        table = table.iloc[:-1].copy()
    if table[label].dtype.kind == "f" and (table[label] % 1 == 0).all():
        table[label] = table[label].astype(np.int64)
    return table


def _features_only(
    table: pd.DataFrame, label: Any, keep: list[Any], notes: list[str]
) -> pd.DataFrame:
    """Return `table` without the columns that are no features, and add to `notes`."""
    found = {
        name: f"left out column {name!r}, which holds {reason}; --keep {name} makes it a feature"
        for name, column in table.items()
        if name not in (label, *keep) and (reason := why_no_feature(column))
    }
    if found and len(found) == table.shape[1] - 1:
        raise ValueError(f"no feature is left: {'. '.join(found.values())}")
    notes += found.values()
    return table.drop(columns=list(found))
