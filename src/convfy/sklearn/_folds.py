"""Choosing the rows that `DecisionClassifier` holds out, and those on which it probes a model."""

from typing import Any

import numpy as np

from convfy._estimators.tuning import Fold
from convfy._labels.names import shown
from convfy._labels.priors import weights_for_prior
from convfy.metrics._hashing import hash_rows
from convfy.metrics._held_out import HeldOut

# About this many training rows are predicted, to see how a model treats them.
_SAMPLED_ROWS = 10_000
# A class with fewer rows than this may well fall into one fold by chance.
_ROWS_THAT_MUST_SPREAD = 10
# Labels that switch to and from a class no more often than this are sorted, not mixed.
_SWITCHES_IF_SORTED = 10
# Folds by groups need more distinct rows than this.
_TOO_FEW_GROUPS = 10


def usable_folds(folds: list[Fold], rows: HeldOut, needs_every_class: bool) -> list[Fold]:
    """Return the folds, without held-out rows of a class that their training rows lack."""
    if rows.has_label_sets:
        return folds
    labels = rows.labels
    usable = [(train, test[np.isin(labels[test], labels[train])]) for train, test in folds]
    usable = [(train, test) for train, test in usable if len(test) and np.ptp(labels[train])]
    tested, kept = _count_held_out(folds, rows), _count_held_out(usable, rows)
    is_lost = (tested >= _ROWS_THAT_MUST_SPREAD) & (kept == 0)
    if needs_every_class and (is_lost.any() or not usable):
        raise ValueError(
            f"the classes {shown(rows.names[is_lost if usable else kept == 0])} are never held "
            "out from a model that knows them and another class. Use shuffled, stratified "
            "folds, or groups that spread each class over several folds"
        )
    return usable


def _count_held_out(folds: list[Fold], rows: HeldOut) -> np.ndarray:
    counts = np.zeros(len(rows.names), int)
    for _, test in folds:
        counts += np.bincount(rows.labels[test], minlength=len(counts))
    return counts


def groups_of_copies(X: Any, labels: np.ndarray) -> np.ndarray | None:
    """Return groups that keep oversampled copies of a row in one fold, if there are any.

    Synthetic rows cannot be kept with their sources, so they are refused where they show.
    """
    hashes = hash_rows(X, len(labels))
    # Oversamplers append their rows, class by class, to those that they were given.
    start = np.flatnonzero(labels != labels[-1])[-1] + 1
    has_last_class, n_appended = labels[:start] == labels[-1], len(labels) - start
    is_mixed_in = np.count_nonzero(np.diff(has_last_class)) > _SWITCHES_IF_SORTED
    is_beyond_chance = has_last_class.mean() ** n_appended < 1e-12
    if is_mixed_in and is_beyond_chance and np.isin(hashes[start:], hashes[:start]).mean() < 0.5:
        raise ValueError(
            f"the last {n_appended} rows have one class, as after SMOTE. Synthetic rows "
            "would leak into every fold: put the sampler into a pipeline with the estimator, "
            "and fit on the real rows, without class_prior. If they are real, shuffle the rows"
        )
    _, groups, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    return groups if counts.max() > 1 and len(counts) > _TOO_FEW_GROUPS else None


def sample_rows(rows: HeldOut) -> tuple[np.ndarray, np.ndarray]:
    """Return some rows, all of each rare class among them, with weights that keep the shares."""
    order = np.random.default_rng(0).permutation(np.flatnonzero(rows.weights))
    if rows.has_label_sets or len(order) <= _SAMPLED_ROWS:
        sample = np.sort(order[:_SAMPLED_ROWS])
        return sample, rows.weights[sample]
    order = order[np.argsort(rows.labels[order], kind="stable")]
    labels = rows.labels[order]
    place_in_class = np.arange(len(order)) - np.searchsorted(labels, labels)
    sample = np.sort(order[place_in_class < _SAMPLED_ROWS / len(rows.names)])
    totals = np.bincount(rows.labels, rows.weights)
    return sample, weights_for_prior(totals, rows.labels[sample], rows.weights[sample])
