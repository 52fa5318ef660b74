"""Classes in a taxonomy, where a mistake costs more the further apart they are."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from convfy._arrays import argmax, as_integers, backend_of, cast, keeps_sharding, namespace, widen
from convfy._arrays.scores import join_axes, read_scores
from convfy._arrays.tree import Tree
from convfy._arrays.types import Array, ArrayLike, SameArray
from convfy._serialization import is_built_in, register
from convfy.tasks._base import run_built_in_init
from convfy.tasks._names import Names
from convfy.tasks._paths import paths_for_labels, read_paths
from convfy.tasks._single_label import SingleLabelTask
from convfy.tasks._taxonomy import Taxonomy


@register
@dataclass(frozen=True, init=False, repr=False)
class Hierarchy(SingleLabelTask):
    """The loss is the number of edges between the decision and the class in a tree.

    A decision is an index into `nodes`, which lists the classes and then the inner nodes.

    Args:
        paths: for each class, the names of its ancestors from the top down, and then its own: as
            a list, as text such as "dog > pug", or as a row of a table of levels. A path ends at
            its last name, and has up to 64. A node is its whole path, so names may repeat, and a
            class may be another's ancestor. Paths that start at several names hang from "(root)".
        back_off: whether inner nodes are decisions too, such as "dog" when the breed is unsure.

    >>> task = Hierarchy([["dog", "pug"], ["dog", "collie"], ["cat"], ["fish"]], back_off=True)
    >>> task.nodes[task.decide([0.4, 0.4, 0.1, 0.1])]
    'dog'
    """

    paths: tuple[Names, ...]
    back_off: bool = False
    can_be_right = True

    def __post_init__(self) -> None:
        run_built_in_init(self)

    def __init__(
        self,
        paths: Iterable[Iterable[Hashable]] | Mapping[Hashable, Iterable[Hashable]],
        back_off: bool = False,
    ) -> None:
        if not isinstance(back_off, bool | np.bool_):
            raise TypeError(f"back_off must be True or False, got {back_off!r}")
        vars(self).update(paths=read_paths(paths), back_off=bool(back_off))
        vars(self).update(
            _taxonomy=Taxonomy(self.paths)
        )  # this refuses nodes that cannot be told apart

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.paths, self.back_off))

    def __repr__(self) -> str:
        paths = [list(it) for it in self.paths] if self.size <= 30 else f"<{self.size} paths>"
        return f"{type(self).__name__}({paths}{', back_off=True' if self.back_off else ''})"

    @cached_property
    def _taxonomy(self) -> Taxonomy:
        return Taxonomy(self.paths)

    @property
    def nodes(self) -> Names:
        """The classes, and then the inner nodes in the order of their first mention.

        A node whose name is not unique is named by its whole path, as in "dog > other".
        """
        return self._taxonomy.names

    @property
    def class_names(self) -> Names:
        return self.nodes[: self.size]

    @property
    def decision_names(self) -> Names:
        return *self.class_names, *self.nodes[self.size : self.count_decisions(self.size)]

    def _for_labels(self, labels: np.ndarray) -> Self:
        if set(labels.tolist()) <= set(self.class_names):
            return self
        paths = paths_for_labels(self._taxonomy.paths, self.nodes, self.size, labels.tolist())
        return self._replaced(paths=paths)

    def _unseen_class_loss(self, decisions: np.ndarray, labels: np.ndarray, size: int) -> Any:
        if not set(labels.tolist()) <= set(self.nodes):
            return None
        nodes = np.array([self.nodes.index(label) for label in labels.tolist()], int)
        return self.class_loss(decisions, nodes, size)

    @classmethod
    def _from_stored(cls, **fields: Any) -> Self:
        if not any("" in path for path in fields["paths"]):
            return cls(**fields)
        task = object.__new__(cls)  # a stored task may have a node whose name is empty
        vars(task).update(fields)
        return task

    def _for_classes(self, names: np.ndarray) -> Self:
        if not is_built_in(type(self)):  # a subclass's methods may rely on its order
            return self
        return self._replaced(paths=[self.paths[place] for place in np.argsort(names)])

    @property
    def size(self) -> int:
        return len(self.paths)

    @cached_property
    def _decision_tree(self) -> tuple[Tree, np.ndarray]:
        """For solvers: a tree with a leaf for each decision that can be the one best, and those."""
        return self._taxonomy.tree_of_decisions(self.back_off)

    @cached_property
    def _anchors(self) -> np.ndarray:
        """For solvers: three classes for each leaf, under whose even mix it is the one best."""
        return self._taxonomy.anchors(self._decision_tree[1])

    def _decisions_at(self, leaves: Array) -> Array:
        """Return the decisions for leaves of `_decision_tree`."""
        return as_integers(backend_of(leaves).constant(self._leaf_decisions, leaves)[leaves])

    @cached_property
    def _leaf_decisions(self) -> np.ndarray:
        return self._decision_tree[1].astype(np.float64)

    def spread(self, size: int | None = None) -> float:
        return self._diameter

    @cached_property
    def _diameter(self) -> float:
        # The class furthest from any one is an end of a longest path.
        end = np.argmax(self.loss_encoding(np.array(0), self.size))
        return float(np.max(self.loss_encoding(np.array(end), self.size)))

    def count_decisions(self, size: int) -> int:
        return len(self.nodes) if self.back_off else self.size

    def class_loss(self, decisions: Array, classes: Array, size: int | None) -> Array:
        edges: SameArray = 0.0
        for ancestors in backend_of(decisions).constant(self._taxonomy.ancestors, decisions):
            one, other = ancestors[decisions], ancestors[classes]
            edges = edges + widen(one != other) * (widen(one >= 0) + widen(other >= 0))
        return edges

    def best_decision(self, mean: Array) -> Array:
        tree, rows = self._decision_tree[0], join_axes(widen(mean), mean.ndim - 1)
        rows = rows / namespace(rows).sum(rows, axis=1, keepdims=True)
        best = self._decisions_at(argmax(-tree.distances(tree.padded(rows))))
        return best.reshape(mean.shape[:-1])

    @keeps_sharding
    def node_probabilities(self, mean: ArrayLike) -> SameArray:
        """Return, for each of `nodes`, the probability that the class is it or lies below it.

        >>> Hierarchy([["dog", "pug"], ["dog", "collie"], ["cat"]]).node_probabilities([.2, .3, .5])
        array([0.2, 0.3, 0.5, 0.5, 1. ])
        """
        mean = read_scores(self._by_name(mean, "mean"), "mean")
        self.check_size(mean.shape[-1])
        tree, places = self._taxonomy.whole_tree
        masses = tree.masses(join_axes(self._read_mean(mean, "mean"), mean.ndim - 1))
        nodes = namespace(mean).concat(masses, axis=1)[:, places]
        return cast(nodes, mean.dtype).reshape((*mean.shape[:-1], len(places)))
