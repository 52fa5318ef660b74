"""The trees that the paths of a `Hierarchy` form."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from convfy._arrays.tree import Tree
from convfy.tasks._names import Names
from convfy.tasks._paths import name_nodes, prefixes


class Taxonomy:
    """The nodes of some paths, numbered with the classes first. A node is its whole path."""

    def __init__(self, paths: tuple[Names, ...]) -> None:
        mentioned = dict.fromkeys(node for path in paths for node in prefixes(path))
        root = paths[0][:1] if len({path[0] for path in paths}) == 1 else ()
        self.paths, self.size = list(dict.fromkeys([*paths, *mentioned, root])), len(paths)
        self.names = name_nodes(self.paths, self.size)
        numbers = {path: number for number, path in enumerate(self.paths)}
        self.root = numbers[root]
        self.parents = np.full(len(self.names), -1)
        self.children: list[list[int]] = [[] for _ in self.names]
        for path in mentioned:
            if path != root:
                self.parents[numbers[path]] = numbers[path[:-1]]
                self.children[numbers[path[:-1]]].append(numbers[path])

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
