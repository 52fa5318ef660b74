"""Linear models on the standard multilabel splits, tuned on the training rows alone."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.study.data import load_enron
from benchmarks.timing import print_header, print_row
from convfy.sklearn import ConvFYClassifierCV
from convfy.tasks import FBeta, Hamming

# Dembczynski et al., ICML 2013, table 2: Hamming loss of one model per label, and F1 of the exact
# plug-in, in percent.
PUBLISHED = {"scene": (10.51, 74.44), "yeast": (20.03, 65.47), "enron": (4.54, 61.04)}
LABELS = {"scene": 6, "yeast": 14}


def load(folder, name):
    """Return the training features and label sets, then the same for the test rows."""
    if name == "enron":
        return load_enron(folder)
    table = pd.read_csv(folder / f"{name}.csv.gz")
    train = (table.pop("split") == "train").to_numpy()
    X, y = np.hsplit(table.to_numpy(), [-LABELS[name]])
    return X[train], y[train], X[~train], y[~train]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder; see docs/data.md")
    parser.add_argument("--only", nargs="+", choices=PUBLISHED, default=PUBLISHED)
    options = parser.parse_args()
    print_header(
        "data", "measure, %", "published", "strength 0", "tuned", "its strength", "its `C`"
    )
    for name in options.only:
        X, y, X_test, y_test = load(options.data, name)
        for task, figure in zip((Hamming(), FBeta()), PUBLISHED[name], strict=True):
            cells = []
            search = {"Cs": np.logspace(-1.5, 0.5, 5), "tol": 1e-3}
            if (name, task) == ("enron", FBeta()):  # 690,000 weights: the full search takes hours
                search |= {"Cs": [0.1, 0.3, 1], "cv": 2, "n_jobs": 2}
            for strengths in ([0], [0, 1]):
                model = ConvFYClassifierCV(task, strengths=strengths, **search)
                losses = 100 * task.loss(model.fit(X, y).predict(X_test), y_test)
                mean = losses.mean() if task == Hamming() else 100 - losses.mean()
                cells.append(f"{mean:.2f} ± {losses.std(ddof=1) / np.sqrt(len(losses)):.2f}")
            measure = "Hamming loss" if task == Hamming() else "per-row F1"
            print_row(name, measure, figure, *cells, f"{model.strength_:g}", f"{model.C_:.2g}")
