"""Time a boosting round beside the built-in objective, and compare bounds on the curvature."""

import argparse
from functools import partial
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import xgboost as xgb
from fit_speed import letter
from sklearn.model_selection import train_test_split
from timing import print_header, print_machine, print_row, side_by_side, with_spread

from convfy import lightgbm, xgboost

LIBRARIES = {
    "LightGBM": (lightgbm, partial(lgb.LGBMClassifier, verbosity=-1)),
    "XGBoost": (xgboost, xgb.XGBClassifier),
}
# Each takes (objective, mean, gradients, number of classes).
BOUNDS = {
    "the library's `p(1-p)`": lambda self, p, g, size: self._damping(size) * p * (1 - p),
    "twice that": lambda self, p, g, size: 2 * self._damping(size) * p * (1 - p),
    "`abs(p-q)`": lambda self, p, g, size: np.abs(g),
    "the larger of those two": lambda self, p, g, size: np.maximum(
        2 * self._damping(size) * p * (1 - p), np.abs(g)
    ),
    "1": lambda self, p, g, size: np.ones_like(p),
}
TABLES = {"satimage": "class", "segment": "class", "vehicle": "Class", "pendigits": "class"}


def rounds(folder):
    X, y, X_test, y_test = letter(folder)
    y, y_test = (np.searchsorted(np.unique(y), labels) for labels in (y, y_test))
    errors = [f"test error, {which}" for which in ("built-in", "strength 0", "strength 1")]
    print_header("library", "a built-in round", "a round at strength 1", *errors)
    for name, (module, built_in) in LIBRARIES.items():
        models = [built_in(), *(module.BoostedClassifier(strength=s) for s in (0, 1))]
        errors = [f"{1 - model.fit(X, y).score(X_test, y_test):.2%}" for model in models]
        fits = {"own": built_in(n_estimators=30), "ours": module.BoostedClassifier(n_estimators=30)}
        times = side_by_side({who: partial(model.fit, X, y) for who, model in fits.items()}, 5)
        speed = f"{np.median(times['own']) / 30 * 1e3:.0f} ms", with_spread(times, "ours", "own")
        print_row(name, *speed, *errors)


def curvature(folder):
    splits = []
    for name, label in TABLES.items():
        table = pd.read_csv(folder / f"{name}.csv.gz").drop(columns="split", errors="ignore")
        y = table.pop(label)
        splits.append(train_test_split(table, y, test_size=0.5, random_state=0, stratify=y))
    print_header("library", "entropy", *BOUNDS)
    for name, (module, _) in LIBRARIES.items():
        for entropy in ("shannon", "squared"):
            cells = []
            for bound in BOUNDS.values():
                objective = type("Objective", (module.Objective,), {"_curvature_bound": bound})
                kind = type("Boosted", (module.BoostedClassifier,), {"_objective_type": objective})
                errors = [
                    1 - kind(entropy=entropy).fit(X, y).score(X_test, y_test)
                    for X, X_test, y, y_test in splits
                ]
                cells.append(f"{np.exp(np.log(errors).mean()):.2%}")
            print_row(name, entropy, *cells)


if __name__ == "__main__":
    parts = {"rounds": rounds, "curvature": curvature}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("data", type=Path, help="the data folder; see docs/data.md")
    options = parser.parse_args()
    print_machine()
    print(f"LightGBM {lgb.__version__}, XGBoost {xgb.__version__}")
    parts[options.part](options.data)
