"""Domains: the sets in which label encodings and their means live."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from convfy._arrays import at_most, namespace, row_max, row_sum
from convfy._arrays.types import Array
from convfy.entropies import Entropy

__all__ = ["Cube", "Domain", "Product", "Simplex"]

# Admits probabilities that were rounded to two decimals or to bfloat16, but not counts or logits.
_SUM_TOLERANCE = 0.011
# A sum of probabilities can pass 1 by a few roundings of float32.
EDGE_TOLERANCE = 1e-5


class Domain(ABC):
    """A convex set, and what an entropy means on it. Coordinates are on the last axis."""

    rule: str
    """What `contains` asks of a row, for error messages."""

    @abstractmethod
    def contains(self, mean: Array) -> Array:
        """Tell for each row whether it lies in the domain, up to rounding."""

    @abstractmethod
    def _rounded_in(self, mean: Array) -> Array:
        """Remove the rounding error that `contains` allows."""

    def _snapped(self, mean: Array, margin: float) -> Array:
        """Move the coordinates that are within `margin` of 0 or 1 there."""
        xp = namespace(mean)
        return xp.where(mean < margin, 0.0, xp.where(mean > 1 - margin, 1.0, mean))

    @abstractmethod
    def origin(self, scores: Array) -> Array:
        """Return the shift of each row that changes no loss and best keeps its precision."""

    def has_loss(self, scores: Array, origin: Array) -> Array:
        """Tell for each row whether no score less its `origin` is NaN or +inf."""
        xp = namespace(scores)
        return xp.all(scores - origin < xp.inf, axis=-1)

    @abstractmethod
    def entropy(self, entropy: Entropy, mean: Array) -> Array:
        """Return the entropy of each row."""

    @abstractmethod
    def conjugate(self, entropy: Entropy, scores: Array) -> tuple[Array, Array]:
        """Maximise <scores, mean> less the entropy over the domain; return (maximum, mean)."""

    @abstractmethod
    def scores(self, entropy: Entropy, mean: Array) -> Array:
        """Return scores for which `conjugate` gives `mean`."""

    @abstractmethod
    def hvp(self, entropy: Entropy, mean: Array, vector: Array) -> Array:
        """Multiply `vector` by the Hessian of `conjugate` at the scores that give `mean`."""


@dataclass(frozen=True)
class Simplex(Domain):
    """Probabilities over classes: the domain of one-hot labels."""

    rule = "probabilities must be non-negative and sum to 1"

    def contains(self, mean: Array) -> Array:
        xp = namespace(mean)
        return xp.all(mean >= 0, axis=-1) & (xp.abs(xp.sum(mean, axis=-1) - 1) <= _SUM_TOLERANCE)

    def _rounded_in(self, mean: Array) -> Array:
        return mean / namespace(mean).sum(mean, axis=-1, keepdims=True)

    def origin(self, scores: Array) -> Array:
        return row_max(scores)

    def has_loss(self, scores: Array, origin: Array) -> Array:
        return namespace(scores).isfinite(origin[..., 0])

    def entropy(self, entropy: Entropy, mean: Array) -> Array:
        return namespace(mean).sum(entropy.term(mean), axis=-1)

    def conjugate(self, entropy: Entropy, scores: Array) -> tuple[Array, Array]:
        origin = self.origin(scores)
        value, mean = entropy.normalize(scores - origin)
        return value + origin[..., 0], mean

    def scores(self, entropy: Entropy, mean: Array) -> Array:
        return entropy.slope(mean)

    def hvp(self, entropy: Entropy, mean: Array, vector: Array) -> Array:
        xp = namespace(mean)
        curvature = entropy.curvature(mean)
        total = row_sum(curvature)
        average = row_sum(curvature * vector) / xp.where(total > 0, total, 1.0)
        return curvature * (vector - average)


@dataclass(frozen=True)
class Cube(Domain):
    """Numbers from 0 to 1 that need not sum to 1: the domain of label sets and of gains."""

    rule = "each entry must be from 0 to 1"

    def contains(self, mean: Array) -> Array:
        return namespace(mean).all((mean >= 0) & (mean <= 1 + EDGE_TOLERANCE), axis=-1)

    def _rounded_in(self, mean: Array) -> Array:
        return at_most(mean, 1.0)

    def origin(self, scores: Array) -> Array:
        return namespace(scores).zeros_like(scores[..., :1])

    def entropy(self, entropy: Entropy, mean: Array) -> Array:
        return namespace(mean).sum(entropy.binary_term(mean), axis=-1)

    def conjugate(self, entropy: Entropy, scores: Array) -> tuple[Array, Array]:
        values, mean = entropy.binary_normalize(scores)
        return namespace(scores).sum(values, axis=-1), mean

    def scores(self, entropy: Entropy, mean: Array) -> Array:
        return entropy.binary_slope(mean)

    def hvp(self, entropy: Entropy, mean: Array, vector: Array) -> Array:
        return entropy.binary_curvature(mean) * vector


@dataclass(frozen=True)
class Product(Domain):
    """`count` simplices of `width` coordinates each, then a cube of any coordinates that remain."""

    count: int
    width: int
    rule = "each simplex must hold probabilities that sum to 1, and the rest numbers from 0 to 1"

    def _split(self, array: Array) -> tuple[Array, Array]:
        edge = self.count * self.width
        blocks = array[..., :edge].reshape((*array.shape[:-1], self.count, self.width))
        return blocks, array[..., edge:]

    def _join(self, blocks: Array, rest: Array) -> Array:
        flat = blocks.reshape((*blocks.shape[:-2], self.count * self.width))
        # XLA drops the settings of host callbacks from a program that joins an empty array.
        return namespace(flat).concat([flat, rest], axis=-1) if rest.shape[-1] else flat

    def contains(self, mean: Array) -> Array:
        blocks, rest = self._split(mean)
        return namespace(mean).all(Simplex().contains(blocks), axis=-1) & Cube().contains(rest)

    def _rounded_in(self, mean: Array) -> Array:
        blocks, rest = self._split(mean)
        return self._join(Simplex()._rounded_in(blocks), Cube()._rounded_in(rest))

    def origin(self, scores: Array) -> Array:
        xp, (blocks, rest) = namespace(scores), self._split(scores)
        return self._join(
            xp.broadcast_to(Simplex().origin(blocks), blocks.shape), xp.zeros_like(rest)
        )

    def entropy(self, entropy: Entropy, mean: Array) -> Array:
        blocks, rest = self._split(mean)
        total = namespace(mean).sum(Simplex().entropy(entropy, blocks), axis=-1)
        return total + Cube().entropy(entropy, rest)

    def conjugate(self, entropy: Entropy, scores: Array) -> tuple[Array, Array]:
        blocks, rest = self._split(scores)
        values, means = Simplex().conjugate(entropy, blocks)
        value, mean = Cube().conjugate(entropy, rest)
        return namespace(scores).sum(values, axis=-1) + value, self._join(means, mean)

    def scores(self, entropy: Entropy, mean: Array) -> Array:
        blocks, rest = self._split(mean)
        return self._join(Simplex().scores(entropy, blocks), Cube().scores(entropy, rest))

    def hvp(self, entropy: Entropy, mean: Array, vector: Array) -> Array:
        (means, mean), (vectors, vector) = self._split(mean), self._split(vector)
        return self._join(Simplex().hvp(entropy, means, vectors), Cube().hvp(entropy, mean, vector))
