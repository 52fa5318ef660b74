"""The tasks, back ends and seeded inputs that the law suite runs over."""

import itertools
import operator
import zlib
from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import torch

from convfy import ConvFY, tasks
from convfy._problem import Problem
from convfy.jax import conv_fy_loss as jax_loss
from convfy.torch import ConvFYLoss
from tools.pages import class_in

ROWS = 48
ENTROPIES = ["shannon", "squared"]


@dataclass
class Case:
    """A small task, with its loss written out from the definition as `table[label, decision]`."""

    task: tasks.Task
    size: int
    labels: np.ndarray
    decisions: np.ndarray
    table: np.ndarray

    @property
    def encodings(self):
        return np.asarray(self.task.label_encoding(self.labels, self.size), float)

    def column_of(self, decisions):
        """Return the place of each decision in `self.decisions`, or of one with the same losses."""
        listed, found = (
            np.asarray(self.task.loss_encoding(d, self.size), float)
            for d in (self.decisions, decisions)
        )
        distances = np.abs(found[..., None, :] - listed).max(axis=-1)
        assert (distances.min(axis=-1) < 1e-12).all()
        return distances.argmin(axis=-1)

    def draw_distributions(self, rng):
        """Return distributions over the labels, and their means."""
        chances = rng.dirichlet(np.full(len(self.labels), 2 / len(self.labels)), ROWS)
        chances = 0.98 * chances + 0.02 / len(self.labels)
        return chances, chances @ self.encodings


def from_table(task, table):
    table = np.asarray(table, float)
    return Case(task, len(table), np.arange(len(table)), np.arange(table.shape[1]), table)


def matrix(table):
    return from_table(tasks.CostMatrix(table), table)


def reject(cost, size):
    return from_table(tasks.Reject(cost), np.c_[1 - np.eye(size), np.full(size, cost)])


def _corners(width):
    return np.array(list(itertools.product([0, 1], repeat=width)))


def written_out(task, size, labels, decisions, loss):
    labels, decisions = np.array(list(labels)), np.array(list(decisions))
    table = np.array([[loss(decision, label) for decision in decisions] for label in labels], float)
    return Case(task, size, labels, decisions, table)


def ordinal(task, levels, error):
    return from_table(task, [[error(decided - true) for decided in levels] for true in levels])


def ndcg(k, size):
    def gain(ranking, gains):
        return sum(gains[item] / np.log2(place + 2) for place, item in enumerate(ranking[:k]))

    def loss(ranking, gains):
        return 1 - gain(ranking, gains) / (gain(np.argsort(-gains), gains) or 1)

    labels = [np.zeros(size), *np.eye(size), *np.random.default_rng(1).integers(4, size=(8, size))]
    return written_out(tasks.NDCG(k), size, labels, itertools.permutations(range(size)), loss)


def f_beta(task, width):
    def loss(chosen, true):
        total = task.beta**2 * true.sum() + chosen.sum()
        return 1 - ((1 + task.beta**2) * (chosen @ true) / total if total else task.zero_division)

    labels = [row for row in _corners(width) if row.sum() <= (task.max_labels or width)]
    return written_out(task, task.n_scores(width), labels, _corners(width), loss)


def defer(fees, classes):
    def loss(decision, label):
        expert = decision - classes
        return (
            decision != label[0] if expert < 0 else fees[expert] + (label[1 + expert] != label[0])
        )

    size, labels = classes + len(fees), itertools.product(range(classes), repeat=1 + len(fees))
    return written_out(tasks.Defer(fees, classes), size, labels, range(size), loss)


def distances(paths, decisions):
    """Return the edges between the ends of paths, as [class, decision], by their shared nodes."""
    return np.array(
        [[len(a) + len(b) - 2 * sum(map(operator.eq, a, b)) for b in decisions] for a in paths]
    )


def uneven_paths(size, rng, classes_per_node=5):
    """Grow inner nodes, each under a random earlier one, and hang each class from any of them."""
    inner = [[]]
    for node in range(1, size // classes_per_node):
        inner.append([*inner[rng.integers(node)], f"node {node}"])
    return [[*inner[rng.integers(len(inner))], label] for label in range(size)]


def spine_paths(size, depth):
    """Hang class i from the node at depth i mod `depth` of one chain."""
    return [[*(f"node {up}" for up in range(label % depth)), label] for label in range(size)]


def hierarchy(paths, inner=()):
    return from_table(
        tasks.Hierarchy(map(list, paths), bool(inner)), distances(paths, [*paths, *inner])
    )


LabelRanking = class_in("tutorials/own-task.md", "LabelRanking")
_rankings = list(itertools.permutations(range(3)))
_rng = np.random.default_rng(0)
CASES = {
    "zero-one": from_table(tasks.ZeroOne(), 1 - np.eye(6)),
    "zero-one-binary": from_table(tasks.ZeroOne(), 1 - np.eye(2)),
    "reject-0.2": reject(0.2, 5),
    "reject-0.5": reject(0.5, 4),
    "reject-0.78": reject(0.78, 7),
    "reject-useless": reject(0.9, 3),
    "matrix-wide": matrix(_rng.uniform(-20, 50, (4, 9))),
    "matrix-tall": matrix(_rng.random((7, 3))),
    # Its optimal mixture is not unique at tied scores, so one mixture does not show the Hessian.
    "matrix-hamming": matrix((_corners(3)[:, None] != _corners(3)).sum(axis=-1)),
    "top-3": written_out(
        tasks.TopK(3), 6, range(6), itertools.combinations(range(6), 3), lambda t, y: y not in t
    ),
    "ordinal-absolute": ordinal(tasks.Ordinal(), range(7), abs),
    "ordinal-squared": ordinal(
        tasks.Ordinal("squared", [1, 2, 4, 8, 9]), [1, 2, 4, 8, 9], np.square
    ),
    "ordinal-quantile": ordinal(
        tasks.Ordinal("quantile", [0, 1, 5, 6], 0.8), [0, 1, 5, 6], lambda e: max(0.2 * e, -0.8 * e)
    ),
    # Each letter is a node. "f" is a class and an ancestor, and "i" an only child.
    "hierarchy": hierarchy(["ab", "ac", "ade", "adk", "f", "fg", "hij"]),
    "hierarchy-back-off": hierarchy(["ab", "ac", "ade", "adk", "fg", "fh"], ["a", "ad", "f", ""]),
    "hamming": written_out(
        tasks.Hamming(1, 3),
        3,
        _corners(3),
        _corners(3),
        lambda t, y: np.mean((t > y) + 3 * (t < y)),
    ),
    "hamming-by-label": written_out(
        tasks.Hamming([1, 2, 0.5], [9, 1, 0.5]),
        3,
        _corners(3),
        _corners(3),
        lambda t, y: np.mean([1, 2, 0.5] * (t > y) + [9, 1, 0.5] * (t < y)),
    ),
    "precision-2": written_out(
        tasks.PrecisionAtK(2),
        4,
        _corners(4),
        [t for t in _corners(4) if t.sum() == 2],
        lambda t, y: 1 - t @ y / 2,
    ),
    "ndcg": ndcg(None, 4),
    "ndcg-2": ndcg(2, 5),
    "f1": f_beta(tasks.FBeta(), 2),
    "f2-capped": f_beta(tasks.FBeta(2, 0.5, max_labels=2), 3),
    "defer": defer([0, 0.15], 3),
    "own-label-ranking": written_out(
        LabelRanking(), 9, _rankings, _rankings, lambda t, y: np.mean(t != y)
    ),
}

# One case for each kind of task that is built in.
KINDS = ["zero-one", "reject-0.78", "matrix-wide", "top-3", "ordinal-squared", "hierarchy-back-off"]
KINDS += ["hamming-by-label", "precision-2", "ndcg-2", "f1", "defer"]
CLASS_CASES = [name for name in CASES if isinstance(CASES[name].task, tasks.SingleLabelTask)]


@contextmanager
def kernels_only():
    """Fail if the array code evaluates a row, as it does when a kernel declines."""
    with mock.patch.object(Problem, "conjugate", side_effect=AssertionError("no kernel ran")):
        yield


def rng_for(*names):
    return np.random.default_rng(zlib.crc32(repr(names).encode()))


def draw_scores(rng, size, ties=True):
    """Return rows at four scales. With `ties`, some are whole numbers and the first is all 0."""
    scores = rng.normal(size=(ROWS, size)) * rng.choice([0.1, 1, 3, 10], (ROWS, 1))
    if ties:
        scores[::4] = scores[::4].round()
        scores[0] = 0
    return scores


class TorchFrontEnd(ConvFY):
    """Values and derivatives come from `ConvFYLoss` and autograd."""

    def _module(self):
        kernel = "auto" if self.kernels else "array"
        options = {"strength": self.strength, "entropy": self.entropy, "kernel": kernel}
        return ConvFYLoss(self.task, reduction="none", dim=-1, **options)

    def __call__(self, scores, labels):
        return self._module()(scores, labels)

    def value_and_grad(self, scores, labels, costs=None):
        value = self._module()(scores.requires_grad_(), labels, costs)
        return value.detach(), torch.autograd.grad(value.sum(), scores)[0]

    def hvp(self, scores, vector):
        mean = self._module().predict_proba(scores.requires_grad_())
        return torch.autograd.grad(mean, scores, vector)[0]

    def predict(self, scores):
        return self._module().predict(scores)


class JaxFrontEnd(ConvFY):
    """Values and derivatives come from `conv_fy_loss` and JAX's transforms."""

    def __call__(self, scores, labels, costs=None):
        options = {"strength": self.strength, "entropy": self.entropy, "costs": costs}
        return jax_loss(scores, labels, self.task, **options)

    def value_and_grad(self, scores, labels, costs=None):
        value, back = jax.vjp(lambda s: self(s, labels, costs), scores)
        return value, back(jnp.ones_like(value))[0]

    def hvp(self, scores, vector):
        return jax.jvp(self.predict_proba, (scores,), (vector,))[1]


class Runner:
    """A `ConvFY` on one back end, called with NumPy arrays."""

    def __init__(self, backend, task=None, strength=1.0, entropy="shannon"):
        kind = {"torch-autograd": TorchFrontEnd, "jax-autodiff": JaxFrontEnd}.get(
            backend.removesuffix("-kernel"), ConvFY
        )
        self.loss = kind(task, strength, entropy, kernels=backend.endswith("kernel"))
        self.convert = {"torch": torch.as_tensor, "jax": jnp.asarray}.get(
            backend.partition("-")[0], np.asarray
        )

    def __call__(self, *arrays, **options):
        return self.__getattr__("__call__")(*arrays, **options)

    def __getattr__(self, name):
        def call(*arrays, **options):
            arrays = [self.convert(np.array(array)) for array in arrays]
            result = getattr(self.loss, name)(*arrays, **options)
            parts = result if isinstance(result, tuple) else (result,)
            assert all(isinstance(part, type(arrays[0]) | np.generic) for part in parts)
            parts = [np.asarray(part) for part in parts]
            if not isinstance(result, tuple):
                return parts[0]
            return type(result)(*parts) if hasattr(result, "_fields") else tuple(parts)

        return call


BACKENDS = ["numpy-kernel", "numpy", "torch-kernel", "torch", "jax-kernel", "jax"]
FRONT_ENDS = ["torch-autograd-kernel", "torch-autograd", "jax-autodiff"]
