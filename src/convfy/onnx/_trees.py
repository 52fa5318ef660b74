"""The trees of the boosted classifiers, as ONNX's `TreeEnsembleRegressor`.

onnxmltools does not serve here. It takes neither a custom objective nor XGBoost's several targets,
it misreads `zero_as_missing`, and it copies a subtree for each category of a split.
"""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import numpy_helper

from convfy._arrays.onnx import functions as xp
from convfy._arrays.onnx.array import Symbolic, astype, record


@dataclass(eq=False)
class Node:
    """A test of one feature, or a leaf. Several tests may lead to one node."""

    mode: str
    value: float
    """A test's threshold or category, or a leaf's output."""
    feature: int = 0
    children: tuple["Node", ...] = ()
    """Where a row goes if the test holds, and where if it fails."""
    holds_if_missing: bool = False


def lightgbm_outputs(model: Any, X: Symbolic) -> Symbolic:
    """Return the raw outputs of a LightGBM `BoostedClassifier` for a float64 matrix."""
    trees, count = model.booster_.dump_model()["tree_info"], len(model.start_)
    roots = [_lightgbm_node(tree["tree_structure"]) for tree in trees]
    return _ensemble(X, roots, [number % count for number in range(len(trees))], count)


def _lightgbm_node(node: dict[str, Any]) -> Node:
    if "leaf_coeff" in node:
        raise NotImplementedError("LightGBM's linear_tree cannot be exported to ONNX")
    if "leaf_value" in node:
        return Node("LEAF", node["leaf_value"])
    left, right = _lightgbm_node(node["left_child"]), _lightgbm_node(node["right_child"])
    feature, threshold = node["split_feature"], node["threshold"]
    if node["decision_type"] == "==":
        return _is_among(map(float, str(threshold).split("||")), feature, left, right, False)
    # Where training saw no missing cell, LightGBM reads one as 0.
    missing_goes_left = threshold >= 0 if node["missing_type"] == "None" else node["default_left"]
    split = Node("BRANCH_LEQ", threshold, feature, (left, right), missing_goes_left)
    if node["missing_type"] == "Zero":
        return _is_among([0], feature, left if missing_goes_left else right, split, False)
    return split


def xgboost_outputs(model: Any, X: Symbolic) -> Symbolic:
    """Return the raw outputs of an XGBoost `BoostedClassifier` for a float64 matrix."""
    booster = json.loads(model.booster_.save_raw("json"))["learner"]["gradient_booster"]
    forest = booster.get("gbtree", booster)["model"]  # DART holds its trees one level down
    if "trees" not in forest:
        raise NotImplementedError("XGBoost's gblinear cannot be exported to ONNX")
    if any(int(tree["tree_param"]["size_leaf_vector"]) > 1 for tree in forest["trees"]):
        raise NotImplementedError("XGBoost's multi_output_tree cannot be exported to ONNX")
    weights = booster.get("weight_drop") or [1.0] * len(forest["trees"])
    roots = list(map(_xgboost_root, forest["trees"], weights))
    X = astype(astype(X, np.float32), np.float64)  # as XGBoost rounds its input
    if model._zeros_are_missing:
        X = xp.where(X == 0, np.nan, X)
    return _ensemble(X, roots, forest["tree_info"], len(model.start_))


def _xgboost_root(tree: dict[str, Any], weight: float) -> Node:
    segments = tree["categories_nodes"], tree["categories_segments"], tree["categories_sizes"]
    categories = {
        place: tree["categories"][start : start + size]
        for place, start, size in zip(*segments, strict=True)
    }

    def node_at(place: int) -> Node:
        value = float(np.float32(tree["split_conditions"][place]))
        if tree["left_children"][place] < 0:
            return Node("LEAF", weight * value)
        left, right = node_at(tree["left_children"][place]), node_at(tree["right_children"][place])
        feature, missing_goes_left = tree["split_indices"][place], tree["default_left"][place]
        if place in categories:
            return _is_among(categories[place], feature, right, left, not missing_goes_left)
        return Node("BRANCH_LT", value, feature, (left, right), missing_goes_left)

    return node_at(0)


def _is_among(
    values: Iterable[float], feature: int, yes: Node, no: Node, holds_if_missing: bool
) -> Node:
    for value in values:
        no = Node("BRANCH_EQ", value, feature, (yes, no), holds_if_missing)
    return no


def _ensemble(X: Symbolic, roots: list[Node], outputs: list[int], count: int) -> Symbolic:
    """Add up the trees, each of which serves one of `count` outputs."""
    if not roots:
        return xp.zeros((X.shape[0], count), np.float64)
    lists: dict[str, Any] = defaultdict(list)
    for tree, (root, output) in enumerate(zip(roots, outputs, strict=True)):
        nodes, numbers = [root], {root: 0}
        for node in nodes:
            for child in node.children:
                if child not in numbers:
                    numbers[child] = len(nodes)
                    nodes.append(child)
            if_true, if_false = [numbers[child] for child in node.children] or [0, 0]
            lists["nodes_treeids"].append(tree)
            lists["nodes_nodeids"].append(numbers[node])
            lists["nodes_modes"].append(node.mode)
            lists["nodes_featureids"].append(node.feature)
            lists["nodes_values_as_tensor"].append(node.value)
            lists["nodes_truenodeids"].append(if_true)
            lists["nodes_falsenodeids"].append(if_false)
            lists["nodes_missing_value_tracks_true"].append(int(node.holds_if_missing))
            if not node.children:
                lists["target_treeids"].append(tree)
                lists["target_nodeids"].append(numbers[node])
                lists["target_ids"].append(output)
                lists["target_weights_as_tensor"].append(node.value)
    for name in ("nodes_values_as_tensor", "target_weights_as_tensor"):
        lists[name] = numpy_helper.from_array(np.array(lists[name], np.float64))
    example, options = (
        np.zeros((0, count), np.float32),
        {"domain": "ai.onnx.ml", "n_targets": count},
    )
    return astype(record("TreeEnsembleRegressor", [X], example, **options, **lists), np.float64)
