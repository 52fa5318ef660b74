"""Domains: the sets in which label encodings and their means live."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from convfy.arrays import dot
from convfy.backends import Array, namespace
from convfy.entropies import Entropy

__all__ = ["Domain", "Simplex"]

# Admits probabilities that were rounded to two decimals or to bfloat16, but not counts or logits.
_SUM_TOLERANCE = 0.011


class Domain(ABC):
    """A convex set, and what an entropy means on it. Coordinates are on the last axis."""

    rule: str
    """What `contains` asks of a row, for error messages."""

    @abstractmethod
    def contains(self, mean: Array) -> Array:
        """Tell for each row whether it lies in the domain, up to rounding."""

    @abstractmethod
    def rounded_in(self, mean: Array) -> Array:
        """Remove the rounding error that `contains` allows."""

    @abstractmethod
    def origin(self, scores: Array) -> Array:
        """Return the shift of each row that changes no loss and best keeps its precision.

        A row has no loss if a score less this shift is NaN or +inf.
        """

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

    def rounded_in(self, mean: Array) -> Array:
        return mean / namespace(mean).sum(mean, axis=-1, keepdims=True)

    def origin(self, scores: Array) -> Array:
        return namespace(scores).max(scores, axis=-1, keepdims=True)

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
        total = xp.sum(curvature, axis=-1)
        average = dot(curvature, vector) / xp.where(total > 0, total, 1.0)
        return curvature * (vector - average[..., None])
