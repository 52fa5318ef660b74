"""`DecisionClassifier` beside the usual ways to serve a metric. See docs/metrics.md.

Usage: python -m benchmarks.study.metrics DATA RESULTS.json
"""

import json
import sys
import warnings
from collections import defaultdict
from functools import partial
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from joblib import Memory, Parallel, delayed
from scipy import optimize
from sklearn import metrics as sk
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, TunedThresholdClassifierCV, cross_val_predict

from benchmarks.study.cells import Cell
from benchmarks.study.data import load
from benchmarks.study.embeddings import CACHE
from benchmarks.study.report import markdown_table
from convfy import metrics
from convfy._estimators.tuning import make_folds
from convfy.lightgbm import BoostedClassifier
from convfy.sklearn import ConvFYClassifier, DecisionClassifier

PUBLISHED = Path(__file__).with_name("metrics.json")
ORDERED = ["german_credit", "bank_marketing_costs", "car", "winequality-red", "wine_quality_white"]
DATA = [*ORDERED, "vehicle", "segment", "satimage", "dry_bean", "shuttle"]
_TREES = {"n_jobs": 1, "random_state": 0}
# Without a penalty on its leaves, LightGBM's multiclass objective diverges on rare classes.
_BOOSTING = _TREES | {"verbosity": -1, "reg_lambda": 1.0}
MODELS = {
    "linear": (LogisticRegression(max_iter=1000), Ridge(), ConvFYClassifier()),
    "forest": (RandomForestClassifier(**_TREES), RandomForestRegressor(**_TREES), None),
    "LightGBM": (
        lightgbm.LGBMClassifier(**_BOOSTING),
        lightgbm.LGBMRegressor(**_BOOSTING),
        BoostedClassifier(**_BOOSTING),
    ),
}
"""For each kind: the classifier, the regressor, and convfy's own."""
METRICS = {
    "macro F1": (metrics.MacroF1(), partial(sk.f1_score, average="macro", zero_division=0)),
    "balanced accuracy": (metrics.BalancedAccuracy(), sk.balanced_accuracy_score),
    "Matthews": (metrics.Matthews(), sk.matthews_corrcoef),
    "kappa": (metrics.QuadraticKappa(), partial(sk.cohen_kappa_score, weights="quadratic")),
}
BUDGETS = {"coverage 0.9": metrics.Coverage(0.9), "error 0.05": metrics.SelectiveError(0.05)}
ARGMAX, BALANCED, THRESHOLD, CUTS, OURS = "argmax", "balanced", "threshold", "cut points", "convfy"
WRAPPED, RETRAINED = "around convfy's model", "retrained for the task"


@Memory(CACHE, verbose=0).cache
def _probabilities(estimator, X, y, new):
    return clone(estimator).fit(X, y).predict_proba(new)


class Remembered(ClassifierMixin, BaseEstimator):
    """A classifier whose fits are shared by all methods, which use the same folds."""

    def __init__(self, estimator):
        self.estimator = estimator

    def fit(self, X, y):
        self.rows_, self.classes_ = (X, y), np.unique(y)
        return self

    def predict_proba(self, X):
        return _probabilities(self.estimator, *self.rows_, X)

    def predict(self, X):
        return self.classes_[self.predict_proba(X).argmax(axis=1)]


@Memory(CACHE, verbose=0).cache
def _by_cut_points(regressor, train, test, kappa):
    """Round a regression at the cuts that Nelder-Mead finds on held-out rows."""
    folds = KFold(5, shuffle=True, random_state=0)
    held_out = cross_val_predict(regressor, train.X, train.y, cv=folds)

    def loss(cuts):
        return -kappa(train.y, np.searchsorted(np.sort(cuts), held_out))

    # From the plain rounding, and from the cuts that give each class its share.
    shares = np.bincount(train.y).cumsum()[:-1] / len(train.y)
    starts = np.arange(train.y.max()) + 0.5, np.quantile(held_out, shares)
    best = min(
        (optimize.minimize(loss, it, method="Nelder-Mead") for it in starts), key=lambda it: it.fun
    )
    return np.searchsorted(np.sort(best.x), clone(regressor).fit(train.X, train.y).predict(test.X))


def _decisions(model, train, test, name):
    """Return each method's decisions for the test rows."""
    (plain, regressor, own), (metric, measure) = MODELS[model], METRICS[name]
    folds = make_folds(5, train.X, train.y, train.y, None, 0)
    methods = {
        ARGMAX: Remembered(plain),
        BALANCED: Remembered(clone(plain).set_params(class_weight="balanced")),
        OURS: DecisionClassifier(Remembered(plain), metric, cv=folds),
    }
    if train.y.max() == 1:
        scorer = sk.make_scorer(measure)
        methods[THRESHOLD] = TunedThresholdClassifierCV(Remembered(plain), scoring=scorer, cv=folds)
    if own is not None:
        methods[WRAPPED] = DecisionClassifier(Remembered(own), metric, cv=folds)
    found = {key: it.fit(train.X, train.y).predict(test.X) for key, it in methods.items()}
    if own is not None:
        task = methods[WRAPPED].task_
        again = DecisionClassifier(Remembered(clone(own).set_params(task=task)), task)
        found[RETRAINED] = again.fit(train.X, train.y).predict(test.X)
    if name == "kappa":
        found[CUTS] = _by_cut_points(regressor, train, test, measure)
    return found


def _budget(model, splits, budget):
    """Return the figure that the budget limits, its standard error, and the other figure."""
    answered, wrong = [], []
    for train, test in splits:
        try:
            fitted = DecisionClassifier(Remembered(MODELS[model][0]), budget).fit(train.X, train.y)
        except ValueError:  # the model is never sure enough
            return None
        decisions = fitted.predict(test.X)
        answered.extend(decisions >= 0)
        wrong.extend((decisions != test.y)[decisions >= 0])
    is_coverage = isinstance(budget, metrics.Coverage)
    goal, rows = (budget.share, answered) if is_coverage else (budget.rate, wrong)
    other = np.mean(wrong if is_coverage else answered)
    return [np.mean(rows), (goal * (1 - goal) / len(rows)) ** 0.5, other]


def measure(folder, data, model):
    """Return the figures of one data set and model, over the test rows of all splits."""
    warnings.simplefilter("ignore")
    splits, figures = load(folder, Cell("0-1", data, model))[1], {}
    labels = np.concatenate([test.y for _, test in splits])
    for name in (it for it in METRICS if it != "kappa" or data in ORDERED):
        decisions = defaultdict(list)
        for train, test in splits:
            for method, found in _decisions(model, train, test, name).items():
                decisions[method].extend(found)
        figures[name] = {key: METRICS[name][1](labels, it) for key, it in decisions.items()}
    figures |= {name: _budget(model, splits, budget) for name, budget in BUDGETS.items()}
    return json.loads(json.dumps(figures), parse_float=lambda it: round(float(it), 5))


def tables(results):
    """Return each table by its name, as Markdown. Metrics are in points."""
    summary, cells = [], []
    for name in METRICS:
        table = 100 * pd.DataFrame({key: it[name] for key, it in results.items() if name in it}).T
        leads = (
            table[OURS] - table[it] for it in (ARGMAX, BALANCED, THRESHOLD, CUTS) if it in table
        )
        leads = [*leads, *[pd.Series([], dtype=float)] * (CUTS not in table)]
        leads.append(table[RETRAINED] - table[WRAPPED])
        summary.append(
            [name, *(f"{it.mean():+.1f} ± {it.sem():.1f}" if it.count() else "" for it in leads)]
        )
        shown = table.reindex(columns=[ARGMAX, BALANCED, THRESHOLD, CUTS, OURS])
        for key, row in shown.iterrows():
            cells.append([name, key, *("" if np.isnan(it) else f"{it:.1f}" for it in row)])
    budgets = [
        [
            key,
            *(
                "refused" if it[name] is None else "{:.3f} ± {:.3f} ({:.3f})".format(*it[name])
                for name in BUDGETS
            ),
        ]
        for key, it in results.items()
    ]
    rivals = ARGMAX, BALANCED, THRESHOLD, CUTS
    return {
        "leads": markdown_table(["metric", *rivals, "retraining"], summary),
        "metrics": markdown_table(["metric", "data, model", *rivals, OURS], cells),
        "budgets": markdown_table(
            ["data, model", "`Coverage(0.9)` (error)", "`SelectiveError(0.05)` (coverage)"], budgets
        ),
    }


def main(folder, path):
    pairs = [(data, model) for data in DATA for model in MODELS]
    figures = Parallel(-1)(delayed(measure)(Path(folder), *pair) for pair in pairs)
    results = {", ".join(pair): it for pair, it in zip(pairs, figures, strict=True)}
    lines = (f"{json.dumps(key)}: {json.dumps(it)}" for key, it in results.items())
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, table in tables(results).items():
        print(f"<!-- {name} -->\n{table}\n")


if __name__ == "__main__":
    from benchmarks.study.metrics import main  # so that the workers and the cache know the names

    main(*sys.argv[1:])
