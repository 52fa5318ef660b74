"""Hamming loss, in closed form by soft thresholding. Each label is a problem of its own:

    min over a weight from 0 to 1 of
        base(score + strength * (1 - threshold - weight)) + strength * threshold * weight

The weight is the probability that the mixture predicts the label, and the threshold the probability
from which that pays. The score moves towards the one that gives the threshold, and stops there. A
label's strength is the loss's times its relative cost.
"""

from convfy._arrays import argsort_descending, as_integers, at_most, namespace, take
from convfy._arrays.types import Array
from convfy._problem import Problem
from convfy._solvers.base import Solver, Weights, listed_mixture, used_columns
from convfy._solvers.ties import margin_share, nudge_for
from convfy.tasks import Hamming


class HammingSolver(Solver):
    problem: Problem[Hamming]

    def by_label(self, scores: Array) -> tuple[Array, Array, Array]:
        """Return each label's threshold, the shifted score that gives it, and its strength."""
        _, _, threshold, relative_cost = self.problem.task._label_costs(scores)
        centre = self.problem.entropy.binary_slope(
            namespace(scores).zeros_like(scores[:, :1]) + threshold
        )
        return threshold, centre, self.problem.strength * relative_cost

    def search(self, scores: Array) -> Weights:
        threshold, centre, strength = self.by_label(scores)
        chances = (scores - centre) / strength + (1 - threshold)
        return Weights(namespace(scores).clip(chances, 0.0, 1.0))

    def shift(self, scores: Array, found: Weights) -> tuple[Array, Array | float]:
        xp, (threshold, centre, strength) = namespace(scores), self.by_label(scores)
        down, up = strength * threshold, strength * (1 - threshold)
        shifted = xp.maximum(scores - down, xp.minimum(scores + up, centre))
        return shifted, xp.sum(down * found.weights, axis=-1)

    def heaviest(self, scores: Array, found: Weights) -> Array:
        return as_integers(found.weights > 0.5)

    def flip_chances(self, found: Weights) -> Array:
        """Return the chance that the mixture departs from the heaviest decision in each label."""
        return namespace(found.weights).minimum(found.weights, 1 - found.weights)

    def heaviest_weight(self, scores: Array, found: Weights) -> Array:
        return 1 - namespace(scores).max(self.flip_chances(found), axis=-1)

    def draw(self, scores: Array, found: Weights, draws: Array) -> Array:
        return as_integers((found.weights > 0.5) != (self.flip_chances(found) > draws))

    def break_ties(self, scores: Array, found: Weights, mean: Array) -> Array:
        xp = namespace(scores)
        flip_chances = self.flip_chances(found)
        threshold = self.by_label(scores)[0]
        lead = nudge_for(scores) * threshold * margin_share(1 - flip_chances, flip_chances)
        above = xp.maximum(mean, at_most(threshold + lead, 1.0))
        return xp.where(found.weights > 0.5, above, xp.minimum(mean, threshold - lead))

    def support(self, scores: Array, found: Weights) -> tuple[Array, Array]:
        # Slot i flips the i least certain labels of the heaviest decision.
        xp, (chances,), flip_chances = namespace(scores), found, self.flip_chances(found)
        order, slots = argsort_descending(flip_chances), used_columns(flip_chances > 0) + 1
        ones = xp.ones_like(flip_chances[:, :1])
        edges = xp.concat([ones, take(flip_chances, order), 0 * ones], axis=-1)
        weights = edges[:, :slots] - edges[:, 1 : slots + 1]
        counts, weights = listed_mixture(weights, argsort_descending(weights))
        flips = xp.argsort(order, axis=-1)[:, None] < counts[:, :, None]
        return as_integers((chances > 0.5)[:, None] != flips), weights

    def mixture_risk(self, scores: Array, found: Weights, mean: Array) -> Array:
        return self.problem.task.risk(found.weights, mean)  # the risk is linear in the decision

    def face(self, scores: Array, found: Weights, mean: Array) -> tuple[Array, ...]:
        return ((found.weights > 0) & (found.weights < 1),)

    def face_hvp(self, face: tuple[Array, ...], mean: Array, vector: Array) -> Array:
        return self.problem.base_hvp(mean, namespace(mean).where(face[0], 0.0, vector))
