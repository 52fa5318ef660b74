"""The usual specialist for a task, tuned on the same folds."""

from functools import partial

import lightgbm
import mord
import numpy as np
from empulse.models import CSBoostClassifier, CSLogitClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.svm import LinearSVC

from benchmarks.study.tuners import count_linear_candidates

_TREE_SETTINGS = "num_leaves", "colsample_bytree", "min_child_samples", "n_jobs", "random_state"


def specialist_for(cell):
    """Return the specialist's name and the function that fits it, or None."""
    if cell.task == "published costs" and cell.model != "network":
        # One threshold cannot follow costs that differ by row.
        by_row = cell.data == "bank_marketing_costs"
        return ("empulse", _cost_sensitive) if by_row else ("tuned threshold", _tuned_threshold)
    if cell.task == "ordinal" and cell.model == "linear":
        return "mord", _all_thresholds
    if cell.task.startswith("0-1") and cell.model == "linear":
        # On noisy labels a larger C takes liblinear minutes for each fit.
        return "Crammer-Singer", partial(_crammer_singer, 100 if cell.task == "0-1" else 1)
    return None


def _trees_like(cross_entropy, **changes):
    settings = cross_entropy.get_params()
    chosen = {name: settings[name] for name in (*_TREE_SETTINGS, "n_estimators")}
    return lightgbm.LGBMClassifier(verbosity=-1, **chosen | changes)


def _tuned_threshold(coding, train, folds, cross_entropy):
    """Move the threshold of the library's own model, with the settings of `cross_entropy`."""
    C = getattr(cross_entropy, "C", None)
    model = LogisticRegression(C=C, max_iter=1000) if C else _trees_like(cross_entropy)
    scorer = make_scorer(lambda y, predicted: -coding.loss(predicted, y).mean())
    return TunedThresholdClassifierCV(model, scoring=scorer, cv=folds).fit(train.X, train.y)


def _cost_sensitive(coding, train, folds, cross_entropy):
    """Minimise the expected cost directly, over values of C or numbers of rounds."""
    if hasattr(cross_entropy, "C"):
        Cs = np.logspace(-4, 4, count_linear_candidates(coding))
        models = [CSLogitClassifier(C=C, l1_ratio=0) for C in Cs]
    else:
        trees = (_trees_like(cross_entropy, n_estimators=n) for n in (5, 10, 20, 40, 80, 160, 320))
        models = list(map(CSBoostClassifier, trees))

    def fit(model, rows):
        names = "tn_cost", "fp_cost", "fn_cost", "tp_cost"
        costs = dict(zip(names, rows.costs.reshape(-1, 4).T, strict=True))
        return model.fit(rows.X, rows.y, **costs)

    def total_cost(model):
        pairs = ((fit(model, train.take(rows)), train.take(held)) for rows, held in folds)
        return sum(coding.loss(it.predict(rows.X), rows.y, rows.costs).sum() for it, rows in pairs)

    return fit(min(models, key=total_cost), train)


def _all_thresholds(coding, train, folds, cross_entropy):
    grid = {"alpha": np.logspace(-4, 4, count_linear_candidates(coding))}
    search = GridSearchCV(mord.LogisticAT(), grid, scoring="neg_mean_absolute_error", cv=folds)
    return search.fit(train.X, train.y)


def _crammer_singer(most_C, coding, train, folds, cross_entropy):
    """Try half decades of C up to 1, and on until two steps in a row gain nothing.

    liblinear has no warm start and takes minutes at a large C. The tolerance is its own default.
    """
    model, searches = LinearSVC(multi_class="crammer_singer", tol=0.1, random_state=0), []
    for C in 10 ** np.arange(-3, np.log10(most_C) + 0.1, 0.5):
        search = GridSearchCV(model, {"C": [C]}, cv=folds, refit=False)
        searches.append(search.fit(train.X, train.y))
        best = max(searches, key=lambda search: search.best_score_)
        if C >= 1 and best not in searches[-2:]:
            break
    return model.set_params(**best.best_params_).fit(train.X, train.y)
