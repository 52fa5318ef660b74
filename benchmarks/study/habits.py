"""What class weights, resampling and freezing do to the cost of decisions; and F1 of label sets.

Usage: python -m benchmarks.study.habits DATA RESULTS.json
"""

import json
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve
from sklearn.model_selection import KFold, RepeatedStratifiedKFold, cross_val_predict
from sklearn.multiclass import OneVsRestClassifier

from benchmarks.study.cells import Cell
from benchmarks.study.data import Rows, load, load_enron
from benchmarks.study.metrics import MODELS
from benchmarks.study.report import markdown_table
from convfy.metrics import DecisionRule, MacroF1, MicroF1
from convfy.sklearn import DecisionClassifier

PUBLISHED = Path(__file__).with_name("habits.json")
# How often the three folds are drawn, and how many negatives there are for each that is kept.
COSTLY = {"german_credit": (10, 3), "bank_marketing_costs": (1, 20)}
HABITS = "balanced", "undersampled", "frozen", "`class_prior`"


class Undersampled(ClassifierMixin, BaseEstimator):
    """Trains on as many negatives as positives."""

    def __init__(self, estimator):
        self.estimator = estimator

    def fit(self, X, y):
        rows = _thinned(y, np.arange(len(y)), (y == 0).sum() / y.sum())
        self.fitted_, self.classes_ = clone(self.estimator).fit(X[rows], y[rows]), np.unique(y)
        return self

    def predict_proba(self, X):
        return self.fitted_.predict_proba(X)


def _thinned(y, rows, factor):
    return rows[(y[rows] == 1) | (np.random.default_rng(0).random(len(rows)) < 1 / factor)]


def costs_by_habit(folder, data, model):
    """Return the plain model's mean cost, and each habit's without and with the correction."""
    task, splits = load(folder, Cell("published costs", data, model))
    X, y, costs = Rows(
        *(None if a is None else np.r_[a, b] for a, b in zip(*splits[0], strict=True))
    )
    costs = np.broadcast_to(task.costs, (len(y), 2, 2)) if costs is None else costs
    plain, (repeats, factor), found = MODELS[model][0], COSTLY[data], defaultdict(list)
    for train, test in RepeatedStratifiedKFold(n_splits=3, n_repeats=repeats, random_state=0).split(
        X, y
    ):
        thinned = _thinned(y, train, factor)
        first, rest = np.split(np.random.default_rng(0).permutation(train), [len(train) * 3 // 4])
        first = _thinned(y, first, factor)
        cases = {
            "plain": (plain, train, None),
            "balanced": (clone(plain).set_params(class_weight="balanced"), train, None),
            "undersampled": (Undersampled(plain), train, None),
            "frozen": (FrozenEstimator(clone(plain).fit(X[first], y[first])), rest, None),
            "`class_prior`": (plain, thinned, np.bincount(y[train]) / len(train)),
        }
        for name, (estimator, rows, prior) in cases.items():
            fitted = DecisionClassifier(estimator, class_prior=prior)
            fitted.fit(X[rows], y[rows], costs=costs[rows])
            risks = np.einsum("ry,ryt->rt", fitted.estimator_.predict_proba(X[test]), costs[test])
            both = risks.argmin(axis=1), fitted.predict(X[test], costs[test])
            found[name].append([costs[test, y[test], it].mean() for it in both])
    return {name: np.mean(it, axis=0).round(4).tolist() for name, it in found.items()}


def _label_sets(folder, name):
    """Return the training features and label sets, then the same for the test rows."""
    if name == "enron":
        return load_enron(folder)
    train, test = load(folder, Cell("Hamming", name, "linear"))[1][0]
    return train.X, train.y, test.X, test.y


def _tuned_threshold(labels, probabilities):
    if not labels.any():
        return 0.5
    precision, recall, thresholds = precision_recall_curve(labels, probabilities)
    return thresholds[np.nanargmax((precision * recall / (precision + recall))[:-1])]


def f1_of_label_sets(folder, name):
    """Return macro and micro F1 at 0.5, at thresholds tuned label by label, and by a rule."""
    X, y, X_test, y_test = _label_sets(folder, name)
    model = OneVsRestClassifier(LogisticRegression(max_iter=1000))
    folds = KFold(5, shuffle=True, random_state=0)
    held_out = cross_val_predict(model, X, y, cv=folds, method="predict_proba")
    new, figures = model.fit(X, y).predict_proba(X_test), {}
    tuned = [_tuned_threshold(*it) for it in zip(y.T, held_out.T, strict=True)]
    for average, metric in (("macro", MacroF1()), ("micro", MicroF1())):
        decisions = new > 0.5, new >= tuned, DecisionRule(metric).fit(held_out, y).predict(new)
        figures[average] = [
            round(f1_score(y_test, it, average=average, zero_division=0), 4) for it in decisions
        ]
    return figures


def tables(results):
    """Return each table by its name, as Markdown."""
    habits = [
        [
            key,
            f"{it['plain'][0]:.3f}",
            *("{:.2f} → {:.2f}".format(*np.divide(it[name], it["plain"][0])) for name in HABITS),
        ]
        for key, it in results["habits"].items()
    ]
    label_sets = [
        [
            key,
            *(
                " / ".join(f"{100 * it:.1f}" for it in pair)
                for pair in zip(*figures.values(), strict=True)
            ),
        ]
        for key, figures in results["sets"].items()
    ]
    return {
        "habits": markdown_table(["data, model", "plain cost", *HABITS], habits),
        "sets": markdown_table(["data", "at 0.5", "tuned label by label", "convfy"], label_sets),
    }


def main(folder, path):
    warnings.simplefilter("ignore")
    pairs = [(data, model) for data in COSTLY for model in ("linear", "LightGBM")]
    results = {
        "habits": {", ".join(it): costs_by_habit(Path(folder), *it) for it in pairs},
        "sets": {
            it: f1_of_label_sets(Path(folder), it) for it in ("yeast", "enron", "scene", "emotions")
        },
    }
    Path(path).write_text(json.dumps(results) + "\n")
    for name, table in tables(results).items():
        print(f"<!-- {name} -->\n{table}\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
