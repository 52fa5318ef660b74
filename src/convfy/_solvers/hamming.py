"""The closed form for Hamming loss: each score moves towards that of the threshold probability."""

from typing import Any

from convfy._core.arrays import as_integers, at_most, best_first, positions, take
from convfy._core.backends import Array, namespace
from convfy._solvers.base import Solver, heaviest_first, used_columns
from convfy._solvers.ties import lead_share, nudge_for
from convfy.tasks import Hamming


class HammingSolver(Solver):
    """`search` finds (the chance that the mixture predicts each label,)."""

    @property
    def threshold(self) -> float:
        task = self.problem.task
        assert isinstance(task, Hamming)
        return task.threshold

    def centre(self, scores: Array) -> Array:
        """Return the shifted score of a label whose probability is the threshold."""
        xp = namespace(scores)
        return self.problem.entropy.binary_slope(xp.full_like(scores[:, :1], self.threshold))

    def search(self, scores: Array) -> tuple[Array, ...]:
        lead = (scores - self.centre(scores)) / self.problem.strength
        return (namespace(scores).clip(lead + (1 - self.threshold), 0.0, 1.0),)

    def shift(self, scores: Array, found: Any) -> tuple[Array, Array]:
        xp, strength = namespace(scores), self.problem.strength
        down, up = strength * self.threshold, strength * (1 - self.threshold)
        shifted = xp.maximum(scores - down, xp.minimum(scores + up, self.centre(scores)))
        return shifted, down * xp.sum(found[0], axis=-1)

    def heaviest(self, scores: Array, found: Any) -> Array:
        return as_integers(found[0] > 0.5)

    def doubt(self, found: Any) -> Array:
        """Return the chance that the mixture departs from the heaviest decision in each label."""
        return namespace(found[0]).minimum(found[0], 1 - found[0])

    def heaviest_weight(self, scores: Array, found: Any) -> Array:
        return 1 - namespace(scores).max(self.doubt(found), axis=-1)

    def draw(self, scores: Array, found: Any, draws: Array) -> Array:
        return as_integers((found[0] > 0.5) != (self.doubt(found) > draws))

    def break_ties(self, scores: Array, found: Any, mean: Array) -> Array:
        xp, doubt = namespace(scores), self.doubt(found)
        lead = nudge_for(scores) * self.threshold * lead_share(1 - doubt, doubt)
        above = xp.maximum(mean, at_most(self.threshold + lead, 1.0))
        return xp.where(found[0] > 0.5, above, xp.minimum(mean, self.threshold - lead))

    def support(self, scores: Array, found: Any) -> tuple[Array, Array]:
        # Slot i flips the i least certain labels of the heaviest decision.
        xp, (chances,), doubt = namespace(scores), found, self.doubt(found)
        order, slots = best_first(doubt), used_columns(doubt > 0) + 1
        ones = xp.ones_like(doubt[:, :1])
        edges = xp.concat([ones, take(doubt, order), 0 * ones], axis=-1)
        weights = edges[:, :slots] - edges[:, 1 : slots + 1]
        flips = xp.argsort(order, axis=-1)[:, None] < positions(slots, scores)[:, None]
        decisions = as_integers((chances > 0.5)[:, None] != flips)
        return heaviest_first(decisions, weights, best_first(weights))

    def mixture_risk(self, scores: Array, found: Any, mean: Array) -> Array:
        return self.problem.task.risk(found[0], mean)  # the risk is linear in the decision

    def face(self, scores: Array, found: Any, mean: Array) -> tuple[Array, ...]:
        return ((found[0] > 0) & (found[0] < 1),)

    def face_hvp(self, face: Any, mean: Array, vector: Array) -> Array:
        return self.problem.base_hvp(mean, namespace(mean).where(face[0], 0.0, vector))
