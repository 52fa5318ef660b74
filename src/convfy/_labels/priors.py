"""`class_prior`: the classes' shares in the population, where the rows were resampled."""

from typing import Any

import numpy as np

from convfy._labels.names import shown

# Shares are often written with two decimals.
_SUM_TOLERANCE = 0.02


def read_prior(class_prior: Any, classes: np.ndarray) -> np.ndarray:
    """Return the share of each of `classes`, from shares by name or in sorted order."""
    if hasattr(class_prior, "items"):
        by_name = dict(class_prior.items())
        if set(by_name) != set(classes.tolist()):
            raise ValueError(
                f"class_prior names {list(by_name)!r:.200}, but the classes are {shown(classes)}"
            )
        class_prior = [by_name[name] for name in np.sort(classes).tolist()]
    prior = np.asarray(class_prior, np.float64)
    if prior.shape != classes.shape:
        raise ValueError(
            f"class_prior needs a share for each of the classes {shown(np.sort(classes))}, got "
            f"{prior.tolist()!r:.200}"
        )
    if not (prior > 0).all() or abs(prior.sum() - 1) > _SUM_TOLERANCE:
        raise ValueError(f"class_prior must be above 0 and sum to 1, got {prior.tolist()!r:.200}")
    return np.asarray(prior[np.argsort(np.argsort(classes))] / prior.sum())


def weights_for_prior(prior: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Scale each class's weights to its share of `prior`, and keep their total."""
    totals = np.bincount(labels, weights, len(prior))
    scaled = weights * (prior / np.where(totals > 0, totals, 1))[labels]
    return np.asarray(scaled * (weights.sum() / scaled.sum()))
