"""Sets of 77 to 1,000 classes whose sizes fall by a power of their rank, in training and test."""

import numpy as np
import pandas as pd

from benchmarks.study.data import Rows
from benchmarks.study.embeddings import embedded
from convfy._estimators.tuning import make_folds

_TEXT_LABELS = {"banking77": "category", "clinc150": "intent"}
GENERATED = "1,000 generated classes"
LONG_TAILS = [*_TEXT_LABELS, GENERATED]
# Embeddings have length 1, for which the default penalty of a linear model is far too strong.
_EMBEDDING_SCALE = 5


def load_long_tail(folder, name):
    """Return a list of (training rows, test rows)."""
    rng = np.random.default_rng(0)
    if name == GENERATED:
        centres, prior = 0.8 * rng.normal(size=(1000, 24)), 1 / np.arange(1, 1001)
        y = np.append(np.arange(1000), rng.choice(1000, 29_000, p=prior / prior.sum()))
        rows = Rows(centres[y] + rng.normal(size=(len(y), 24)), y)
        return [(rows.take(slice(10_000)), rows.take(slice(10_000, None)))]
    table = pd.read_csv(folder / f"{name}.csv.gz", keep_default_na=False)
    X, y = _EMBEDDING_SCALE * embedded(table.text.tolist()), table[_TEXT_LABELS[name]]
    y = pd.Categorical(y).codes.astype(int)
    kept = [
        rng.permutation(np.flatnonzero(y == label))[: max(3, int(300 / rank**0.85))]
        for rank, label in enumerate(rng.permutation(y.max() + 1), 1)
    ]
    rows = Rows(X, y).take(np.concatenate(kept))
    folds = make_folds(3, rows.X, rows.y, rows.y, None, 0)
    return [(rows.take(train), rows.take(test)) for train, test in folds]
