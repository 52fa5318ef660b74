"""Transformers and classifiers of other libraries, which skl2onnx converts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
import skl2onnx
from skl2onnx.common.data_types import DoubleTensorType, StringTensorType, _guess_numpy_type
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import ExtraTreesClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import get_tags

from convfy._arrays import fill_rows
from convfy._arrays.onnx import functions as xp
from convfy._arrays.onnx import graph
from convfy._arrays.onnx.array import Symbolic, astype
from convfy.onnx._features import Features, as_matrix, columns_of, is_text
from convfy.onnx._preprocessing import encode_one_hot, impute


def transformed(transformer: Any, features: Features) -> Features:
    """Return a transformer's output. It works in float64, as a tree after it needs."""
    takes_columns = isinstance(features, dict) and (
        isinstance(transformer, ColumnTransformer) or any(map(is_text, features.values()))
    )
    if isinstance(features, dict) and takes_columns:
        inputs = {
            name: column if is_text(column) else astype(column, np.float64)
            for name, column in features.items()
        }
    elif isinstance(features, Symbolic) and is_text(features):
        inputs = {"X": features}
    else:
        inputs = {"X": as_matrix(features, transformer, np.float64)}
    return _converted(transformer, inputs, None)


def probabilities_of(classifier: Any, features: Features) -> Symbolic:
    """Return a classifier's probabilities. Most of skl2onnx's classifiers need float32."""
    categories = {}
    if isinstance(features, dict) and hasattr(classifier, "booster_"):  # LightGBM
        places = [place for place, column in enumerate(features.values()) if is_text(column)]
        categories = dict(zip(places, classifier.booster_.pandas_categorical, strict=False))
    matrix = as_matrix(features, None, np.float32, categories)
    found: Any = astype(_converted(classifier, {"X": matrix}, {"zipmap": False}), np.float64)
    if not get_tags(classifier).input_tags.allow_nan:  # Python would raise
        found = fill_rows(xp.any(xp.isnan(matrix), axis=1), np.nan, found)
    # A forest's votes can add up to a little over 1 in float32.
    return xp.clip(found, 0.0, 1.0)


def _converted(model: Any, inputs: dict[str, Symbolic], options: Any) -> Symbolic:
    """Record the model's last output."""
    types = [
        (name, _guess_numpy_type(it.dtype, [None, *it.shape[1:]])) for name, it in inputs.items()
    ]
    try:
        converted = skl2onnx.convert_sklearn(
            model,
            initial_types=types,
            options=options,
            target_opset=graph.OPSETS,
            custom_conversion_functions=_OWN_CONVERTERS,
            custom_shape_calculators=dict.fromkeys(_OWN_CONVERTERS, _declare_output),
        )
        onnxruntime.InferenceSession(converted.SerializeToString())
    except Exception as error:  # each converter, and the runtime, has errors of its own
        cause = str(error).partition("\n")[0]
        raise NotImplementedError(f"skl2onnx cannot export {model!r:.200}: {cause}") from error
    _route_missing_values(model, converted)
    example = _example(converted.graph.output[-1].type.tensor_type)
    return Symbolic(
        graph.current().include(converted, [it.value for it in inputs.values()], example)
    )


def _route_missing_values(model: Any, converted: onnx.ModelProto) -> None:
    """Send NaN the way that scikit-learn's trees do, which skl2onnx leaves out."""
    if not isinstance(
        model, DecisionTreeClassifier | RandomForestClassifier | ExtraTreesClassifier
    ):
        return
    goes_left = [tree.tree_.missing_go_to_left for tree in getattr(model, "estimators_", [model])]
    (node,) = (it for it in converted.graph.node if it.op_type == "TreeEnsembleClassifier")
    lists = {attribute.name: attribute.ints for attribute in node.attribute}
    places = zip(lists["nodes_treeids"], lists["nodes_nodeids"], strict=True)
    lists["nodes_missing_value_tracks_true"][:] = [goes_left[tree][it] for tree, it in places]


def add_to_container(
    operator: Any, container: Any, function: Callable[[Features], Sequence[Symbolic]]
) -> None:
    """Convert one of skl2onnx's operators, by recording what `function` does to its inputs."""
    with graph.recording(f"{operator.onnx_name}_") as recorder:
        columns = {}
        for variable in operator.inputs:
            declared = variable.type.to_onnx_type().tensor_type
            columns[variable.raw_name] = Symbolic(
                recorder.input(variable.onnx_name, _example(declared))
            )
        inputs = list(columns.values())
        outputs = function(columns if len(columns) > 1 else inputs[0])
        names = [variable.onnx_name for variable in operator.outputs]
        written = graph.write_graph(
            [it.value for it in inputs], [it.value for it in outputs], names=names
        )
    for node in written[0].node:
        container.nodes.append(node)
        container.node_domain_version_pair_sets.add((node.domain, graph.OPSETS[node.domain]))


def _example(declared: onnx.TypeProto.Tensor) -> np.ndarray:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
    return np.zeros((0, declared.shape.dim[-1].dim_value), dtype)


def _converter(transform: Callable[[Any, list[Symbolic]], list[Symbolic]]) -> Any:
    """Return a converter for skl2onnx, from a function of a transformer and its columns."""

    def convert(scope: Any, operator: Any, container: Any) -> None:
        def record(features: Features) -> list[Symbolic]:
            parts = columns_of(features, None)
            columns = [column for part in parts for column in columns_of(part, None)]
            return [xp.concat(transform(operator.raw_operator, columns), axis=1)]

        add_to_container(operator, container, record)

    return convert


def _declare_output(operator: Any) -> None:
    transformer = operator.raw_operator
    has_text = isinstance(operator.inputs[0].type, StringTensorType)
    kind = StringTensorType if has_text and type(transformer) is SimpleImputer else DoubleTensorType
    operator.outputs[0].type = kind([None, len(transformer.get_feature_names_out())])


_OWN_CONVERTERS = {SimpleImputer: _converter(impute), OneHotEncoder: _converter(encode_one_hot)}
