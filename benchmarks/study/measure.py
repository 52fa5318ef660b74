"""Running every method on one cell."""

import time
import warnings
from collections import defaultdict

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

from benchmarks.study.cells import ARGMAX, BAYES, BLEND_AT_0, CONVFY, CONVFY_ALONE
from benchmarks.study.data import load
from benchmarks.study.specialists import specialist_for
from benchmarks.study.tuners import TUNERS, inner_folds
from convfy._labels import bind
from convfy.compare._contest import argmax_decision

_BINS = 15


def measure(folder, cell):
    """Return the cell's record: for each method, its figures over all test rows."""
    torch.set_num_threads(1)
    task, splits = load(folder, cell)
    losses, stated, seconds = defaultdict(list), defaultdict(list), defaultdict(list)
    for train, test in splits:
        coding = bind(task, train.y, reject_label=int(train.y.max()) + 1)
        with threadpool_limits(1), warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)
            models = _fit(cell, coding, train, seconds)
        costs = {} if test.costs is None else {"costs": test.costs}
        for name, model in models.items():
            is_ours = name in (BAYES, BLEND_AT_0, CONVFY_ALONE, CONVFY)
            predicted = model.predict(test.X, **costs) if is_ours else model.predict(test.X)
            losses[name].extend(coding.loss(predicted, test.y, test.costs))
            if is_ours:
                stated[name].append(model.predict_proba(test.X, **costs))
        mean = stated[BAYES][-1]
        plain = argmax_decision(coding.task, mean) if test.y.ndim == 1 else (mean > 0.5) * 1
        losses[ARGMAX].extend(coding.loss(plain, test.y, test.costs))

    labels, methods = np.concatenate([test.y for _, test in splits]), {}
    for name, rows in losses.items():
        change = np.subtract(rows, losses[BAYES])
        figures = {"loss": np.mean(rows), "error": change.std(ddof=1) / len(rows) ** 0.5}
        if name in stated:
            figures |= probability_figures(np.concatenate(stated[name]), labels)
        if name in seconds:
            figures["seconds"] = np.mean(seconds[name])
        methods[name] = {key: float(f"{value:.6g}") for key, value in figures.items()}
    return cell._asdict() | {"rows": len(labels), "methods": methods}


def _fit(cell, coding, train, seconds):
    def timed(name, fit, *arguments):
        start = time.process_time()
        fitted = fit(coding, train, inner_folds(cell.model, train), *arguments)
        seconds[name].append(time.process_time() - start)
        return fitted

    models = {}
    models[BLEND_AT_0], models[BAYES] = timed(BLEND_AT_0, TUNERS[cell.model], True)
    models[CONVFY], models[CONVFY_ALONE] = timed(CONVFY, TUNERS[cell.model], False)
    if specialist := specialist_for(cell):
        models[specialist[0]] = timed(*specialist, models[BAYES])
    return models


def probability_figures(probabilities, labels):
    """Return the log loss and the calibration error of class or label probabilities.

    The latter is the mean gap between confidence and frequency in equal bins, for each row's
    likeliest class or for every label. Classes that tie at the top share the credit.
    """
    if labels.ndim == 1:
        truth = probabilities[np.arange(len(labels)), labels]
        confidence = probabilities.max(axis=1)
        ties = np.isclose(probabilities, confidence[:, None], rtol=1e-9, atol=0)
        outcome = ties[np.arange(len(labels)), labels] / ties.sum(axis=1)
    else:
        truth = np.where(labels, probabilities, 1 - probabilities)
        confidence, outcome = probabilities.ravel(), labels.ravel()
    gaps = np.bincount(np.minimum(confidence * _BINS, _BINS - 1).astype(int), confidence - outcome)
    return {
        "log_loss": -np.log(np.maximum(truth, np.finfo(float).eps)).mean(),
        "calibration": np.abs(gaps).sum() / len(confidence),
    }
