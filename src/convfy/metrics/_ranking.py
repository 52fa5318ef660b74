"""Ranking rows by a priority, and cutting that ranking with a threshold. Budgets rest on this.

A row's key is its priority, raised very slightly in proportion to a hash of its features. So one
threshold can cut through rows that tie, and no decision depends on the rest of its batch.
"""

from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

# Priorities that differ only by rounding, as a forest's sums do, stay together.
_ROUNDING = 1e-14
# The most that a hash adds to a priority: this share of it, and that much where it is 0.
_TIE_WIDTH, LEAST_PRIORITY = 1e-9, 1e-30
# A bound with a confidence is tested at this many cuts.
_TESTED_CUTS = 100
# A sum of weights may miss a limit by this much, through rounding alone.
SLACK = 1e-9


def tie_width(priorities: Any) -> Any:
    """Return the most by which each key exceeds its priority."""
    return _TIE_WIDTH * np.abs(priorities) + LEAST_PRIORITY


def keys_of(priorities: np.ndarray, hashes: np.ndarray | None) -> np.ndarray:
    return priorities if hashes is None else np.asarray(priorities + tie_width(priorities) * hashes)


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
        is_tied = np.zeros(len(order), bool)  # whether a row ties with the next one
        if hashes is not None:
            is_tied[:-1] = -np.diff(priorities) <= tie_width(priorities[1:])
        if pools_ties:
            hits = np.interp(shares, np.r_[0, shares[~is_tied]], np.r_[0, hits[~is_tied]])
        counts = shares**2 / (weights**2).cumsum()
        return cls(thresholds, shares[ends], hits[ends], counts[ends], is_tied[ends])

    @property
    def hit_rates(self) -> np.ndarray:
        return np.asarray(np.minimum(self.hits / self.shares, 1))

    def cuts_with_rate(self, floor: float, confidence: float | None, min_rows: float) -> np.ndarray:
        """Return the cuts whose hit rate reaches `floor`: with a confidence, or on enough rows."""
        if confidence is not None:
            return np.flatnonzero(self._is_proven(floor, confidence))
        is_enough = self.counts >= min_rows - SLACK
        return np.flatnonzero(is_enough & (self.hit_rates >= floor - SLACK))

    def best_rate(self, min_rows: float) -> tuple[float, float]:
        """Return the best hit rate that can be had, rounded down, and its share of the rows."""
        rates = np.where(self.counts >= min_rows - SLACK, self.hit_rates, -1)
        cut = np.flatnonzero(rates >= rates.max() - SLACK)[-1]
        return np.floor(rates[cut] * 1e4 + 1e-6) / 1e4, self.shares[cut]

    def _is_proven(self, floor: float, confidence: float) -> np.ndarray:
        """Tell which cuts have a hit rate of at least `floor`: all at once, with this confidence.

        The rate need not fall steadily, so the cuts are many hypotheses. Each tested one gets an
        equal part of the allowed risk, and passes what it has on to the next if it holds. This is
        Wiens's fallback procedure, on exact binomial tests.
        """
        counts = np.geomspace(min(10, self.counts[-1]), self.counts[-1], _TESTED_CUTS)
        tested = np.searchsorted(np.maximum.accumulate(self.counts), counts * (1 - SLACK))
        chances = chance_of_as_many(self.hit_rates[tested], self.counts[tested], floor)
        is_proven, risk = np.zeros(len(self.shares), bool), 0.0
        for cut, chance in zip(tested, chances, strict=True):
            risk += (1 - confidence) / _TESTED_CUTS
            # A cut that is tested again only collects more of the risk.
            is_proven[cut] |= chance <= risk
            if not is_proven[cut]:
                risk = 0.0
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
    moved, key_above = thresholds[best], keys[order[ends[best]]]
    return float(moved), bool(key_above - moved <= tie_width(moved))
