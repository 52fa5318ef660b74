"""Ranking rows by a priority, and cutting that ranking with a threshold. Budgets rest on this.

A row's key is its priority, raised by a hair in proportion to a hash of its features. So one
threshold can cut through rows that tie, and no decision depends on the rest of its batch.
"""

from typing import Any, NamedTuple, Self

import narwhals as nw
import numpy as np
import pandas as pd
from narwhals.dependencies import is_into_dataframe
from scipy import sparse, special

from convfy.metrics._held_out import as_numpy

# Priorities that differ only by rounding, as a forest's sums do, stay together.
_ROUNDING = 1e-14
# The most that a hash adds to a priority: this share of it, and that much where it is 0.
_HAIR, LEAST_PRIORITY = 1e-9, 1e-30
# A bound with a confidence is tested at this many cuts.
_TESTED_CUTS = 100


def hair(priorities: Any) -> Any:
    """Return the most by which each key exceeds its priority."""
    return _HAIR * np.abs(priorities) + LEAST_PRIORITY


def keys_of(priorities: np.ndarray, hashes: np.ndarray | None) -> np.ndarray:
    return priorities if hashes is None else np.asarray(priorities + hair(priorities) * hashes)


def hash_rows(features: Any, count: int) -> np.ndarray:
    """Return a number from 0 to 1 for each of `count` rows, whatever their container and types."""
    if sparse.issparse(features):
        features = features.tocsr() @ np.sqrt(np.arange(2, features.shape[1] + 2))
    if is_into_dataframe(features):
        columns = [it.to_numpy() for it in nw.from_native(features).iter_columns()]
    else:
        values = np.array(features, object) if isinstance(features, list) else as_numpy(features)
        if count not in np.cumprod(values.shape):
            raise ValueError(f"features of shape {values.shape} do not fit {count} rows")
        columns = list(values.reshape(count, -1).T)
    if len(columns[0]) != count:
        raise ValueError(f"features has {len(columns[0])} rows, not {count}")
    hashes = np.zeros(count, np.uint64)
    for column in columns:
        hashes = pd.util.hash_array(hashes ^ _hash_cells(column))
    return np.asarray(hashes / 2.0**64)


def _hash_cells(column: np.ndarray) -> np.ndarray:
    """Hash each number as a float32, since a column's type can change with its batch."""
    numbers = np.asarray(pd.to_numeric(column, errors="coerce"), np.float64)
    is_nan = np.isnan(numbers)
    with np.errstate(over="ignore"):
        hashes = pd.util.hash_array(np.where(is_nan, np.nan, numbers + 0.0).astype(np.float32))
    is_text = is_nan & ~pd.isna(column)
    hashes[is_text] = pd.util.hash_array(np.array(list(map(str, column[is_text])), object))
    return np.asarray(hashes)


def find_cuts(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows by falling key, the last one above each cut, and the cuts' thresholds."""
    order = np.argsort(-keys)
    keys, below = keys[order], np.append(keys[order][1:], -np.inf)
    ends = np.flatnonzero(keys - below > _ROUNDING * np.abs(keys))
    return order, ends, (keys[ends] + below[ends]) / 2


class Ranking(NamedTuple):
    """What lies above each cut, from the highest cut down to one that takes every row."""

    thresholds: np.ndarray
    shares: np.ndarray
    """The share of all rows."""
    hits: np.ndarray
    """The share of all rows that are above it and are hits: right answers, or positives."""
    counts: np.ndarray
    """The effective number of rows."""
    splits_tie: np.ndarray
    """Whether only the hashes tell the rows on its two sides apart."""

    @classmethod
    def of(
        cls,
        priorities: np.ndarray,
        hashes: np.ndarray | None,
        is_hit: np.ndarray,
        weights: np.ndarray,
        pools_ties: bool,
    ) -> Self:
        """With `pools_ties`, rows that tie share their hits, so no cut gains by lucky hashes."""
        order, ends, thresholds = find_cuts(keys_of(priorities, hashes))
        weights, priorities = weights[order] / weights.sum(), priorities[order]
        shares, hits = weights.cumsum(), (weights * is_hit[order]).cumsum()
        is_tied = np.append(-np.diff(priorities) <= hair(priorities[1:]), False) & (
            hashes is not None
        )
        if pools_ties:
            hits = np.interp(shares, np.r_[0, shares[~is_tied]], np.r_[0, hits[~is_tied]])
        counts = shares**2 / (weights**2).cumsum()
        return cls(thresholds, shares[ends], hits[ends], counts[ends], is_tied[ends])

    @property
    def hit_rates(self) -> np.ndarray:
        return np.asarray(np.minimum(self.hits / self.shares, 1))

    def proven_rates(self, floor: float, confidence: float) -> np.ndarray:
        """Tell which cuts have a hit rate of at least `floor`: all at once, with this confidence.

        The rate need not fall steadily, so the cuts are many hypotheses. Each tested one gets an
        equal part of the allowed risk, and passes what it has on to the next if it holds. This is
        Wiens's fallback procedure, on exact binomial tests.
        """
        counts = np.geomspace(min(10, self.counts[-1]), self.counts[-1], _TESTED_CUTS)
        tested = np.searchsorted(np.maximum.accumulate(self.counts), counts * (1 - _HAIR))
        chances = chance_of_as_many(self.hit_rates[tested], self.counts[tested], floor)
        is_proven, risk = np.zeros(len(self.shares), bool), 0.0
        for cut, chance in zip(tested, chances, strict=True):
            risk += (1 - confidence) / _TESTED_CUTS
            # A cut that is tested again only collects more of the risk.
            is_proven[cut] |= chance <= risk
            risk *= is_proven[cut]
        return is_proven


def chance_of_as_many(rates: np.ndarray, counts: Any, true_rate: float) -> np.ndarray:
    """Return the binomial chance of hit rates at least as high as `rates`, among `counts` rows."""
    hits = rates * counts
    return np.where(hits > 0, special.betainc(hits, counts - hits + 1, true_rate), 1.0)


def moved_threshold(
    threshold: float, held_out: tuple[Any, Any], seen: tuple[Any, Any], final: tuple[Any, Any]
) -> tuple[float, bool]:
    """Carry a threshold over from the folds' models to the one that was fitted on all rows.

    The last model's priorities differ from the others', and for a tree they are other steps
    altogether. They are known only for its training rows. So the share of new rows above a key is
    estimated as that of `final`, plus that of `held_out`, less that of `seen`, which comes from
    the folds' models on their own training rows. Each is a pair of keys and weights.

    Returns the threshold that keeps the share of `held_out`, and whether it splits a tie.
    """
    share = np.average(held_out[0] >= threshold, weights=held_out[1])
    parts = (final, 1), (held_out, 1), (seen, -1)
    keys = np.concatenate([keys for (keys, _), _ in parts])
    weights = np.concatenate([sign * weights / weights.sum() for (_, weights), sign in parts])
    order, ends, thresholds = find_cuts(keys)
    best = np.abs(weights[order].cumsum()[ends] - share).argmin()
    return float(thresholds[best]), bool(
        keys[order[ends[best]]] - thresholds[best] <= hair(thresholds[best])
    )
