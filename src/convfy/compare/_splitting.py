"""How the rows are split: shuffled, by group, or in the order of time."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import TimeSeriesSplit

from convfy._estimators.tuning import Fold, make_folds

# Three, since every outer fold tunes twice.
INNER_FOLDS = 3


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
        return np.asarray(pd.factorize(_whole(table, self.groups))[0])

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
    """Return the rows from first to last, by a column of numbers or of ISO 8601 dates."""
    return table.iloc[np.argsort(_moments(table, time).to_numpy(), kind="stable")]


def _moments(table: pd.DataFrame, time: Any) -> pd.Series:
    column = _whole(table, time)
    if column.dtype.kind in "iuf":
        if column.between(1, 13).all() and (column * 1e4 % 1e4).round().between(1900, 2100).all():
            raise ValueError(f"column {time!r} looks like month.year: write it as 2024-12")
        return column
    moments = pd.to_datetime(column, format="ISO8601", errors="coerce", utc=True)
    if moments.isna().any():
        cell = column[moments.isna()].tolist()[0]
        raise ValueError(f"column {time!r} has {cell!r}: write times as numbers or as 2024-12-31")
    return moments


def _whole(table: pd.DataFrame, name: Any) -> pd.Series:
    if count := table[name].isna().sum():
        raise ValueError(f"column {name!r} decides the folds, but {count} of its cells are empty")
    return table[name]
