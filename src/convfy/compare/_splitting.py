"""How the rows are split: shuffled, by group, or in the order of time."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit

from convfy._estimators.tuning import Fold, make_folds

# Three, since every outer fold tunes twice.
INNER_FOLDS = 3

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY_AND_MONTH = r"(\d\d?)[-/.](\d\d?)[-/.](?:\d{4}|\d\d)\b"
DATE = re.compile(
    rf"\d{{4}}(?:[-/.]\d\d?[-/.]\d|-(?:0\d|1[0-2])$)|{_DAY_AND_MONTH}"
    rf"|\d\d?\.?[ -]{_MONTH}[ -]\d\d|{_MONTH} \d\d?,? \d{{4}}",
    re.IGNORECASE,
)
"""The start of a date, in the forms that people write."""


class Splitting(NamedTuple):
    """The names of the columns that decide it, or None."""

    groups: Any = None
    time: Any = None

    @property
    def columns(self) -> list[Any]:
        """The columns that are no features."""
        if None not in self:
            raise ValueError("folds follow groups or time, not both")
        return [name for name in self if name is not None]

    @property
    def inner_cv(self) -> Any:
        """The tuners' `cv`."""
        return INNER_FOLDS if self.time is None else TimeSeriesSplit(INNER_FOLDS)

    def units(self, table: pd.DataFrame) -> np.ndarray:
        """Return a number for each row, shared by the rows that depend on each other."""
        if self.groups is None:
            return np.arange(len(table))
        units = np.asarray(pd.factorize(table[self.groups])[0])
        # A row without a group is a group of its own.
        return np.where(units < 0, units.max() + np.cumsum(units < 0), units)

    def folds(self, table: pd.DataFrame, y: np.ndarray, count: int, seed: int) -> list[Fold]:
        """Return the outer folds. With `time`, the table is in that order."""
        if self.time is None:
            groups = None if self.groups is None else self.units(table)
            if groups is not None and groups.max() < count:
                raise ValueError(f"column {self.groups!r} needs more than {count} groups")
            return make_folds(count, table, y, y, groups, seed)
        # Rows of one moment stay on one side.
        moments, distinct = pd.factorize(_moments(table, self.time))
        if len(distinct) <= count:
            raise ValueError(f"column {self.time!r} needs more than {count} different times")
        folds = [
            (np.flatnonzero(moments <= past[-1]), np.flatnonzero(np.isin(moments, future)))
            for past, future in TimeSeriesSplit(count).split(distinct)
        ]
        # The inner folds train on at most this share of a fold's rows, and need two classes.
        share = INNER_FOLDS / (INNER_FOLDS + 1)
        if not (folds := [it for it in folds if len(set(y[it[0][: int(share * len(it[0]))]])) > 1]):
            raise ValueError(f"the early rows by {self.time!r} have only one class to learn from")
        return folds


def in_time_order(table: pd.DataFrame, time: Any) -> pd.DataFrame:
    """Return the rows from first to last, by a column of numbers or of dates."""
    return table.iloc[np.argsort(_moments(table, time).to_numpy(), kind="stable")]


def _moments(table: pd.DataFrame, time: Any) -> pd.Series:
    column = table[time]
    if count := column.isna().sum():
        raise ValueError(f"column {time!r} decides the folds, but {count} of its cells are empty")
    if column.dtype.kind in "iuf":
        if column.between(1, 13).all() and (column * 1e4 % 1e4).round().between(1900, 2100).all():
            raise ValueError(f"column {time!r} looks like month.year: write it as 2024-12")
        return column
    texts = column.astype(str)
    first, second = texts.str.extract(f"^{_DAY_AND_MONTH}").astype(float).dropna().to_numpy().T
    is_day_first, is_month_first = bool((first > 12).any()), bool((second > 12).any())
    if is_day_first == is_month_first and (first != second).any():
        raise ValueError(
            f"column {time!r} could have the day or the month first: write dates as 2024-12-31"
        )
    moments = pd.to_datetime(texts, format="ISO8601", errors="coerce", utc=True)
    others = texts[moments.isna() & texts.str.match(DATE)]
    if len(others):
        moments = moments.fillna(
            pd.to_datetime(others, format="mixed", dayfirst=is_day_first, errors="coerce", utc=True)
        )
    if moments.isna().any():
        cell = texts[moments.isna()].iloc[0]
        raise ValueError(f"column {time!r} has {cell!r}: write times as numbers or as dates")
    return moments
