"""Entropies: the strongly convex functions from which a loss takes its smoothness."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from convfy._arrays import at_least, at_most, backend_of, cast, namespace, row_sum, widen
from convfy._arrays.roots import bisect, bisection_steps, projection_threshold, raise_until_fixed
from convfy._arrays.types import Array
from convfy._serialization import register

__all__ = ["Entropy", "Shannon", "Squared", "Tsallis"]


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

    def threshold(self, scores: Array, mass: Array | float) -> Array:
        """Return the number to subtract from each row for its probabilities to sum to `mass`.

        Each row's largest score is 0. The last axis is kept, with length 1.
        """
        xp = namespace(scores)
        mass = xp.zeros_like(scores[..., :1]) + mass

        def shortfall(threshold: Array) -> Array:
            return mass - row_sum(self.probability(scores - threshold))

        # The top score has at most all the mass, and at least an equal share.
        ends = -self.slope(mass), -self.slope(mass / scores.shape[-1])
        low, high, share = bisect(shortfall, *ends, bisection_steps(scores))
        return low + share * (high - low)

    def normalize(self, scores: Array) -> tuple[Array, Array]:
        """Maximise <scores, mean> less the entropy over the simplex; return (maximum, mean).

        Each row's largest score is 0.
        """
        mean = self.probability(scores - self.threshold(scores, 1.0))
        gains = namespace(mean).where(mean == 0, 0.0, scores) * mean - self.term(mean)
        return row_sum(gains)[..., 0], mean

    def odds(self, scores: Array) -> Array:
        """Return a positive multiple of each row's mean, for scores as in `normalize`."""
        return self.normalize(scores)[1]

    # On the cube each coordinate is a simplex of two classes, with the scores (score, 0).

    def binary_term(self, probability: Array) -> Array:
        """Return each coordinate's part of the entropy on the cube."""
        return self.term(probability) + self.term(1 - probability)

    def binary_slope(self, probability: Array) -> Array:
        """Return the derivative of `binary_term`."""
        return self.slope(probability) - self.slope(1 - probability)

    def binary_curvature(self, probability: Array) -> Array:
        """Return the derivative of the probability in the score, on the cube."""
        present, absent = self.curvature(probability), self.curvature(1 - probability)
        return present * absent / (present + absent)

    def binary_normalize(self, scores: Array) -> tuple[Array, Array]:
        """Do what `normalize` does, for each coordinate of the cube."""
        pairs = namespace(scores).stack([at_most(scores, 0.0), at_most(-scores, 0.0)], axis=-1)
        value, mean = self.normalize(pairs)
        return value + at_least(scores, 0.0), mean[..., 0]


@register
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

    def threshold(self, scores: Array, mass: Array | float) -> Array:
        xp = namespace(scores)
        return xp.log(row_sum(xp.exp(scores)) / mass)

    def odds(self, scores: Array) -> Array:
        return self.probability(scores)

    def normalize(self, scores: Array) -> tuple[Array, Array]:
        xp, odds = namespace(scores), self.odds(scores)
        total = row_sum(odds)
        return xp.log(total[..., 0]), odds / total

    def binary_normalize(self, scores: Array) -> tuple[Array, Array]:
        xp = namespace(scores)
        odds = xp.exp(-xp.abs(scores))
        return at_least(scores, 0.0) + xp.log1p(odds), xp.where(scores < 0, odds, 1.0) / (1 + odds)


@register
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

    def threshold(self, scores: Array, mass: Array | float) -> Array:
        return projection_threshold(scores, mass)

    def normalize(self, scores: Array) -> tuple[Array, Array]:
        # Each class of the support gets the threshold's rounding in full, and thousands add up.
        value, mean = super().normalize(widen(scores))
        return cast(value, scores.dtype), cast(mean, scores.dtype)

    # On the cube this is half the squared norm too, which gives clipping.

    def binary_term(self, probability: Array) -> Array:
        return self.term(probability)

    def binary_slope(self, probability: Array) -> Array:
        return probability

    def binary_curvature(self, probability: Array) -> Array:
        return self.curvature(probability) * cast(probability < 1, probability.dtype)

    def binary_normalize(self, scores: Array) -> tuple[Array, Array]:
        mean = at_most(at_least(scores, 0.0), 1.0)
        return mean * (at_least(scores, 0.0) - mean / 2), mean


@register
@dataclass(frozen=True)
class Tsallis(Entropy):
    """Tsallis's entropy of order 1.5, which gives 1.5-entmax: less sparse than `Squared`."""

    def term(self, probability: Array) -> Array:
        return probability * _root(probability) / 0.75

    def slope(self, probability: Array) -> Array:
        return 2 * _root(probability)

    def probability(self, slope: Array) -> Array:
        return (at_least(slope, 0.0) / 2) ** 2

    def curvature(self, probability: Array) -> Array:
        return _root(probability)

    def threshold(self, scores: Array, mass: Array | float) -> Array:
        backend = backend_of(scores)
        if not backend.can_stop_early(scores):
            return super().threshold(scores, mass)
        xp = backend.xp
        radius = 2 * xp.sqrt(xp.zeros_like(scores[..., :1]) + mass)

        # The excess over the threshold must have the norm `radius`. That norm is convex in the
        # threshold, so Newton's steps stay below the root.
        def newton_step(scores: Array, threshold: Array) -> Array:
            excess = at_least(scores - threshold, 0.0)
            norm = xp.sqrt(row_sum(excess * excess))
            total = row_sum(excess)
            return threshold + (norm - radius) * norm / xp.where(total > 0, total, 1.0)

        return raise_until_fixed(newton_step, scores, -radius)


def _root(values: Array) -> Array:
    """Return the square root, without the infinite derivative that it has at 0."""
    xp, is_zero = namespace(values), values <= 0
    return xp.where(is_zero, 0.0, xp.sqrt(xp.where(is_zero, 1.0, values)))


_BY_NAME = {"shannon": Shannon(), "squared": Squared(), "tsallis": Tsallis()}


def as_entropy(entropy: "str | Entropy") -> Entropy:
    """Look up an entropy by name; pass an `Entropy` through."""
    if isinstance(entropy, Entropy):
        return entropy
    if isinstance(entropy, str) and entropy in _BY_NAME:
        return _BY_NAME[entropy]
    names = ", ".join(map(repr, _BY_NAME))
    raise ValueError(f"entropy must be {names} or an Entropy, got {entropy!r}")
