"""What a checkpoint keeps of a loss, since a model's scores mean nothing under another one.

It is one tensor of bytes, which every checkpoint format takes and no change of type rounds: a line
of JSON that describes the task and the entropy, then the strength and any costs as float64.

The line is a summary, without a matrix's names or the values that JSON has no type for. A loss that
has any also gets a digest of its full description. The line then keeps the length of the summary,
because distributed checkpoints and accelerate refuse a tensor of another size.
"""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from convfy import entropies, tasks
from convfy.loss import ConvFY
from convfy.tasks import CostMatrix
from convfy.tasks.cost_matrix import cost_matrix_from_bytes

_NUMBERS = np.dtype("<f8")
# As many as fit in the place of the keys "task" and "entropy".
_DIGEST_DIGITS = 15


def packed(loss: ConvFY) -> Tensor:
    """Return the bytes that stand for `loss`."""
    summary, full = _summary(loss), _description(loss)
    line = summary if summary == full else [*summary.values(), _digest(full)]
    costs = loss.task.costs if isinstance(loss.task, CostMatrix) else ()
    numbers = np.append(loss.strength, costs).astype(_NUMBERS)
    content = bytearray(json.dumps(line).encode() + b"\n" + numbers.tobytes())
    return torch.from_numpy(np.frombuffer(content, np.uint8))


def unpacked(state: Tensor, loss: ConvFY) -> ConvFY:
    """Return `loss` with the strength and costs of `state`. Any other difference is refused."""
    if not isinstance(state, Tensor):
        raise ValueError(f"the checkpoint's '_extra_state' must be a tensor, got {state!r:.100}")
    # Tools that average checkpoints hand the same numbers back as floats.
    state = state.round() if state.is_floating_point() else state
    line, _, rest = state.to("cpu", torch.uint8).numpy().tobytes().partition(b"\n")
    try:
        stored = json.loads(line)
    except ValueError as error:
        raise ValueError(f"the checkpoint's '_extra_state' is cut or damaged: {error}") from error
    _check_same_loss(stored, loss)
    task = loss.task
    expected = _NUMBERS.itemsize * (1 + (task.costs.size if isinstance(task, CostMatrix) else 0))
    if len(rest) != expected:
        raise ValueError(
            f"the checkpoint's '_extra_state' is cut or damaged: it has {len(rest)} bytes of "
            f"numbers, where this loss has {expected}"
        )
    numbers = np.frombuffer(rest, _NUMBERS)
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
    torch.serialization.add_safe_globals([*kinds, ConvFY, cost_matrix_from_bytes])


def _check_same_loss(stored: Any, loss: ConvFY) -> None:
    summary, full, remark = _summary(loss), _description(loss), ""
    if isinstance(stored, list):
        if stored[2:] == [_digest(full)]:
            return
        if stored[:2] == list(summary.values()):
            # A matrix without names takes costs by their position, as the network's outputs are.
            if isinstance(loss.task, CostMatrix) and summary == full:
                return
            remark = " with other names, another order of them, or other values"
    elif stored in (summary, full):
        return
    raise ValueError(
        f"the checkpoint was trained for {json.dumps(stored):.300}{remark}, but this loss is "
        f"{json.dumps(full):.600}. Build the same loss; or, to train on with this one, leave out "
        "the checkpoint's key '_extra_state' and pass strict=False"
    )


def _summary(loss: ConvFY) -> dict[str, Any]:
    def summarized(part: Any) -> list[Any]:
        if isinstance(part, CostMatrix):
            return ["CostMatrix", {"shape": part.costs.shape}]
        return [type(part).__name__, _fields(part)]

    parts = {"task": summarized(loss.task), "entropy": summarized(loss.entropy)}
    return dict(json.loads(json.dumps(parts, skipkeys=True, default=lambda it: type(it).__name__)))


def _description(loss: ConvFY) -> dict[str, Any]:
    return {"task": _by_value(loss.task), "entropy": _by_value(loss.entropy)}


def _digest(description: dict[str, Any]) -> str:
    text = json.dumps(description, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_DIGITS]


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
    # Dates, decimals and enums count by their text. That of a function or a plain object shows its
    # address, so those count by name.
    text = str(value)
    return getattr(value, "__qualname__", type(value).__name__) if " at 0x" in text else text


def _settings(value: Any) -> dict[str, Any]:
    """Return what makes a task or an entropy the one that it is, apart from a matrix's costs."""
    settings = _fields(value)
    if "__dataclass_fields__" not in vars(type(value)):  # its class does not list its own
        own = _own_attributes(value).items()
        settings |= {name: it for name, it in own if name[0] != "_" and name != "n_classes"}
    if isinstance(value, CostMatrix):
        del settings["costs"], settings["useful"]
        settings = {name: it for name, it in settings.items() if it is not None}
        settings["shape"] = value.costs.shape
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
