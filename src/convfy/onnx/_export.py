"""`to_onnx`: a graph's inputs from sample rows, and the check of the result on those rows."""

import json
import warnings
from typing import Any

import numpy as np
import onnx
import onnxruntime
import pandas as pd
from scipy import sparse

import convfy
from convfy._arrays.onnx import graph
from convfy._arrays.onnx.array import Symbolic
from convfy._estimators.base import DecidingClassifier
from convfy._estimators.boosting.features import as_pandas
from convfy._labels.cost_columns import cost_function_of
from convfy.metrics import DecisionRule
from convfy.onnx._models import final_model, predictions, takes_costs

OUTPUTS = "decision", "probabilities"
_CHECKED_ROWS = 1000
_TOLERANCE = 1e-4
# A few rows may lie within rounding of a tree's threshold, or of a tie between decisions.
_MAX_DIFFERING_SHARE = 0.01


def to_onnx(model: Any, X: Any, costs: Any = None) -> onnx.ModelProto:
    """Return a fitted model as standard ONNX operators, which need no convfy to run.

    The outputs are "decision", as `predict` gives it, and "probabilities". The result is run on up
    to 1,000 rows of `X`, and refused if it does not agree with the model.

    Args:
        model: one of convfy's estimators, also at the end of a pipeline or inside a search; or a
            `DecisionRule`.
        X: sample rows, or probabilities for a rule. An array becomes the input "X". A table
            becomes one input of shape (rows, 1) for each column. Inputs have the sample's types.
        costs: the sample's costs per row, if the model takes an array of them. These, or those of a
            function other than `CostColumns`, become the input "costs".
    """
    final = final_model(model)[0]
    if not isinstance(final, DecidingClassifier | DecisionRule):
        raise TypeError(f"model must be one of convfy's, or end with one, got {final!r:.200}")
    X = _first_rows(as_pandas(X))
    options = {} if costs is None else {"costs": np.asarray(costs, np.float64)[: X.shape[0]]}
    expected = _predicted(model, final, X, options)
    is_table = hasattr(X, "iloc") and all(isinstance(name, str) for name in X.columns)
    if is_table and not isinstance(final, DecisionRule):
        feed = {name: _as_input(column)[:, None] for name, column in X.items()}
    else:
        feed = {"X": final._read(X) if isinstance(final, DecisionRule) else _as_input(X)}
    if taken := feed.keys() & {*OUTPUTS, *["costs"] * takes_costs(final)}:
        raise ValueError(f"the graph needs the name {min(taken)!r}, so rename that column")
    with graph.recording("convfy_") as recorder:
        inputs = {name: Symbolic(recorder.input(name, rows[:0])) for name, rows in feed.items()}
        features = final_model(model, inputs.get("X") if list(feed) == ["X"] else dict(inputs))[1]
        if takes_costs(final):
            feed["costs"] = options["costs"] if options else final._costs_for(X, None)
            inputs["costs"] = Symbolic(recorder.input("costs", feed["costs"][:0]))
        outputs = predictions(final, features, inputs["costs"] if takes_costs(final) else None)
        values = [it.value for it in inputs.values()], [it.value for it in outputs]
        exported = onnx.helper.make_model_gen_version(
            graph.write_graph(*values, names=OUTPUTS)[0],
            opset_imports=[onnx.helper.make_opsetid(*it) for it in graph.OPSETS.items()],
            producer_name="convfy",
            producer_version=convfy.__version__,
        )
    if final.classes_ is not None:
        classes = json.dumps(final.classes_.tolist(), default=str)
        onnx.helper.set_model_props(exported, {"classes": classes})
    _check(exported, feed, *expected)
    return exported


def _first_rows(X: Any) -> Any:
    if hasattr(X, "iloc"):
        return X.iloc[:_CHECKED_ROWS]
    return (X.tocsr() if sparse.issparse(X) else np.asarray(X))[:_CHECKED_ROWS]


def _as_input(values: Any) -> np.ndarray:
    """Return numbers in their own type, and anything else as text, which is empty if missing."""
    array = values.toarray() if sparse.issparse(values) else np.asarray(values)
    if array.dtype.kind in "biuf":
        return array
    return np.where(pd.isna(array), "", array.astype(str)).astype(object)


def _predicted(model: Any, final: Any, X: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    if not isinstance(final, DecisionRule):
        return model.predict(X, **options), model.predict_proba(X, **options)
    rule = final
    if cost_function_of(final.goal):
        raise NotImplementedError(
            "a DecisionRule that reads its costs from features cannot be exported to ONNX: fit it "
            "with costs=, or export a DecisionClassifier"
        )
    return rule.predict(X, **options, features=X), rule.predict_proba(X)


def _check(exported: onnx.ModelProto, feed: Any, decisions: Any, probabilities: Any) -> None:
    session = onnxruntime.InferenceSession(exported.SerializeToString())
    found_decisions, found_probabilities = session.run(None, feed)
    decisions = np.asarray(decisions).astype(str if found_decisions.dtype == object else float)
    differs = (found_decisions != decisions).reshape(len(decisions), -1).any(axis=1)
    differs |= ~(abs(found_probabilities - probabilities) <= _TOLERANCE).all(axis=1)
    if not differs.any():
        return
    message = (
        f"the exported model differs from this one in {differs.sum()} of {len(differs)} rows of X, "
        f"first in row {differs.argmax()}. The usual causes are rows that tie at a budget's "
        "threshold, and a part that skl2onnx computes in float32 or without missing cells"
    )
    if differs.mean() > _MAX_DIFFERING_SHARE:
        raise ValueError(message)
    warnings.warn(message, stacklevel=3)
