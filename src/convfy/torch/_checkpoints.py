"""What a checkpoint keeps of a loss, since a model's scores mean nothing under another one.

It is one tensor of bytes, which every checkpoint format takes and no change of type rounds: a line
of JSON that describes the task and the entropy, then the strength and any costs as float64.

The line is [task, entropy, digests]. The first two are a summary, without a matrix's names or the
values that JSON has no type for. One digest stands for the full description, and the other checks
the numbers. Older checkpoints have the line {"task": ..., "entropy": ...}, of the same length:
distributed checkpoints and accelerate refuse a tensor of another size.
"""

import dataclasses
import hashlib
import json
from collections.abc import Hashable, Mapping
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convfy import entropies, tasks
from convfy._moved import MOVED
from convfy.loss import ConvFY
from convfy.tasks import CostMatrix
from convfy.tasks._single_label import cost_matrix_from_bytes

_NUMBERS = np.dtype("<f8")
# Together these fill the room that the keys "task" and "entropy" took.
_DESCRIPTION_DIGITS, _NUMBERS_DIGITS = 8, 7
_WAY_OUT = "leave out the checkpoint's key '_extra_state' and pass strict=False"


def packed(loss: ConvFY) -> Tensor:
    """Return the bytes that stand for `loss`."""
    costs = loss.task.costs if isinstance(loss.task, CostMatrix) else ()
    numbers = np.append(loss.strength, costs).astype(_NUMBERS).tobytes()
    summary = _summary(loss)
    digests = _digest(_description(loss)) + _checksum(summary, numbers)
    content = bytearray(json.dumps([*summary, digests]).encode() + b"\n" + numbers)
    return torch.from_numpy(np.frombuffer(content, np.uint8))


def unpacked(state: Tensor, loss: ConvFY) -> ConvFY:
    """Return `loss` with the strength and costs of `state`. Any other difference is refused."""
    try:
        summary, digest, numbers = _read(state)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"the checkpoint's '_extra_state' is cut or damaged, or an average of different "
            f"settings ({error}). To load the rest, {_WAY_OUT}"
        ) from error
    _check_same_loss(summary, digest, loss)
    task = loss.task
    if len(numbers) != 1 + (task.costs.size if isinstance(task, CostMatrix) else 0):
        raise ValueError(f"the checkpoint's '_extra_state' is cut: it has {len(numbers)} numbers")
    if isinstance(task, CostMatrix):
        task = with_costs(task, numbers[1:].reshape(task.costs.shape))
    return ConvFY(task, numbers[0], loss.entropy)


def with_costs(task: CostMatrix, costs: Any) -> CostMatrix:
    """Return a task of the same class, names and attributes, with these costs."""
    if np.array_equal(costs, task.costs):
        return task
    changed = object.__new__(type(task))
    vars(changed).update(_own_attributes(task))
    CostMatrix.__init__(changed, costs, task.classes, task.decisions)
    return changed


def allow_in_checkpoints() -> None:
    """Let `torch.load`, with its default of `weights_only=True`, open the built-in settings."""
    values = [getattr(module, name) for module in (tasks, entropies) for name in module.__all__]
    kinds: list[Any] = [value for value in values if dataclasses.is_dataclass(value)]
    kinds += [ConvFY, cost_matrix_from_bytes]
    by_old_name = [
        (kind, f"{old}.{kind.__name__}")
        for kind in kinds
        for old, new in MOVED.items()
        if new == kind.__module__
    ]
    torch.serialization.add_safe_globals([*kinds, *by_old_name])


def _read(state: Tensor) -> tuple[list[Any], str | None, np.ndarray]:
    """Return a checkpoint's summary, any digest of its description, and its numbers."""
    # Tools that average checkpoints hand the same numbers back as floats.
    state = state.round() if state.is_floating_point() else state
    line, _, numbers = state.to("cpu", torch.uint8).numpy().tobytes().partition(b"\n")
    stored = json.loads(line)
    if isinstance(stored, dict):
        return [stored["task"], stored["entropy"]], None, np.frombuffer(numbers, _NUMBERS)
    *summary, digests = stored
    if digests[_DESCRIPTION_DIGITS:] != _checksum(summary, numbers):
        raise ValueError("its checksum differs")
    return summary, digests[:_DESCRIPTION_DIGITS], np.frombuffer(numbers, _NUMBERS)


def _check_same_loss(stored: list[Any], digest: str | None, loss: ConvFY) -> None:
    summary, description = _summary(loss), _description(loss)
    if digest == _digest(description):
        return
    # Where one side has only its summary to show, as a matrix without names has, that must do.
    is_stored_in_full = digest is None or digest == _digest(_by_value(stored))
    is_unnamed_matrix = isinstance(loss.task, CostMatrix) and summary == description
    if stored in (summary, description) and (is_stored_in_full or is_unnamed_matrix):
        return
    remark = (
        " with other names, another order of them, or other values" if stored == summary else ""
    )
    raise ValueError(
        f"the checkpoint was trained for {json.dumps(stored):.300}{remark}, but this loss is "
        f"{json.dumps(description):.600}. Build the same loss; or, to train on with this one, "
        f"{_WAY_OUT}"
    )


def _summary(loss: ConvFY) -> list[Any]:
    """Return the task's and the entropy's names and fields, as far as JSON has types for them."""
    parts: list[Any] = [[type(it).__name__, _fields(it)] for it in (loss.task, loss.entropy)]
    if isinstance(loss.task, CostMatrix):
        parts[0] = ["CostMatrix", {"shape": loss.task.costs.shape}]
    return list(json.loads(json.dumps(parts, skipkeys=True, default=lambda it: type(it).__name__)))


def _description(loss: ConvFY) -> list[Any]:
    """Return the same in full, apart from the costs, which a checkpoint restores."""
    task = _settings(loss.task)
    if isinstance(loss.task, CostMatrix):
        task = {name: it for name, it in task.items() if it is not None}
        task["shape"] = task.pop("costs").shape
    return [[type(loss.task).__name__, _by_value(task)], _by_value(loss.entropy)]


def _digest(description: list[Any]) -> str:
    text = json.dumps(description, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DESCRIPTION_DIGITS]


def _checksum(summary: list[Any], numbers: bytes) -> str:
    return hashlib.sha256(json.dumps(summary).encode() + numbers).hexdigest()[:_NUMBERS_DIGITS]


def _by_value(value: Any) -> Any:
    """Return JSON's own types, which are equal for equal values in any process."""
    if hasattr(type(value), "__array__"):
        return _by_value((value if isinstance(value, Tensor) else np.asarray(value)).tolist())
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, list | tuple):
        return [_by_value(item) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(_by_value, value), key=json.dumps)
    if isinstance(value, Mapping):
        return {str(_by_value(key)): _by_value(item) for key, item in value.items()}
    if isinstance(value, tasks.Task | entropies.Entropy) or dataclasses.is_dataclass(type(value)):
        return [type(value).__name__, _by_value(_settings(value))]
    if isinstance(value, partial):
        return _by_value([value.func, value.args, value.keywords])
    # Dates, decimals and enums count by their text. A function's or a plain object's shows its
    # address, and a mutable object's can change, so those count by name.
    if isinstance(value, Hashable) and " at 0x" not in str(value):
        return str(value)
    return getattr(value, "__qualname__", type(value).__name__)


def _settings(value: Any) -> dict[str, Any]:
    """Return what makes a task or an entropy the one that it is."""
    settings = _fields(value)
    if "__dataclass_fields__" not in vars(type(value)):  # its class does not list its own
        own = _own_attributes(value).items()
        settings |= {name: it for name, it in own if name[0] != "_" and name != "n_classes"}
    if isinstance(value, CostMatrix):
        del settings["useful"]  # it follows from the costs
    return settings


def _fields(value: Any) -> dict[str, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    # Stating the number of classes changes no loss.
    return {field.name: getattr(value, field.name) for field in fields if field.name != "n_classes"}


def _own_attributes(value: Any) -> dict[str, Any]:
    """Return an object's attributes, without those that it has cached."""
    return {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(type(value), name, None), cached_property)
    }
