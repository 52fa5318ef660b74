"""Correcting a model's probabilities p on held-out labels, by maximum likelihood:

    softmax(log(p + floor) / temperature + biases)

The biases undo class weights and resampling. The temperature undoes too much or too little
confidence, and the floor stands in for the exact zeros of trees and neighbours. This is
bias-corrected temperature scaling (Alexandari et al.), with a ridge. Each part is kept only if a
likelihood-ratio test shows a clear need for it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import optimize, special

from convfy._arrays import namespace
from convfy._arrays.types import SameArray
from convfy.domains import Simplex
from convfy.entropies import Shannon
from convfy.metrics._held_out import HeldOut, effective_count

# How often a part is kept for a model that does not need it.
_FALSE_ALARMS = 0.001
# No label counts as less likely than this, so that the likelihood is finite.
_LEAST_FLOOR = 1e-15
_MAX_TEMPERATURE = 20.0
# A class that should have this many rows and has none was left out, and not by chance.
_MISSED_ROWS = 7
# Shares that are off by this part of themselves add about 1% to a decision's cost.
_TOLERATED_SHIFT = 0.15
# Forests and boosted trees make under this part of the errors they claim on their training rows.
_MEMORISED_ERRORS = 0.3


class Correction(NamedTuple):
    """The numbers of the formula above."""

    biases: np.ndarray
    temperature: float = 1.0
    floor: float = 0.0

    def applied(self, probabilities: SameArray) -> SameArray:
        with np.errstate(divide="ignore"):
            logs = namespace(probabilities).log(probabilities + self.floor)
        return Simplex().conjugate(Shannon(), logs / self.temperature + self.biases)[1]


class LabelCorrections(NamedTuple):
    """For label sets: each label's correction or None, as that of a problem of two classes."""

    corrections: list[Correction | None]

    @classmethod
    def of(cls, fit: Callable[[HeldOut], Any], rows: HeldOut) -> Self | None:
        corrections = []
        for chances, labels in zip(rows.probabilities.T, rows.labels.T, strict=True):
            one = HeldOut(_both_classes(chances), labels.astype(int), rows.weights)[labels >= 0]
            corrections.append(fit(one) if len(one) else None)
        return cls(corrections) if any(corrections) else None

    def applied(self, probabilities: SameArray) -> SameArray:
        columns = [probabilities[..., label] for label in range(len(self.corrections))]
        corrected = [
            column if correction is None else correction.applied(_both_classes(column))[..., 1]
            for column, correction in zip(columns, self.corrections, strict=True)
        ]
        return namespace(probabilities).stack(corrected, axis=-1)


def _both_classes(chances: SameArray) -> SameArray:
    return namespace(chances).stack([1 - chances, chances], axis=-1)


def fit_correction(rows: HeldOut, may_sharpen: bool = True) -> Correction | LabelCorrections | None:
    """Return the correction that the labels clearly call for, or None.

    Any model looks too unsure on its own training rows. If these may be such rows, pass
    `may_sharpen=False`, which keeps the temperature from falling under 1.
    """
    if rows.has_label_sets:
        return LabelCorrections.of(partial(fit_correction, may_sharpen=may_sharpen), rows)
    fit = _Fit(rows)
    temperatures = (1 / _MAX_TEMPERATURE if may_sharpen else 1.0, _MAX_TEMPERATURE)
    gain, both = fit.run(True, temperatures)
    if gain <= _chance_gain(min(fit.free_biases, 2)):
        return None
    options = [(0.0, None), (gain - _chance_gain(fit.free_biases + 2), both)]
    for freedom, arguments in ((fit.free_biases, (True, None)), (2, (False, temperatures))):
        gain, correction = fit.run(*arguments)
        options.append((gain - _chance_gain(freedom), correction))
    return max(options, key=lambda option: option[0])[1]


def shares_differ(rows: HeldOut) -> bool:
    """Tell whether some class's mean probability is clearly and materially off its share."""
    weights = rows.weights[:, None] * (rows.labels >= 0 if rows.has_label_sets else 1)
    truths, chances = rows.indicators, rows.probabilities
    observed, expected = (weights * truths).sum(axis=0), (weights * chances).sum(axis=0)
    excess = abs(observed - expected) - _TOLERATED_SHIFT * np.minimum(observed, expected)
    # The residuals show the larger variance of a model that is too sure.
    variances = np.maximum(
        (weights**2 * chances * (1 - chances)).sum(axis=0),
        ((weights * (truths - chances)) ** 2).sum(axis=0),
    )
    return bool((excess > -special.ndtri(_FALSE_ALARMS / rows.size) * np.sqrt(variances)).any())


def looks_memorised(rows: HeldOut) -> bool:
    """Tell whether the model is right far more often than it claims, as on its own training rows.

    Such rows show nothing of how it treats new ones.
    """
    if rows.has_label_sets:
        return False
    errors = rows.weights @ (rows.probabilities.argmax(axis=1) != rows.labels)
    claimed = rows.weights @ (1 - rows.probabilities.max(axis=1))
    of_one_guess = rows.weights.sum() - np.bincount(rows.labels, rows.weights).max()
    return bool(errors <= _MEMORISED_ERRORS * min(claimed, of_one_guess))


def fit_biases(rows: HeldOut) -> Correction | LabelCorrections | None:
    """Return a correction by biases alone if `shares_differ`, and otherwise None."""
    if rows.has_label_sets:
        return LabelCorrections.of(fit_biases, rows)
    return _Fit(rows).run(True, None)[1] if shares_differ(rows) else None


def _chance_gain(degrees_of_freedom: float) -> float:
    return float(special.chdtri(max(degrees_of_freedom, 1), _FALSE_ALARMS) / 2)


class _Fit:
    """The log loss, plus half the squares of the biases and of the temperature's logarithm.

    A point is (log temperature, log floor, biases...).
    """

    def __init__(self, rows: HeldOut) -> None:
        # Scaled so that their unit does not matter, and the loss counts rows.
        self.weights = rows.weights * effective_count(rows.weights) / rows.weights.sum()
        observed = np.bincount(rows.labels, self.weights, rows.size)
        expected = self.weights @ rows.probabilities
        self.is_fitted = (observed > 0) | (expected < _MISSED_ROWS)
        self.labels = (np.cumsum(self.is_fitted) - 1)[rows.labels]
        self.probabilities = rows.probabilities[:, self.is_fitted].astype(np.float32, order="C")
        curvatures = (observed * (1 - observed / observed.sum()))[self.is_fitted]
        # The ridge holds the bias of a rare class, which so counts as only a part of a parameter.
        self.free_biases = float((curvatures / (curvatures + 1)).sum() - 1)
        # In these units the loss has about the same curvature in each parameter.
        self.units = np.sqrt(np.r_[curvatures.sum() + 1, 1, curvatures + 1])
        self.uncorrected = np.r_[0, np.log(_LEAST_FLOOR), np.zeros(len(curvatures))]

    def run(
        self, has_biases: bool, temperatures: tuple[float, float] | None
    ) -> tuple[float, Correction]:
        """Return the gain in log likelihood, and the best correction of this kind."""
        start, low, high = (self.uncorrected.copy() for _ in range(3))
        if has_biases:
            low[2:], high[2:] = -np.inf, np.inf
        if temperatures:
            (low[0], high[0]), high[1] = np.log(temperatures), 0
            start[1] = np.log(0.01 / len(self.is_fitted))
        found = optimize.minimize(
            self._loss,
            start * self.units,
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(low * self.units, high * self.units),
            options={"gtol": 0.02, "ftol": 1e-7, "maxfun": 60},
        )
        point = found.x / self.units
        # A class that was left out is taken to be as overrated as any.
        biases = np.full(len(self.is_fitted), point[2:].min())
        biases[self.is_fitted] = point[2:]
        shape = np.exp(point[:2]).tolist() if temperatures else ()
        return self._loss(self.uncorrected * self.units)[0] - found.fun, Correction(biases, *shape)

    def _loss(self, scaled: np.ndarray) -> tuple[float, np.ndarray]:
        point, cells = scaled / self.units, (np.arange(len(self.labels)), self.labels)
        temperature, floor = np.exp(point[:2]).tolist()
        floored = self.probabilities + floor
        logs = np.log(floored) / temperature
        logits = logs + point[2:].astype(np.float32)
        logits -= logits.max(axis=1, keepdims=True)
        residuals = np.exp(logits)
        totals = residuals.sum(axis=1)
        loss = self.weights @ (np.log(totals) - logits[cells])
        residuals *= (self.weights / totals).astype(np.float32)[:, None]
        residuals[cells] -= self.weights
        by_temperature = -np.einsum("ij,ij->i", residuals, logs).sum(dtype=float)
        by_floor = (residuals / floored).sum(dtype=float) * floor / temperature
        gradient = np.r_[by_temperature, by_floor, residuals.sum(axis=0, dtype=float)]
        ridged = np.r_[point[0], 0, point[2:]]
        return loss + ridged @ ridged / 2, (gradient + ridged) / self.units
