"""Entropies: the strongly convex functions from which a loss takes its smoothness."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from convfy.arrays import at_least, cast, dot_with_scores, positions
from convfy.backends import Array, namespace

__all__ = ["Entropy", "Shannon", "Squared"]


class Entropy(ABC):
    """A convex function that is a sum of one term for each probability.

    Following the paper, this is the negative of entropy in the everyday sense. Every method takes
    NumPy, torch or JAX arrays.
    """

    @abstractmethod
    def term(self, probability: Array) -> Array:
        """Return each probability's part of the sum."""

    @abstractmethod
    def slope(self, probability: Array) -> Array:
        """Return the derivative of `term`, up to a constant."""

    @abstractmethod
    def probability(self, slope: Array) -> Array:
        """Invert `slope`, giving 0 below its range."""

    @abstractmethod
    def curvature(self, probability: Array) -> Array:
        """Return the derivative of `probability`, as a function of its result."""

    @abstractmethod
    def threshold(self, scores: Array, mass: Array) -> Array:
        """Return the number to subtract from each row for its probabilities to sum to `mass`.

        Each row's largest score is 0. The last axis is kept, with length 1.
        """

    def normalize(self, scores: Array) -> tuple[Array, Array]:
        """Maximise <scores, mean> less the entropy over the simplex; return (maximum, mean).

        Each row's largest score is 0.
        """
        mean = self.probability(scores - self.threshold(scores, 1.0))
        return dot_with_scores(scores, mean) - namespace(mean).sum(self.term(mean), axis=-1), mean


@dataclass(frozen=True)
class Shannon(Entropy):
    """The sum of p log p, which gives softmax and, at strength 0, cross-entropy."""

    def term(self, probability: Array) -> Array:
        xp = namespace(probability)
        return probability * xp.log(xp.where(probability > 0, probability, 1.0))

    def slope(self, probability: Array) -> Array:
        return namespace(probability).log(probability)

    def probability(self, slope: Array) -> Array:
        return namespace(slope).exp(slope)

    def curvature(self, probability: Array) -> Array:
        return probability

    def threshold(self, scores: Array, mass: Array) -> Array:
        xp = namespace(scores)
        return xp.log(xp.sum(xp.exp(scores), axis=-1, keepdims=True) / mass)

    def normalize(self, scores: Array) -> tuple[Array, Array]:
        xp = namespace(scores)
        odds = xp.exp(scores)
        total = xp.sum(odds, axis=-1)
        return xp.log(total), odds / total[..., None]


@dataclass(frozen=True)
class Squared(Entropy):
    """Half the squared norm, which gives sparsemax: probabilities that can be exactly 0."""

    def term(self, probability: Array) -> Array:
        return probability * probability / 2

    def slope(self, probability: Array) -> Array:
        return probability

    def probability(self, slope: Array) -> Array:
        return at_least(slope, 0.0)

    def curvature(self, probability: Array) -> Array:
        return cast(probability > 0, probability.dtype) + 0 * probability  # NaN stays NaN

    def threshold(self, scores: Array, mass: Array) -> Array:
        # Any set of scores gives a lower bound, and the top scores above the threshold attain it.
        xp = namespace(scores)
        sums = xp.cumulative_sum(-xp.sort(-scores, axis=-1, stable=False), axis=-1)
        counts = cast(positions(scores.shape[-1], scores) + 1, scores.dtype)
        return xp.max((sums - mass) / counts, axis=-1, keepdims=True)


_BY_NAME = {"shannon": Shannon(), "squared": Squared()}


def as_entropy(entropy: "str | Entropy") -> Entropy:
    """Look up an entropy by name; pass an `Entropy` through."""
    if isinstance(entropy, Entropy):
        return entropy
    if isinstance(entropy, str) and entropy in _BY_NAME:
        return _BY_NAME[entropy]
    names = ", ".join(map(repr, _BY_NAME))
    raise ValueError(f"entropy must be {names} or an Entropy, got {entropy!r}")
