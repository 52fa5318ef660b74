"""What fitted models do on held-out rows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from sklearn.calibration import calibration_curve
from sklearn.utils.validation import check_array, check_consistent_length

from convfy.compare import Comparison
from convfy.plots._canvas import panels
from convfy.tasks._single_label import read_indices


def loss_against_strength(comparison: Comparison) -> Figure:
    """Plot the task's loss at each strength that `compare` tried, for each fold and on average."""
    figure, axes = panels()
    places = np.arange(len(comparison.strengths))
    folds = axes.plot(places, comparison.validation.T, color="0.75", linewidth=1)
    (mean,) = axes.plot(places, comparison.validation.mean(axis=0), "o-", linewidth=2)
    axes.legend([mean, folds[0]], ["mean", "each fold"], frameon=False)
    axes.set_xticks(places, [f"{strength:g}" for strength in comparison.strengths])
    axes.set_xlabel("strength (0 is cross-entropy with the Bayes decision)")
    axes.set_ylabel("task loss while tuning")
    axes.set_title(f"{comparison.label}: {comparison.model} model", parse_math=False)
    return figure


def reliability(probabilities: Mapping[str, Any], labels: Any, *, n_bins: int = 10) -> Figure:
    """Plot how often a class is the true one against the probability that it was given.

    Every class of every row counts, since this loss often gives its top classes equal shares.

    Args:
        probabilities: for each model's name, its probabilities as (rows, classes).
        labels: each row's class, as the index of its column.
        n_bins: the number of equal steps of probability.

    >>> figure = reliability({"model": [[0.75, 0.25]] * 4}, [0, 0, 0, 1])
    >>> figure.axes[0].lines[-1].get_xydata().tolist()
    [[0.25, 0.25], [0.75, 0.75]]
    """
    _check_named("probabilities", probabilities)
    figure, axes = panels()
    axes.plot([0, 1], [0, 1], color="0.75", linewidth=1)
    for name, given in probabilities.items():
        given = check_array(given, input_name=f"the probabilities of {name}")
        check_consistent_length(given, labels)
        classes, _ = read_indices("labels", np.asarray(labels), given.shape[1])
        is_true = classes[:, None] == np.arange(given.shape[1])
        observed, stated = calibration_curve(is_true.ravel(), given.ravel(), n_bins=n_bins)
        axes.plot(stated, observed, "o-", markersize=4, label=name)
    axes.set(xlabel="probability given to a class", ylabel="share of those that are true")
    axes.legend(frameon=False)
    return figure


def rejections_against_errors(
    predictions: Mapping[str, Sequence[Any]], labels: Any, *, reject_label: Any
) -> Figure:
    """Plot the share of wrong answers against the share of rejections, both among all rows.

    Args:
        predictions: for each method's name, its predictions at each of several costs of rejection.
        labels: each row's class.
        reject_label: the prediction that rejects. It is the number of classes for `ConvFY`, and
            `decisions_[-1]` for an estimator.

    >>> at_two_costs = [[0, 1, 1, 1], [0, 2, 2, 1]]
    >>> figure = rejections_against_errors({"model": at_two_costs}, [0, 0, 1, 1], reject_label=2)
    >>> figure.axes[0].lines[0].get_xydata().tolist()
    [[0.0, 0.25], [0.5, 0.0]]
    """
    _check_named("predictions", predictions)
    labels = np.asarray(labels, object)
    figure, axes = panels()
    for name, listed in predictions.items():
        predicted = np.asarray(listed, object)
        if predicted.shape[1:] != labels.shape:
            raise ValueError(
                f"the predictions of {name} must have shape (costs, {len(labels)}), "
                f"got {predicted.shape}"
            )
        rejected = predicted == reject_label
        if not rejected.any():
            raise ValueError(f"no prediction of {name} is reject_label={reject_label!r}")
        if (answers := set(predicted[~rejected])) and not answers & set(labels):
            raise ValueError(f"no prediction of {name}, such as {answers.pop()!r}, is among labels")
        rejections, errors = rejected.mean(axis=1), (~rejected & (predicted != labels)).mean(axis=1)
        order = np.argsort(rejections, kind="stable")
        axes.plot(rejections[order], errors[order], "o-", markersize=4, label=name)
    axes.set(xlabel="share of rows rejected", ylabel="share of rows answered wrongly")
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return figure


def _check_named(argument: str, values: object) -> None:
    if not isinstance(values, Mapping):
        raise TypeError(f'{argument} must map names to them, as in {{"model": {argument}}}')
