"""Built-in tasks and entropies as JSON's own types, for model files, configs and programs."""

import dataclasses
from typing import Any

import numpy as np

from convfy import entropies, tasks
from convfy._labels.classes import ClassCoding
from convfy._labels.cost_columns import CostColumns

_BUILT_IN = [getattr(module, name) for module in (tasks, entropies) for name in module.__all__]
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (*_BUILT_IN, ClassCoding, CostColumns) if isinstance(kind, type)
}


def serialize(value: Any) -> Any:
    """Write anything but a number, text or list as {"kind": ..., "value": ...}."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [serialize(item) for item in value]
    if isinstance(value, tuple):
        return {"kind": "tuple", "value": serialize(list(value))}
    if isinstance(value, dict):
        return {"kind": "dict", "value": [serialize(list(pair)) for pair in value.items()]}
    if isinstance(value, np.ndarray):
        return {"kind": "array", "dtype": value.dtype.str, "value": serialize(value.tolist())}
    if _KINDS.get(type(value).__name__) is type(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "useful"]
        return {
            "kind": type(value).__name__,
            "value": {n: serialize(getattr(value, n)) for n in names},
        }
    raise TypeError(f"{value!r:.100} is not built in, so JSON cannot hold it")


def deserialize(stored: Any) -> Any:
    """Rebuild what `serialize` wrote."""
    if isinstance(stored, list):
        return [deserialize(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    kind, value = stored["kind"], stored["value"]
    if kind in _KINDS:
        return _KINDS[kind](**{name: deserialize(item) for name, item in value.items()})
    if kind == "array":
        items, dtype = deserialize(value), np.dtype(stored["dtype"])
        return (
            np.fromiter(items, object, len(items)) if dtype.kind == "O" else np.array(items, dtype)
        )
    return {"tuple": tuple, "dict": dict}[kind](deserialize(value))
