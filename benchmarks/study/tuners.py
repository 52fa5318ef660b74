"""Tuning each kind of model, with convfy's defaults and with the strength held at 0.

Each tuner returns its blend, and the best of its candidates alone.
"""

from benchmarks.study.network import tune_network
from convfy._estimators.tuning import make_folds
from convfy.lightgbm import BoostedClassifierCV
from convfy.sklearn import ConvFYClassifier, ConvFYClassifierCV
from convfy.sklearn._tuned import default_strengths
from convfy.torch import ConvFYLoss

# From this many training rows, trees and networks are validated on the first fold alone.
_LARGE = 4000
# Paths end early, so the default tuner tries about this many.
_CS_FOR_EACH_STRENGTH = 10


def inner_folds(kind, train):
    """Return the folds on which every method of a cell is tuned."""
    count = (ConvFYClassifierCV if kind == "linear" else BoostedClassifierCV)().cv
    folds = make_folds(count, train.X, train.y, train.y, None, 0)
    return folds[:1] if kind != "linear" and len(train.y) >= _LARGE else folds


def count_linear_candidates(coding):
    return _CS_FOR_EACH_STRENGTH * len(default_strengths(coding.task, coding.size))


def linear(coding, train, folds, cross_entropy):
    shared = {"task": coding.task, "reject_label": coding.size}
    # With costs per row the default is strength 0, which would leave nothing to compare.
    grid = {} if train.costs is None else {"strengths": default_strengths(coding.task, coding.size)}
    if cross_entropy:
        grid = {"strengths": [0], "Cs": count_linear_candidates(coding)}
    blend = ConvFYClassifierCV(cv=folds, **shared, **grid).fit(train.X, train.y, costs=train.costs)
    best = ConvFYClassifier(strength=blend.strength_, C=blend.C_, **shared)
    return blend, best.fit(train.X, train.y, costs=train.costs)


def lightgbm(coding, train, folds, cross_entropy):
    blend = BoostedClassifierCV(coding.task, cv=folds, n_jobs=1, reject_label=coding.size)
    blend.set_params(strength=0 if cross_entropy else 4)
    blend.fit(train.X, train.y, costs=train.costs)
    return blend, blend.estimators_[blend.losses_.argmin()]


def network(coding, train, folds, cross_entropy):
    return tune_network(coding, train, folds, 0 if cross_entropy else ConvFYLoss().strength)


TUNERS = {"linear": linear, "network": network, "lightgbm": lightgbm}
