"""Telling skl2onnx of convfy's estimators, and of onnxmltools' converters for the boosters."""

import copy
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from skl2onnx import update_registered_converter
from skl2onnx.common.data_types import DoubleTensorType, _guess_numpy_type
from skl2onnx.common.shape_calculator import calculate_linear_classifier_output_shapes

from convfy.onnx._models import decision_names, predictions
from convfy.onnx._other_libraries import add_to_container
from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV, DecisionClassifier

# skl2onnx gives every classifier in a pipeline these options. The outputs here are always tensors.
_OPTIONS = {"zipmap": [True, False], "nocl": [False]}


def register_converters() -> None:
    """Register the estimators of each library that is installed."""
    estimators: list[type] = [ConvFYClassifier, ConvFYClassifierCV, DecisionClassifier]
    for library, name, converter in (
        ("lightgbm", "LGBMClassifier", _convert_lightgbm),
        ("xgboost", "XGBClassifier", _convert_xgboost),
    ):
        if find_spec(library):
            module = import_module(f"convfy.{library}")
            estimators += [module.BoostedClassifier, module.BoostedClassifierCV]
            shapes = calculate_linear_classifier_output_shapes
            classifier = getattr(import_module(library), name)
            update_registered_converter(classifier, name, shapes, converter, options=_OPTIONS)
    for estimator in estimators:
        update_registered_converter(
            estimator,
            _alias(estimator),
            lambda operator: None,
            _convert,
            parser=_parse,
            options=_OPTIONS,
        )


def _alias(estimator: type) -> str:
    return f"{estimator.__module__}.{estimator.__name__}".replace(".", "_")


def _convert_lightgbm(scope: Any, operator: Any, container: Any) -> None:
    from onnxmltools.convert.lightgbm.operator_converters.LightGbm import convert_lightgbm

    convert_lightgbm(scope, operator, container)


def _convert_xgboost(scope: Any, operator: Any, container: Any) -> None:
    from onnxmltools.convert.xgboost.operator_converters.XGBoost import convert_xgboost

    # onnxmltools reads a feature's place from its default name, and knows no boolean features.
    operator.raw_operator = copy.deepcopy(operator.raw_operator)
    booster = operator.raw_operator.get_booster()
    booster.feature_names = booster.feature_types = None
    convert_xgboost(scope, operator, container)


def _parse(scope: Any, model: Any, inputs: list[Any], custom_parsers: Any = None) -> list[Any]:
    """Declare the estimator's operator, with its two outputs."""
    operator = scope.declare_local_operator(_alias(type(model)), model)
    operator.inputs = inputs
    decisions = _guess_numpy_type(
        decision_names(model).dtype, [None, *model._coding.decision_shape]
    )
    probabilities = DoubleTensorType([None, len(model.classes_)])
    operator.outputs.append(scope.declare_local_variable("decision", decisions))
    operator.outputs.append(scope.declare_local_variable("probabilities", probabilities))
    return list(operator.outputs)


def _convert(scope: Any, operator: Any, container: Any) -> None:
    add_to_container(operator, container, partial(predictions, operator.raw_operator))
