"""Reading a cell's data set, and splitting it into training and test rows."""

import zlib
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_files

from convfy import tasks
from convfy._estimators.tuning import make_folds
from convfy.compare import make_preprocessor

REJECT_COST = 0.2
NOISY_SHARE = 0.3

_N_LABELS = {"emotions": 6, "scene": 6, "yeast": 14}
_ORDER = {"car": ["unacc", "acc", "good", "vgood"], "german_credit": ["good", "bad"]}
_FOLDS = 3
# From this many rows, one fold has enough test rows.
_LARGE = 4000


class Rows(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    """Class indices, or label sets."""
    costs: np.ndarray | None = None

    def take(self, rows):
        return Rows(*(None if part is None else part[rows] for part in self))


def load(folder, cell):
    """Return the cell's task, and a list of (training rows, test rows)."""
    if cell.data == "winequality-red":
        table = pd.read_csv(folder / f"{cell.data}.csv", sep=";")
    else:
        table = pd.read_csv(folder / f"{cell.data}.csv.gz")
    split = table.pop("split").to_numpy() if "split" in table else None
    y, costs = _pop_labels(table, cell.data), _pop_costs(table)
    if split is not None:
        folds = [(np.flatnonzero(split == "train"), np.flatnonzero(split == "test"))]
    else:
        folds = make_folds(_FOLDS, table, y, y, None, 0)[: 1 if len(y) >= _LARGE else _FOLDS]

    rng, splits = np.random.default_rng(zlib.crc32(cell.data.encode())), []
    task = _task(cell, y, rng)
    for train, test in folds:
        rows = Rows(make_preprocessor().fit(table.iloc[train]).transform(table), y.copy(), costs)
        if cell.task.endswith("noisy"):
            changed = train[rng.random(len(train)) < NOISY_SHARE]
            rows.y[changed] = rng.integers(y.max() + 1, size=len(changed))
        splits.append((rows.take(train), rows.take(test)))
    return task, splits


def load_enron(folder):
    """Return the training features and label sets, then the same for the test rows."""
    files = [folder / f"enron_{part}.svm.gz" for part in ("train", "test")]
    parts = load_svmlight_files(files, n_features=1001, multilabel=True, zero_based=True)
    parts[1::2] = (np.array([np.isin(range(53), row) for row in y], int) for y in parts[1::2])
    return parts


def _pop_labels(table, name):
    if name in _N_LABELS:
        return np.column_stack([table.pop(c) for c in table.columns[-_N_LABELS[name] :]])
    labels = table.pop(table.columns[-1])
    return pd.Categorical(labels, _ORDER.get(name)).codes.astype(int)


def _pop_costs(table):
    if "cost_fp" not in table:
        return None
    columns = [table.pop(f"cost_{kind}") for kind in ("tn", "fp", "fn", "tp")]
    return np.column_stack(columns).reshape(-1, 2, 2).astype(float)


def _task(cell, y, rng):
    size = y.max() + 1
    match cell.task:
        case "published costs" if cell.data == "german_credit":
            return tasks.CostMatrix([[0, 1], [5, 0]])
        case "random costs":
            return tasks.CostMatrix(rng.uniform(1, 10, (size, size)) * (1 - np.eye(size)))
        case "reject":
            return tasks.Reject(REJECT_COST, n_classes=size)
        case "ordinal":
            return tasks.Ordinal()
        case "top-3":
            return tasks.TopK(3)
        case "Hamming":
            return tasks.Hamming()
        case "F1":
            return tasks.FBeta(max_labels=y.sum(axis=1).max())
    return tasks.ZeroOne()  # costs per row replace it
