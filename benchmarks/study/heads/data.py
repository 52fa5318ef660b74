"""A cell's rows for one seed. Training and validation rows have the same wrong labels."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.datasets import load_svmlight_file

from benchmarks.study.embeddings import embedded
from benchmarks.study.heads.cells import FINE_TUNINGS, noise_of
from convfy import tasks
from convfy._estimators.tuning import make_folds

ROWS, FOLDS = 3600, 4
UNIFORM_SHARE, BY_CLASS_SHARE = 0.4, 0.3
REJECT_COST, FEE, PLACES = 0.2, 0.05, 10

_LABEL = {"banking77": "category", "clinc150": "intent", "noisy_agnews": "label"}


class Split(NamedTuple):
    task: tasks.Task
    size: int
    X: np.ndarray
    """Embeddings, or row numbers to fine-tune; to rank, NaN-padded (queries, items, features)."""
    y: np.ndarray
    fold: tuple[np.ndarray, np.ndarray]
    """The rows of `X` that train, and those that validate."""
    X_test: np.ndarray
    y_test: np.ndarray

    def losses(self, decisions, labels):
        sizes = (self.size,) if isinstance(self.task, tasks.SingleLabelTask) else ()
        return np.asarray(self.task.loss(decisions, labels, *sizes))


def read_table(folder, cell):
    return pd.read_csv(folder / f"{cell.data}.csv.gz", keep_default_na=False)


def load(folder, cell, seed):
    if cell.task.startswith("NDCG"):
        return _ranking(folder / f"{cell.data}.svm.gz", seed)
    table = read_table(folder, cell)
    X = np.arange(len(table)) if cell.model in FINE_TUNINGS else embedded(table.text.tolist())
    clean, people = _labels(table, cell)
    rng, is_usable = np.random.default_rng(seed), clean.reshape(len(X), -1)[:, 0] >= 0
    train = rng.permutation(np.flatnonzero(is_usable & (table.split == "train")))[:ROWS]
    test, size = np.flatnonzero(is_usable & (table.split == "test")), int(clean.max()) + 1
    y, draws = (people if noise_of(cell) == "people" else clean)[train], rng.random(len(train))
    if noise_of(cell) == "uniform":
        y = np.where(draws < UNIFORM_SHARE, rng.integers(size, size=len(y)), y)
    if noise_of(cell) == "by class":
        y = np.where(draws < BY_CLASS_SHARE, (y + 1) % size, y)
    groups = table.original_id.to_numpy()[train] if cell.data == "cebab" else None
    task, fold = _task(cell, table, clean, size), make_folds(FOLDS, y, y, y, groups, seed)[0]
    return Split(task, task.size or size, X[train], y, fold, X[test], clean[test])


def _labels(table, cell):
    """Return the true class of each row or -1, and what one person called it."""
    if cell.data != "cebab":
        names = table[_LABEL[cell.data]].replace("oos", None)
        clean, classes = pd.factorize(names, sort=True)
        return clean, classes.get_indexer(table.get("noisy_label", names))
    # One rater stands for people's noise and for the expert. The truth is the others' plurality.
    ratings = np.array([it.split()[:5] for it in table.ratings], int) - 1
    votes = (ratings[:, 1:, None] == np.arange(5)).sum(axis=1)
    is_clear = (votes == votes.max(axis=1, keepdims=True)).sum(axis=1) == 1
    clean, rater = np.where(is_clear, votes.argmax(axis=1), -1), ratings[:, 0]
    return (np.c_[clean, rater] if cell.task.startswith("defer") else clean), rater


def _task(cell, table, clean, size):
    if cell.task.startswith("hierarchy"):
        named = table[clean >= 0].assign(index=clean[clean >= 0]).groupby("index").first()
        paths = [[f"domain {domain}", index] for index, domain in named.domain.items()]
        return tasks.Hierarchy(paths, back_off="back-off" in cell.task)
    return {
        "0-1": tasks.ZeroOne(),
        "reject": tasks.Reject(REJECT_COST, size),
        "ordinal": tasks.Ordinal(),
        "defer": tasks.Defer(FEE, size),
    }[cell.task.partition(",")[0]]


def _ranking(path, seed):
    features, grades, queries = load_svmlight_file(str(path), query_id=True)
    is_test = pd.read_csv(path, sep="#", header=None)[1].str.strip().to_numpy() == "test"
    lists, _ = pd.factorize(2 * queries + is_test)
    places, features = pd.Series(lists).groupby(lists).cumcount(), features.toarray()
    X = np.full((lists.max() + 1, places.max() + 1, features.shape[1]), np.nan, np.float32)
    y, test = np.zeros(X.shape[:2], np.float32), np.isin(np.arange(len(X)), lists[is_test])
    known = features[~is_test]
    # Rows of about length 1, like the embeddings, so that the same learning rates serve.
    X[lists, places] = (features - known.mean(axis=0)) / known.var(axis=0).sum() ** 0.5
    y[lists, places] = 2**grades - 1
    fold = make_folds(FOLDS, y[~test], y[~test], y[~test], None, seed)[0]
    return Split(tasks.NDCG(PLACES), X.shape[1], X[~test], y[~test], fold, X[test], y[test])
