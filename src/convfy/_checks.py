"""The checks on arguments that several modules share."""

import inspect
import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from convfy._arrays import backend_of
from convfy._arrays.types import SameArray


def _as_python_number(name: str, value: Any) -> object:
    """Take the number out of an array without axes, such as a schedule gives."""
    if getattr(value, "ndim", None) != 0:
        return value
    if backend_of(value).is_variable(value):
        raise TypeError(f"{name} must be a fixed number, not one that is traced or learned")
    return value.item()


def finite_number(name: str, value: object) -> float:
    """Return `value` as a float, or raise an error that names the argument."""
    value = _as_python_number(name, value)
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def positive_number(name: str, value: object) -> float:
    """Like `finite_number`, for a number above 0."""
    if (number := finite_number(name, value)) <= 0:
        raise ValueError(f"{name} must be above 0, got {value}")
    return number


def whole_number(name: str, value: object, least: int) -> int:
    """Return `value` as an int of at least `least`, or raise an error that names the argument."""
    value = _as_python_number(name, value)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, got {value!r}")
    return int(value)


def check_takes_one(function: Any, argument: str) -> None:
    """Raise TypeError for a function that needs more than one argument, as a scorer does."""
    try:
        inspect.signature(function).bind(None)
    except TypeError as error:
        raise TypeError(
            f"{function!r:.100} must take {argument} alone. For macro F1 and the like, see "
            "convfy.metrics"
        ) from error


def raise_if_any(bad: SameArray, name: str, values: SameArray, rule: str) -> None:
    """Raise ValueError for the first entry of `values` where `bad` is set.

    Nothing is raised where values cannot be read (under `jit`, or on a GPU, where reading would
    stall the device). Callers therefore also turn those rows into NaN.
    """
    backend = backend_of(bad)
    xp = backend.xp
    if not backend.readable(bad) or not xp.any(bad):
        return
    index = tuple(int(axis[0]) for axis in xp.nonzero(bad)) if bad.ndim else ()
    place = f"{name}[{', '.join(map(str, index))}]" if index else name
    values = backend.detach(values)
    raise ValueError(f"{place} is {values[index].tolist()}, but {rule}")


def read_weights(sample_weight: Any, rows: int) -> np.ndarray:
    """Return a checked weight for each row. None gives 1, and one number goes to every row."""
    weights = np.asarray(1 if sample_weight is None else sample_weight, np.float64, order="C")
    if weights.ndim == 0:
        weights = np.full(rows, weights)
    if weights.shape != (rows,):
        raise ValueError(f"sample_weight must have shape ({rows},), got {weights.shape}")
    bad = ~np.isfinite(weights) | (weights < 0)
    raise_if_any(bad, "sample_weight", weights, "weights must be finite and not negative")
    if not weights.any():
        raise ValueError("sample_weight is zero for every row")
    return weights


def mean_weight(weights: np.ndarray) -> float:
    """Return the average weight of the rows that have any."""
    return float(weights[weights > 0].mean())
