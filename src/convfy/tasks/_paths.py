"""The paths of a `Hierarchy`: reading them, naming their nodes, and matching labels with those."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from convfy.tasks._names import Names, column_names, read_names

ROOT, SEPARATOR = "(root)", " > "
# The array code has a step for each level, and JAX compiles every one.
MAX_DEPTH = 64
_ANY_SEPARATOR = re.compile(r"\s*[-=>]*>\s*")  # also "->", "=>" and ">>"


def read_paths(paths: Any) -> tuple[Names, ...]:
    """Return a tuple of names for each class. A mapping's keys are the classes or their indices."""
    if isinstance(paths, Mapping):
        if set(paths) == set(range(len(paths))):
            return read_paths([paths[key] for key in range(len(paths))])
        listed = read_paths(paths.values())
        for key, path in zip(paths, listed, strict=True):
            if key not in (path[-1], joined(path)):
                raise ValueError(f"the path of {key!r} must end with that name, got {list(path)}")
        return listed
    if isinstance(paths, str | set | frozenset) or not (
        isinstance(paths, Iterable) or column_names(paths)
    ):
        raise TypeError(f"paths must be a list with a path for each class, got {paths!r:.100}")
    rows = list(paths if column_names(paths) is None else np.asarray(paths, object))
    if rows and all(isinstance(row, str) for row in rows):
        separators = _ANY_SEPARATOR.findall("\0".join(rows))
        if not separators:
            raise ValueError(
                f"each path must be a list of names, or text such as 'dog > pug', got {rows[0]!r}"
            )
        # Where the separators have spaces, a name may hold the sign, as in "income > >50K".
        spaced = [f" {it.strip()} " for it in separators if it[0] == it[-1] == " "]
        # The shortest wins, so that a name may hold an arrow, as in "moves > A -> B".
        separator = min(spaced or map(str.strip, separators), key=len)
        rows = [[name.strip() for name in row.split(separator)] for row in rows]
    listed = tuple(_read_path(f"paths[{place}]", row) for place, row in enumerate(rows))
    if len(listed) < 2:
        raise ValueError(f"paths needs at least 2 classes, got {len(listed)}")
    path, count = Counter(listed).most_common(1)[0]
    if count > 1:
        raise ValueError(f"paths has {list(path)} {count} times: give each class once")
    return listed


def _read_path(argument: str, row: Any) -> Names:
    if isinstance(row, str | set | frozenset) or not isinstance(row, Iterable):
        raise TypeError(f"{argument} must be a list of names, got {row!r}")
    names = [name.item() if isinstance(name, np.generic) else name for name in row]
    while names and _is_blank(names[-1]):
        names.pop()
    if not 0 < len(names) <= MAX_DEPTH:
        raise ValueError(f"{argument} must have 1 to {MAX_DEPTH} names, got {len(names)}")
    if any(map(_is_blank, names)):
        raise ValueError(
            f"{argument} has a missing name before its last: {names}. Fill it in, or leave it out"
        )
    return tuple(names)


def _is_blank(name: Any) -> bool:
    """Tell None, NaN, pandas' NA and empty text from a name."""
    return name is None or str(name == name) != "True" or not str(name).strip()


def joined(path: Names, separator: str = SEPARATOR) -> Hashable:
    """Return a path as one name. A column of codes with gaps holds them as floats."""
    texts = (f"{name:.15g}" if isinstance(name, float) else str(name) for name in path)
    return separator.join(texts) if path else ROOT


def name_nodes(nodes: Sequence[Names], size: int) -> Names:
    """Name each node by its last name if that is unique, and otherwise by its whole path.

    The first `size` nodes are the classes. A class need only differ from other classes.
    """
    last = [path[-1] if path else ROOT for path in nodes]
    among_classes, among_all = Counter(last[:size]), Counter(last)
    names = [
        name if (among_classes if place < size else among_all)[name] == 1 else joined(path)
        for place, (name, path) in enumerate(zip(last, nodes, strict=True))
    ]
    # The top of "Utilities > Utilities" has no longer path to be told from the class by.
    classes = set(names[:size])
    names[size:] = [f"{name}{SEPARATOR}*" if name in classes else name for name in names[size:]]
    return read_names("the names of the nodes", names, None) or ()


def paths_for_labels(
    nodes: Sequence[Names], names: Names, size: int, labels: list[Hashable]
) -> list[Names]:
    """Return the classes' paths with the nodes named as `labels` name them.

    A label may be a node's name or its whole path. An inner node that has a label becomes a class.
    """
    by_path = {_spelling(joined(path)): path for path in nodes}
    found = {label: by_path.get(_spelling(label)) for label in labels}
    separator = _ANY_SEPARATOR.search("\0".join(map(str, labels)))
    if separator and all(found.values()):
        renamed = {path: joined(path, separator[0]) for path in nodes}
    else:
        renamed = dict(zip(nodes, names, strict=True))
        found |= {name: path for path, name in renamed.items() if name in found}
    label_of: dict[Names, Hashable] = {}
    for label, path in found.items():
        if not path:
            candidates = [joined(it) for it in nodes if it[-1:] == (label,)]
            cause = f"could be any of {candidates}" if candidates else "is no node of the hierarchy"
            raise ValueError(f"the label {label!r} {cause}")
        if label_of.setdefault(path, label) != label:
            raise ValueError(f"the labels {label_of[path]!r} and {label!r} name the same node")
    renamed |= label_of
    classes = dict.fromkeys([*nodes[:size], *label_of])
    return [tuple(renamed[it] for it in prefixes(path)) for path in classes]


def prefixes(path: Names) -> list[Names]:
    """Return the paths of a node's ancestors, from the top down, and then its own."""
    return [path[: end + 1] for end in range(len(path))]


def _spelling(name: Hashable) -> str:
    return _ANY_SEPARATOR.sub(">", str(name))
