"""Transformers and classifiers of other libraries, which skl2onnx converts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import pandas as pd
import skl2onnx
from skl2onnx.common.data_types import DoubleTensorType, StringTensorType, _guess_numpy_type
from skl2onnx.operator_converters.imputer_op import convert_sklearn_imputer
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer

from convfy._arrays.onnx import functions as xp
from convfy._arrays.onnx import graph
from convfy._arrays.onnx.array import Symbolic, astype
from convfy.onnx._features import Features, as_matrix, is_text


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
    return astype(_converted(classifier, {"X": matrix}, {"zipmap": False}), np.float64)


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
            custom_conversion_functions={SimpleImputer: _convert_imputer},
            custom_shape_calculators={SimpleImputer: _imputer_shape},
        )
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise NotImplementedError(f"skl2onnx cannot export {model!r:.200}: {cause}") from error
    example = _example(converted.graph.output[-1].type.tensor_type)
    return Symbolic(
        graph.current().include(converted, [it.value for it in inputs.values()], example)
    )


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


def _convert_imputer(scope: Any, operator: Any, container: Any) -> None:
    """Fill in missing numbers. ONNX's own operator has no float64, and adds no indicators."""
    imputer = operator.raw_operator
    if isinstance(operator.inputs[0].type, StringTensorType):
        convert_sklearn_imputer(scope, operator, container)
        return

    def impute(features: Features) -> list[Symbolic]:
        X, fills = as_matrix(features, None, np.float64), imputer.statistics_.astype(float)
        is_missing = xp.isnan(X) if pd.isna(imputer.missing_values) else imputer.missing_values == X
        parts = [xp.where(is_missing, fills, X)[:, np.flatnonzero(~np.isnan(fills))]]
        if imputer.add_indicator:
            parts.append(is_missing[:, imputer.indicator_.features_])
        return [xp.concat(parts, axis=1)]

    add_to_container(operator, container, impute)


def _imputer_shape(operator: Any) -> None:
    is_for_text = isinstance(operator.inputs[0].type, StringTensorType)
    width = len(operator.raw_operator.get_feature_names_out())
    operator.outputs[0].type = (StringTensorType if is_for_text else DoubleTensorType)(
        [None, width]
    )
