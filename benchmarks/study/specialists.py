"""The usual specialist for a task, tuned on the same folds."""

import lightgbm
import mord
import numpy as np
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import make_scorer
from sklearn.model_selection import GridSearchCV, TunedThresholdClassifierCV
from sklearn.svm import LinearSVC

from benchmarks.study.tuners import count_linear_candidates


def specialist_for(cell):
    """Return the specialist's name and the function that fits it, or None."""
    if cell.task == "published costs" and cell.model != "network":
        return "tuned threshold", _tuned_threshold
    if cell.task == "ordinal" and cell.model == "linear":
        return "mord", _all_thresholds
    if cell.task.startswith("0-1") and cell.model == "linear":
        return "Crammer-Singer", _crammer_singer
    return None


def _tuned_threshold(coding, train, folds, cross_entropy):
    """Move the threshold of the library's own model, with the settings of `cross_entropy`."""
    settings = cross_entropy.get_params()
    if "C" in settings:
        model = LogisticRegression(C=settings["C"], max_iter=1000)
    else:
        names = (
            "n_estimators",
            "num_leaves",
            "colsample_bytree",
            "min_child_samples",
            "n_jobs",
            "random_state",
        )
        model = lightgbm.LGBMClassifier(verbosity=-1, **{name: settings[name] for name in names})

    def mean_cost(y, predicted, costs=None):
        return coding.loss(predicted, y, costs).mean()

    with sklearn.config_context(enable_metadata_routing=True):
        scorer = make_scorer(mean_cost, greater_is_better=False).set_score_request(costs=True)
        tuned = TunedThresholdClassifierCV(model, scoring=scorer, cv=folds)
        return tuned.fit(
            train.X, train.y, **({} if train.costs is None else {"costs": train.costs})
        )


def _all_thresholds(coding, train, folds, cross_entropy):
    grid = {"alpha": np.logspace(-4, 4, count_linear_candidates(coding))}
    search = GridSearchCV(mord.LogisticAT(), grid, scoring="neg_mean_absolute_error", cv=folds)
    return search.fit(train.X, train.y)


def _crammer_singer(coding, train, folds, cross_entropy):
    """liblinear has no warm start and slows with C, so this goes up by half decades from 0.001,
    at its own default tolerance, until two steps in a row gain nothing."""
    searches = []
    for C in np.logspace(-3, 2, 11):
        model = LinearSVC(multi_class="crammer_singer", tol=0.1, random_state=0)
        searches.append(
            GridSearchCV(model, {"C": [C]}, cv=folds, refit=False).fit(train.X, train.y)
        )
        best = max(searches, key=lambda search: search.best_score_)
        if best not in searches[-2:]:
            break
    return model.set_params(**best.best_params_).fit(train.X, train.y)
