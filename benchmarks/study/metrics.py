"""`DecisionClassifier` beside the usual ways to serve a metric. See docs/decisions.md.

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
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import KFold, TunedThresholdClassifierCV, cross_val_predict
from sklearn.tree import DecisionTreeClassifier

from benchmarks.study.cells import Cell
from benchmarks.study.data import load
from benchmarks.study.embeddings import CACHE
from benchmarks.study.long_tails import GENERATED, LONG_TAILS, load_long_tail
from benchmarks.study.report import markdown_table
from convfy import metrics
from convfy._estimators.tuning import make_folds
from convfy.lightgbm import BoostedClassifier
from convfy.metrics._search import confusion_of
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
    "tree": (DecisionTreeClassifier(min_samples_leaf=20, random_state=0), None, None),
    "discriminant": (LinearDiscriminantAnalysis(), None, None),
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
PRIOR, ERRORS = "over the prior", "standard errors"
ONE_LINERS = ARGMAX, PRIOR, THRESHOLD
WRAPPED, RETRAINED = "around convfy's model", "retrained for the task"
_MAX_CLASSES_TO_RETRAIN, _RESAMPLES = 26, 100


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
        OURS: DecisionClassifier(Remembered(plain), metric, cv=folds),
    }
    if "class_weight" in plain.get_params():
        methods[BALANCED] = Remembered(clone(plain).set_params(class_weight="balanced"))
    own = own if train.y.max() < _MAX_CLASSES_TO_RETRAIN else None
    if train.y.max() == 1:
        scorer = sk.make_scorer(measure)
        methods[THRESHOLD] = TunedThresholdClassifierCV(Remembered(plain), scoring=scorer, cv=folds)
    if own is not None:
        methods[WRAPPED] = DecisionClassifier(Remembered(own), metric, cv=folds)
    found = {key: it.fit(train.X, train.y).predict(test.X) for key, it in methods.items()}
    found[PRIOR] = (methods[ARGMAX].predict_proba(test.X) / np.bincount(train.y)).argmax(axis=1)
    if own is not None:
        task = methods[WRAPPED].task_
        again = DecisionClassifier(
            Remembered(clone(own).set_params(task=task)), task, calibrate=False
        )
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


def _standard_errors(metric, labels, decisions):
    """Return that of convfy's lead over each one-line rival, by resampling the test rows."""
    rng, shape = np.random.default_rng(0), (labels.max() + 1,) * 2
    rivals = [it for it in ONE_LINERS if it in decisions]
    draws = [
        [
            metric(confusion_of(labels, np.array(decisions[it]), shape, weights))
            for it in (OURS, *rivals)
        ]
        for weights in rng.exponential(size=(_RESAMPLES, len(labels)))
    ]
    errors = np.std(np.array(draws)[:, :1] - np.array(draws)[:, 1:], axis=0)
    return dict(zip(rivals, errors, strict=True))


def measure(folder, data, model):
    """Return the figures of one data set and model, over the test rows of all splits."""
    warnings.simplefilter("ignore")
    is_long = data in LONG_TAILS
    splits = load_long_tail(folder, data) if is_long else load(folder, Cell("0-1", data, model))[1]
    labels, figures = np.concatenate([test.y for _, test in splits]), {}
    # A single tree is there for its ties, which matter to the budgets.
    for name in (it for it in METRICS if (it != "kappa" or data in ORDERED) and model != "tree"):
        decisions = defaultdict(list)
        for train, test in splits:
            for method, found in _decisions(model, train, test, name).items():
                decisions[method].extend(found)
        figures[name] = {key: METRICS[name][1](labels, it) for key, it in decisions.items()}
        figures[name][ERRORS] = _standard_errors(METRICS[name][0], labels, decisions)
    if not is_long:
        figures |= {name: _budget(model, splits, budget) for name, budget in BUDGETS.items()}
    return json.loads(json.dumps(figures), parse_float=lambda it: round(float(it), 5))


def _points(results, name, is_long):
    """Return a metric's points, with a row for each cell and a column for each method."""
    cells = {
        key: {method: 100 * value for method, value in it[name].items() if method != ERRORS}
        for key, it in results.items()
        if name in it and (key.rpartition(", ")[0] in LONG_TAILS) == is_long
    }
    columns = [*ONE_LINERS, BALANCED, CUTS, OURS, WRAPPED, RETRAINED]
    return pd.DataFrame(cells).T.reindex(columns=columns).astype(float)


def _budgets(results, model):
    found = [it for key, it in results.items() if key.endswith(model) and "error 0.05" in it]
    coverages = np.array([it["coverage 0.9"][0] for it in found])
    errors = np.array([it["error 0.05"][:2] for it in found if it["error 0.05"]])
    return [
        model,
        f"{coverages.mean():.3f} ({coverages.min():.3f} to {coverages.max():.3f})",
        f"{errors[:, 0].mean():.3f} (at most {errors[:, 0].max():.3f})",
        str((errors[:, 0] > 0.05 + 2 * errors[:, 1]).sum()),
        str(len(found) - len(errors)),
    ]


def tables(results):
    """Return each table by its name, as Markdown. Metrics are in points."""
    rivals, summary, tails, behind = (*ONE_LINERS, BALANCED, CUTS), [], [], []
    for name in METRICS:
        table = _points(results, name, is_long=False)
        leads = [*(table[OURS] - table[it] for it in rivals), table[RETRAINED] - table[WRAPPED]]
        summary.append(
            [name, *(f"{it.mean():+.1f} ± {it.sem():.1f}" if it.count() else "" for it in leads)]
        )
        for key, figures in ((key, it[name]) for key, it in results.items() if name in it):
            best = max(figures[ERRORS], key=figures.get)
            lead, error = 100 * (figures[OURS] - figures[best]), 100 * figures[ERRORS][best]
            if lead < -2 * error:
                behind.append([name, key, best, f"{lead:.2f} ± {error:.2f}"])
    long = {name: _points(results, name, is_long=True) for name in list(METRICS)[:3]}
    for key in long["macro F1"].index:
        cells = (it.loc[key, [ARGMAX, PRIOR, OURS]] for it in long.values())
        tails.append([key, *(" / ".join(f"{it:.1f}" for it in cell) for cell in cells)])
    return {
        "leads": markdown_table(["metric", *rivals, "retraining"], summary),
        "behind": markdown_table(["metric", "data, model", "best rival", "lead"], behind),
        "tails": markdown_table(["data, model", *long], tails),
        "budgets": markdown_table(
            ["model", "`Coverage(0.9)`", "`SelectiveError(0.05)`", "clearly over", "refused"],
            [_budgets(results, it) for it in ("linear", "forest", "LightGBM", "tree")],
        ),
    }


def main(folder, path):
    pairs = [(data, model) for data in DATA for model in ("linear", "forest", "LightGBM", "tree")]
    pairs += [(data, model) for data in LONG_TAILS[:-1] for model in ("linear", "forest")]
    pairs.append((GENERATED, "discriminant"))
    figures = Parallel(-1)(delayed(measure)(Path(folder), *pair) for pair in pairs)
    results = {", ".join(pair): it for pair, it in zip(pairs, figures, strict=True)}
    lines = (f"{json.dumps(key)}: {json.dumps(it)}" for key, it in results.items())
    Path(path).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, table in tables(results).items():
        print(f"<!-- {name} -->\n{table}\n")


if __name__ == "__main__":
    from benchmarks.study.metrics import main  # so that the workers and the cache know the names

    main(*sys.argv[1:])
