"""Exporting fitted estimators and decision rules to ONNX. See docs/onnx.md.

Importing this module also registers the estimators with skl2onnx.
"""

from convfy.onnx._export import to_onnx
from convfy.onnx._registration import register_converters

__all__ = ["to_onnx"]

register_converters()
