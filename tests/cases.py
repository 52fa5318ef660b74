"""The tasks, back ends and seeded inputs that the law suite runs over."""

import itertools
import zlib
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import torch

from convfy import ConvFY, tasks
from convfy.jax import conv_fy_loss as jax_loss
from convfy.torch import ConvFYLoss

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
        """Return the place of each decision in `self.decisions`."""
        width = self.decisions[0].size
        place = {tuple(np.ravel(d)): index for index, d in enumerate(self.decisions)}
        found = [place[tuple(d)] for d in decisions.reshape(-1, width)]
        return np.reshape(found, decisions.shape[: decisions.ndim - self.decisions.ndim + 1])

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
}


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

    def _value_and_grad(self, scores, labels, with_grad):
        value = self._module()(scores.requires_grad_(), labels)
        return value.detach(), torch.autograd.grad(value.sum(), scores)[0]

    def hvp(self, scores, vector):
        mean = self._module().predict_proba(scores.requires_grad_())
        return torch.autograd.grad(mean, scores, vector)[0]

    def predict(self, scores):
        return self._module().predict(scores)


class JaxFrontEnd(ConvFY):
    """Values and derivatives come from `conv_fy_loss` and JAX's transforms."""

    def _value_and_grad(self, scores, labels, with_grad):
        options = {"strength": self.strength, "entropy": self.entropy}
        value, back = jax.vjp(lambda s: jax_loss(s, labels, self.task, **options), scores)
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

    def __call__(self, *arrays):
        return self.__getattr__("__call__")(*arrays)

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


BACKENDS = ["numpy-kernel", "numpy", "torch-kernel", "torch", "jax"]
FRONT_ENDS = ["torch-autograd-kernel", "torch-autograd", "jax-autodiff"]
