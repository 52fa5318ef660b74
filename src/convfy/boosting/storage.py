"""What a booster's model file needs beside its trees, as JSON. See docs/boosting.md."""

import dataclasses
import json
from typing import Any

import numpy as np

from convfy import entropies, tasks
from convfy.boosting import checksum
from convfy.labels.classes import ClassCoding

FORMAT_VERSION = 2


class OtherFileError(ValueError):
    """A model file is whole, but this version of `load_model` cannot use it."""


_KINDS = {
    kind.__name__: kind
    for kind in (
        tasks.ZeroOne,
        tasks.Reject,
        tasks.CostMatrix,
        tasks.Ordinal,
        tasks.TopK,
        entropies.Shannon,
        entropies.Squared,
        entropies.Tsallis,
        ClassCoding,
    )
}


def dumps(state: dict[str, Any]) -> str:
    """Write the state of a model, or raise TypeError for a part that JSON cannot hold."""
    return json.dumps(
        {"format": FORMAT_VERSION, "checksum": checksum.BLANK, "state": _plain(state)}
    )


def loads(text: str | None) -> dict[str, Any]:
    """Return the state that `dumps` wrote, in this format or an earlier one."""
    if text is None:
        raise OtherFileError("this model file was not written by BoostedClassifier.save_model")
    stored = json.loads(text)
    if stored["format"] > FORMAT_VERSION:
        raise OtherFileError(
            f"this model file has format version {stored['format']}, and this convfy reads "
            f"up to version {FORMAT_VERSION}: upgrade convfy"
        )
    state: dict[str, Any] = _restored(stored["state"])
    return state


def _plain(value: Any) -> Any:
    """Write anything but a number, text or list as {"kind": ..., "value": ...}."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, tuple):
        return {"kind": "tuple", "value": _plain(list(value))}
    if isinstance(value, dict):
        return {"kind": "dict", "value": [_plain(list(pair)) for pair in value.items()]}
    if isinstance(value, np.ndarray):
        return {"kind": "array", "dtype": value.dtype.str, "value": _plain(value.tolist())}
    if _KINDS.get(type(value).__name__) is type(value):
        names = [field.name for field in dataclasses.fields(value) if field.name != "useful"]
        return {
            "kind": type(value).__name__,
            "value": {n: _plain(getattr(value, n)) for n in names},
        }
    raise TypeError(f"a model file cannot hold {value!r:.100}; pickle this model instead")


def _restored(stored: Any) -> Any:
    if isinstance(stored, list):
        return [_restored(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    kind, value = stored["kind"], stored["value"]
    if kind in _KINDS:
        return _KINDS[kind](**{name: _restored(item) for name, item in value.items()})
    if kind == "array":
        items, dtype = _restored(value), np.dtype(stored["dtype"])
        return (
            np.fromiter(items, object, len(items)) if dtype.kind == "O" else np.array(items, dtype)
        )
    return {"tuple": tuple, "dict": dict}[kind](_restored(value))
