"""The decisions and probabilities of each kind of model, recorded from symbolic features."""

import copy
import warnings
from typing import Any

import numpy as np
import pandas as pd
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from convfy._arrays import fill_rows
from convfy._arrays.onnx import functions as xp
from convfy._arrays.onnx.array import Symbolic, astype, constant
from convfy._arrays.types import SameArray
from convfy._estimators.base import DecidingClassifier
from convfy._estimators.training import scores_from_outputs
from convfy._labels.classes import ClassCoding
from convfy._labels.cost_columns import CostColumns, costs_from
from convfy._labels.names import places
from convfy._onnx_step import check_exportable, solve
from convfy.metrics import DecisionRule
from convfy.onnx._features import Features, as_matrix, columns_of
from convfy.onnx._other_libraries import probabilities_of, transformed
from convfy.onnx._trees import lightgbm_outputs, xgboost_outputs
from convfy.sklearn import DecisionClassifier
from convfy.sklearn._classifier import LinearClassifier
from convfy.tasks import NO_DECISION

_TREES = {"lightgbm": lightgbm_outputs, "xgboost": xgboost_outputs}


def final_model(model: Any, features: Any = None) -> tuple[Any, Any]:
    """Return the model inside any pipelines and searches, and the features that reach it."""
    if isinstance(model, FrozenEstimator):
        return final_model(model.estimator, features)
    if hasattr(model, "best_estimator_"):
        return final_model(model.best_estimator_, features)
    if not isinstance(model, Pipeline):
        return model, features
    for _, step in model.steps[:-1]:
        # A sampler acts only in training.
        if features is not None and hasattr(step, "transform"):
            features = transformed(step, features)
    if (
        isinstance(features, Symbolic)
        and hasattr(model[-1], "feature_names_in_")
        and len(model) > 1
    ):
        names = model[:-1].get_feature_names_out()
        features = dict(zip(names, columns_of(features, None), strict=True))
    return final_model(model[-1], features)


def takes_costs(model: DecidingClassifier | DecisionRule) -> bool:
    """Tell whether the graph needs costs per row as an input."""
    if isinstance(model, DecisionRule):
        return model._needs_costs
    return model.has_row_costs_ and not isinstance(model._cost_function, CostColumns)


def decision_names(model: DecidingClassifier | DecisionRule, costs: Any = None) -> np.ndarray:
    """Return what stands for each of the task's decisions, and last for a row that has none."""
    names = model._decision_names(costs) if isinstance(model, DecisionRule) else model.decisions_
    if names.dtype.kind in "biu":
        return np.append(names.astype(np.int64), np.iinfo(np.int64).min)
    if names.dtype.kind == "f":
        return np.append(names.astype(np.float64), np.nan)
    return np.array([*map(str, names.tolist()), ""], object)


def predictions(
    model: DecidingClassifier | DecisionRule, features: Any, costs: SameArray = None
) -> tuple[Symbolic, Symbolic]:
    """Return what `predict` and `predict_proba` give. A rule's features are probabilities."""
    check_is_fitted(model)
    check_exportable(model.task_)
    if isinstance(model, DecisionRule):
        decisions, probabilities = _by_rule(model, as_matrix(features, None, np.float64), costs)
    else:
        if isinstance(model._cost_function, CostColumns):
            costs = _costs_in(features, model._cost_function, model.classes_)
        elif takes_costs(model) and costs is None:
            raise NotImplementedError(
                "a model with costs per row needs them as an input, which it gets only from "
                "convfy.onnx.to_onnx, and only as the last step"
            )
        if costs is not None:
            assert isinstance(model._coding, ClassCoding)
            costs = model._coding.reordered(costs)
        if isinstance(model, DecisionClassifier):
            decisions, probabilities = _by_rule(model.rule_, _inner_mean(model, features), costs)
        else:
            decisions, probabilities = _by_loss(model, features, costs)
        probabilities = model._coding.by_class(probabilities)
    # ONNX reads the index -1, which is NO_DECISION, as the last.
    return constant(decision_names(model, costs))[decisions], probabilities


def _by_loss(model: Any, features: Features, costs: SameArray) -> tuple[SameArray, SameArray]:
    scores: SameArray = scores_from_outputs(_outputs(model, features), model._coding.size)
    scores = fill_rows(xp.any(~xp.isfinite(scores), axis=1), np.nan, scores)
    decisions, mean = solve(model.loss_, ["decide", "probabilities"], scores, costs)
    if calibration := getattr(model, "calibration_", None):
        mean = calibration.applied(model.task_, scores, mean)
    return decisions, mean


def _outputs(model: Any, features: Features) -> SameArray:
    """Return what a `TaskClassifier`'s own `_outputs` does."""
    if isinstance(model, LinearClassifier):
        coef, intercept = model._model()
        return as_matrix(features, model, np.float64) @ coef.T + intercept
    X = as_matrix(features, model, np.float64, model._categories)

    def of_member(member: Any) -> SameArray:
        library = type(member.booster_).__module__.partition(".")[0]
        return _TREES[library](member, X) + member.start_

    return model._blended(of_member) if hasattr(model, "estimators_") else of_member(model)


def _inner_mean(model: DecisionClassifier, features: Features) -> SameArray:
    """Return the probabilities of the model's estimator, in the order of the task's scores."""
    if isinstance(features, dict):
        kept = model._features(pd.DataFrame(columns=list(features))).columns
        features = {name: features[name] for name in kept}
    inner, features = final_model(model.estimator_, features)
    if isinstance(inner, DecidingClassifier):
        probabilities = predictions(inner, features)[1]
    else:
        probabilities = probabilities_of(inner, features)
    if model.rule_._has_label_sets:
        return probabilities
    known = inner.classes_ if model._estimator_classes is None else model._estimator_classes
    # A class that the estimator lacks has the place -1, and so the zeros.
    padded = xp.concat([probabilities, xp.zeros_like(probabilities[:, :1])], axis=1)
    return padded[:, model._coding.by_score(places(model.classes_, np.asarray(known)))]


def _by_rule(rule: DecisionRule, given: SameArray, costs: SameArray) -> tuple[SameArray, SameArray]:
    if rule._cutoff is not None and rule._cutoff.splits_tie:
        warnings.warn(
            f"{rule.goal} breaks ties at its threshold by a hash of the features, which ONNX "
            "cannot compute. In the exported model all rows that tie there get one decision",
            stacklevel=4,
        )
        cutoff, rule = rule._cutoff, copy.copy(rule)
        rule._cutoff = cutoff._replace(splits_tie=False)
    is_invalid = ~rule.task_.domain(given.shape[1]).contains(given)
    if costs is not None:
        is_invalid = is_invalid | xp.any(~xp.isfinite(costs), axis=(1, 2))
    decisions = fill_rows(is_invalid, NO_DECISION, rule._decide(given, costs, None))
    return decisions, fill_rows(is_invalid, np.nan, rule._corrected(given))


def _costs_in(features: Features, function: CostColumns, classes: np.ndarray) -> SameArray:
    """Return the function's costs. They are linear in the columns, so unit rows show them."""
    names = function.columns
    if names and (isinstance(features, Symbolic) or not set(names) <= set(features)):
        raise ValueError(f"the costs need the columns {names}, so X must be a table that has them")
    units = pd.DataFrame(np.eye(len(names) + 1)[:, 1:], columns=names)
    fixed, *with_one = costs_from(function, units, classes, is_fitted=True)
    costs = xp.broadcast_to(constant(fixed), (columns_of(features, None)[0].shape[0], 2, 2))
    for column, unit in zip(columns_of(features, names), with_one, strict=False):
        costs = costs + astype(column, np.float64)[:, :, None] * (unit - fixed)
    return costs
