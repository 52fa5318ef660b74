"""Time a fit on letter beside LogisticRegression, its growth with the rows, and the first call."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold
from timing import (
    milliseconds,
    print_header,
    print_machine,
    print_row,
    ratio,
    side_by_side,
    with_spread,
)

from convfy import ConvFY, tasks
from convfy.compare import compare
from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV


def letter(folder):
    """Return the standardised training rows, their labels, and the same for the test rows."""
    table = pd.read_csv(folder / "letter.csv.gz")
    train, labels = (table.pop("split") == "train").to_numpy(), table.pop("lettr").to_numpy(str)
    features = ((table - table[train].mean()) / table[train].std()).to_numpy()
    return features[train], labels[train], features[~train], labels[~train]


def fits(X, y, X_test, y_test):
    models = {
        "LogisticRegression": LogisticRegression(max_iter=1000),
        "ConvFYClassifier": ConvFYClassifier(),
    }
    times = side_by_side({name: partial(model.fit, X, y) for name, model in models.items()}, 5)
    print_header("model", "time", "ratio", "iterations", "test error")
    for name, model in models.items():
        speed = milliseconds(times, name), with_spread(times, name, "LogisticRegression")
        print_row(name, *speed, model.n_iter_[0], f"{1 - model.score(X_test, y_test):.2%}")


def tuning(X, y):
    folds, Cs = list(StratifiedKFold(5, shuffle=True, random_state=0).split(X, y)), 10
    theirs = LogisticRegressionCV(
        Cs=Cs,
        cv=folds,
        max_iter=1000,
        l1_ratios=[0],
        scoring="accuracy",
        use_legacy_attributes=False,
    )
    ours, seconds = ConvFYClassifierCV(Cs=Cs, cv=folds), []
    for model in (theirs, ours):
        start = time.perf_counter()
        model.fit(X, y)
        seconds.append(time.perf_counter() - start)
    each = seconds[1] / len(ours.strengths_)
    print_header("LogisticRegressionCV", "ConvFYClassifierCV, for each strength", "ratio")
    print_row(f"{seconds[0]:.1f} s", f"{each:.1f} s", f"{each / seconds[0]:.2f}")


def peak_memory(function):
    tracemalloc.start()
    function()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(X, y):
    rng = np.random.default_rng(0)
    scores, labels = rng.normal(size=(10**6, 26)).astype(np.float32), rng.integers(26, size=10**6)
    matrix = ConvFY(tasks.CostMatrix(rng.random((26, 26))))

    def on_rows(loss):
        return lambda n: partial(loss.value_and_grad, scores[: n * 10**5], labels[: n * 10**5])

    jobs = {
        "0-1 loss, from 100,000 x 26": on_rows(ConvFY()),
        "cost matrix, from 100,000 x 26": on_rows(matrix),
        # The same objective at both sizes, so the same iterations.
        "fit on letter": lambda n: partial(
            ConvFYClassifier(C=1 / n).fit, np.tile(X, (n, 1)), np.tile(y, n)
        ),
    }
    table = pd.DataFrame(X).assign(early=y < "G").rename(columns=str)
    jobs["`compare`, from 1,600 rows"] = lambda n: partial(compare, table[: 1600 * n], "early")
    print_header("at ten times the rows", "time", "peak memory")
    for name, job in jobs.items():
        sizes = {1: job(1), 10: job(10)}
        slower = ratio(side_by_side(sizes, 3), 10, 1)
        print_row(name, f"{slower:.1f}", f"{peak_memory(sizes[10]) / peak_memory(sizes[1]):.1f}")


def first_call():
    code = (
        "import time; start = time.perf_counter(); import convfy; "
        "convfy.ConvFY().value_and_grad([0.0, 1], 0); print(time.perf_counter() - start)"
    )
    seconds = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            for _ in ("empty", "warm"):
                environment = os.environ | {"NUMBA_CACHE_DIR": cache}
                printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
                seconds.append(float(printed))
    print_header("import and first 0-1 loss", "time")
    print_row("empty compile cache", f"{np.median(seconds[::2]):.1f} s")
    print_row("warm compile cache", f"{np.median(seconds[1::2]):.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder; see docs/data.md")
    data = letter(parser.parse_args().data)
    print_machine("scikit-learn")
    fits(*data)
    tuning(*data[:2])
    growth(*data[:2])
    first_call()
