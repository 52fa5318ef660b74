"""Reading the paths of a `Hierarchy` into trees."""

from collections.abc import Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from convfy._arrays.tree import Tree
from convfy.tasks._names import Names, read_names

ROOT = "(root)"
# The array code has a step for each level, and JAX compiles every one.
MAX_DEPTH = 64


def read_paths(paths: Any) -> tuple[Names, ...]:
    """Check the form of each path. A mapping's keys are the classes, or else their indices."""
    if isinstance(paths, Mapping):
        by_index = set(paths) == set(range(len(paths)))
        listed = read_paths([paths[key] for key in (range(len(paths)) if by_index else paths)])
        for key, path in () if by_index else zip(paths, listed, strict=True):
            if key != path[-1]:
                raise ValueError(f"the path of {key!r} must end with that name, got {list(path)}")
        return listed
    if isinstance(paths, str) or not isinstance(paths, Iterable) or hasattr(paths, "columns"):
        raise TypeError(f"paths must have a list of names for each class, got {paths!r:.100}")
    listed = tuple(read_names(f"paths[{place}]", it, None) or () for place, it in enumerate(paths))
    for place, path in enumerate(listed):
        if not 0 < len(path) <= MAX_DEPTH:
            raise ValueError(f"paths[{place}] must have 1 to {MAX_DEPTH} names, got {len(path)}")
        if any(name is None or str(name == name) != "True" for name in path):
            raise ValueError(f"paths[{place}] has a missing name: {list(path)}. Leave it out")
    if len(listed) < 2:
        raise ValueError(f"paths needs at least 2 classes, got {len(listed)}")
    read_names("the classes at the ends of paths", (path[-1] for path in listed), None)
    return listed


class Taxonomy:
    """The nodes of some paths, numbered with the classes first."""

    def __init__(self, paths: tuple[Names, ...]) -> None:
        has_one_top = len({path[0] for path in paths}) == 1
        above: dict[Hashable, Hashable] = {}
        for path in paths:
            for parent, name in zip((None, *path), path, strict=False):
                if (first := above.setdefault(name, parent)) != parent:
                    places = [
                        f"under {it!r}" if it is not None else "at the top"
                        for it in (first, parent)
                    ]
                    raise ValueError(
                        f"paths contradict each other: {name!r} is {places[0]} and {places[1]}"
                    )
        if ROOT in above and not has_one_top:
            raise ValueError(f"{ROOT!r} names the node above all paths, so it cannot be in one")
        self.names = tuple(
            dict.fromkeys([*(it[-1] for it in paths), *above, *([] if has_one_top else [ROOT])])
        )
        self.size, numbers = len(paths), {name: number for number, name in enumerate(self.names)}
        self.root = numbers[paths[0][0] if has_one_top else ROOT]
        self.parents = np.full(len(self.names), -1)
        self.children: list[list[int]] = [[] for _ in self.names]
        for name, parent in above.items():
            if (node := numbers[name]) != self.root:
                self.parents[node] = self.root if parent is None else numbers[parent]
                self.children[self.parents[node]].append(node)

    @cached_property
    def ancestors(self) -> np.ndarray:
        """Each node's ancestor at each depth below the root, or -1, as [depth, node]."""
        rows, level = [], self.children[self.root]
        while level:
            row, below = np.full(len(self.names), -1.0), np.array(level)
            row[below] = below
            while len(below := np.array([it for node in below for it in self.children[node]], int)):
                row[below] = row[self.parents[below]]
            rows.append(row)
            level = [it for node in level for it in self.children[node]]
        return np.array(rows)

    def _with_leaves(self, nodes: Iterable[int]) -> tuple[list[list[int]], list[int], list[int]]:
        """Return children, lengths and leaves, with an inner node's leaf on an edge of length 0."""
        children, lengths, leaves = [list(it) for it in self.children], [1] * len(self.names), []
        for node in nodes:
            if children[node]:
                children[node].append(node := len(children))
                children.append([])
                lengths.append(0)
            leaves.append(node)
        return children, lengths, leaves

    def tree_of_decisions(self, back_off: bool) -> tuple[Tree, np.ndarray]:
        """Return the tree with each chain of single children as one edge, and its leaves' nodes."""
        root = self.root
        while root >= self.size and len(self.children[root]) == 1:
            root = self.children[root][0]
        # A node with only two neighbours is an even mix of them, so it is never the one best.
        inner = range(self.size, len(self.names) if back_off else 0)
        nodes = [
            *range(self.size),
            *(it for it in inner if len(self.children[it]) + (it != root) > 2),
        ]
        children, lengths, leaves = self._with_leaves(nodes)
        pending = [root]
        for node in pending:
            for place, child in enumerate(children[node]):
                while len(children[child]) == 1:
                    lengths[children[child][0]] += lengths[child]
                    children[node][place] = child = children[child][0]
                pending.append(child)
        if back_off and len(children[root]) == 2 and all(lengths[it] for it in children[root]):
            # So that every branch is a decision, the root moves to one end of its two edges.
            one, other = children[root]
            lengths[other], lengths[one] = lengths[one] + lengths[other], 0
            children[root] = [*(children[one] or [one]), other]
        return Tree(children, lengths, leaves, root), np.array(nodes)

    @cached_property
    def whole_tree(self) -> tuple[Tree, np.ndarray]:
        """A tree whose leaves are the classes, and each node's place among its levels."""
        children, lengths, leaves = self._with_leaves(range(self.size))
        order = [self.root]
        for node in order:
            order += children[node]
        tree = Tree([*children, [self.root]], [*lengths, 0], leaves, len(children))
        return tree, np.argsort(order)[: len(self.names)]

    def anchors(self, nodes: np.ndarray) -> np.ndarray:
        """Return, as [node, 3], a class itself, or classes in three directions from a node."""

        def class_in(node: int) -> int:
            return node if node < self.size else class_in(self.children[node][0])

        def class_outside(node: int) -> int:
            if (parent := int(self.parents[node])) < self.size:
                return parent
            others = [it for it in self.children[parent][:2] if it != node]
            return class_in(others[0]) if others else class_outside(parent)

        def three(node: int) -> list[int]:
            below = [class_in(it) for it in self.children[node][:3]]
            return below if len(below) == 3 else [*below, class_outside(node)]

        return np.array([[it] * 3 if it < self.size else three(it) for it in nodes.tolist()], float)
