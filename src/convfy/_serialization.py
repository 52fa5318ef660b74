"""Tasks and entropies as data: in model files, configs, programs, checkpoints and printed code.

A stored object is its class's name and its fields. Names are looked up among the registered
classes alone, so loading never imports a module, or runs code, that a file names.
"""

import dataclasses
import inspect
import json
from collections.abc import Callable, Hashable, Mapping
from enum import Enum
from functools import cached_property, partial
from typing import Any, NoReturn, TypeVar

import numpy as np

Class = TypeVar("Class", bound=type)

_CONTAINERS = "tuple", "dict", "array"
_by_name: dict[str, type] = {}
_registered: set[type] = set()  # also those that a notebook has since defined anew


class UnregisteredError(ValueError):
    """Stored data names a class that this process has not registered."""


def register(cls: Class) -> Class:
    """Let a task or an entropy of your own be stored and exported as the built-in ones are.

    Use it as a decorator, above `@dataclass(frozen=True)`. Files hold the class's name and its
    fields, so a process that loads one must first import the module that registers the class.
    Fields may hold numbers, text, None, registered objects, and tuples of those.
    """
    if not (isinstance(cls, type) and dataclasses.is_dataclass(cls)):
        raise TypeError(f"register takes a class made with @dataclass(frozen=True), got {cls!r}")
    name, arguments = cls.__name__, list(inspect.signature(cls).parameters)
    fields = [field.name for field in dataclasses.fields(cls) if field.init]
    if set(arguments) != set(fields):
        raise TypeError(f"{name} is rebuilt from its fields {fields}, but it takes {arguments}")
    # A notebook defines a class anew, and a script can be imported beside its own `__main__`.
    taken_by = _by_name.get(name, cls)
    is_same = taken_by.__module__ == cls.__module__ or (
        "__main__" in (taken_by.__module__, cls.__module__) and not is_built_in(taken_by)
    )
    if name in _CONTAINERS or not is_same:
        raise ValueError(f"the name {name!r} is taken, in {taken_by.__module__}: choose another")
    _by_name[name] = cls
    _registered.add(cls)
    return cls


def count_registered() -> int:
    """Return a number that rises whenever a name may have changed its meaning, for caches."""
    return len(_registered)


def is_built_in(cls: type) -> bool:
    """Tell whether convfy itself defines this class."""
    return cls.__module__.startswith("convfy.")


def fields_of(value: Any) -> dict[str, Any]:
    """Return the arguments that rebuild a dataclass; for any other object, none."""
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {field.name: getattr(value, field.name) for field in fields if field.init}


def attributes_of(value: object) -> dict[str, Any]:
    """Return an object's attributes, without those that it has cached."""
    return {
        name: attribute
        for name, attribute in getattr(value, "__dict__", {}).items()
        if not isinstance(getattr(type(value), name, None), cached_property)
    }


def _refuse(value: object) -> NoReturn:
    raise TypeError(
        f"{value!r:.100} cannot be stored, since {type(value).__name__} is neither built in nor "
        "a dataclass marked with @convfy.tasks.register"
    )


def serialize(value: Any, fallback: Callable[[Any], Any] = _refuse) -> Any:
    """Return JSON's own types. All but numbers, text and lists become {"kind": ..., "value": ...}.

    `fallback` gets each object that `deserialize` could not rebuild.
    """
    inner = partial(serialize, fallback=fallback)
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [inner(item) for item in value]
    if isinstance(value, tuple):
        return {"kind": "tuple", "value": inner(list(value))}
    if isinstance(value, dict):
        return {"kind": "dict", "value": [inner(list(pair)) for pair in value.items()]}
    if isinstance(value, np.ndarray):
        return {"kind": "array", "dtype": value.dtype.str, "value": inner(value.tolist())}
    if type(value) not in _registered:
        return fallback(value)
    # An enum that is also text would come back as plain text.
    fields = {
        name: fallback(item) if isinstance(item, Enum) else inner(item)
        for name, item in fields_of(value).items()
    }
    return {"kind": type(value).__name__, "value": fields}


def deserialize(stored: Any) -> Any:
    """Rebuild what `serialize` wrote."""
    if isinstance(stored, list):
        return [deserialize(item) for item in stored]
    if not isinstance(stored, dict):
        return stored
    kind, value = stored["kind"], stored["value"]
    if kind == "array":
        items, dtype = deserialize(value), np.dtype(stored["dtype"])
        return np.fromiter(items, dtype) if dtype.kind == "O" else np.array(items, dtype)
    if kind in _CONTAINERS:
        return (tuple if kind == "tuple" else dict)(deserialize(value))
    if kind not in _by_name:
        raise UnregisteredError(
            f"{kind!r} is not a registered task or entropy: first import the module that defines "
            "it with @convfy.tasks.register"
        )
    build = getattr(_by_name[kind], "_from_stored", _by_name[kind])
    return build(**{name: deserialize(item) for name, item in value.items()})


def source_code(value: object) -> str:
    """Return an expression that builds a dataclass. Unlike a repr, it leaves out no table."""
    arguments = (
        f"{name}={item.tolist() if isinstance(item, np.ndarray) else item!r}"
        for name, item in fields_of(value).items()
    )
    return f"{type(value).__name__}({', '.join(arguments)})"


def settings_of(value: object) -> dict[str, Any]:
    """Return what tells one task or entropy from another of its class, registered or not."""
    settings = fields_of(value)
    if "__dataclass_fields__" not in vars(type(value)):  # its class does not list its own
        settings |= {name: it for name, it in attributes_of(value).items() if name[0] != "_"}
    return settings


def describe(value: object) -> Any:
    """Return JSON's own types for any value, which are equal for equal values in any process."""
    return json.loads(json.dumps(serialize(value, _describe_object)), parse_int=float)


def _describe_object(value: Any) -> Any:
    if hasattr(type(value), "__array__"):
        return describe((value if hasattr(value, "tolist") else np.asarray(value)).tolist())
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=json.dumps)
    if isinstance(value, Mapping):
        return describe(dict(value))
    if isinstance(value, partial):
        return describe([value.func, value.args, value.keywords])
    # Tasks and entropies of all kinds derive from a class of convfy's.
    if dataclasses.is_dataclass(type(value)) or any(map(is_built_in, type(value).__mro__)):
        fields = {name: describe(item) for name, item in settings_of(value).items()}
        return {"kind": type(value).__name__, "value": fields}
    # Dates, decimals and enums count by their text. The text of a function or a plain object shows
    # its address, and that of a mutable object can change, so those count by their name.
    if isinstance(value, Hashable) and " at 0x" not in str(value):
        return str(value)
    return getattr(value, "__qualname__", type(value).__name__)
