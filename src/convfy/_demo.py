"""`convfy demo`: what deciding better and training with the loss each gain, on digits."""

import numpy as np
from numpy.typing import NDArray
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from convfy.sklearn import ConvFYClassifierCV
from convfy.tasks import Reject, SingleLabelTask, ZeroOne

_DIGITS = 10
_ROW = "{:<29}{:>7}{:>9}{:>8}   {}"
_EXPLANATION = """
usual:  tuned logistic regression, which answers with the most likely digit.
decide: the same model, taking the decision with the lowest expected cost.
train:  the same kind of model and the same tuner, with convfy's loss.
A wrong label names the next digit; the test labels are right. A gain is named
only if it is over two standard errors (+-)."""


def demo() -> None:
    """Print each method's cost in three situations, and where any gain comes from."""
    situations: dict[str, tuple[SingleLabelTask, float]] = {
        "nothing special": (ZeroOne(), 0.0),
        "may decline, at a cost of 0.1": (Reject(0.1), 0.0),
        "30% of the labels are wrong": (ZeroOne(), 0.3),
    }
    print("The mean cost on held-out handwritten digits, where a mistake costs 1.")
    print("The first run compiles some code, which takes a few seconds.\n")
    print(_ROW.format("situation", "usual", "decide", "train", "the gain comes from"))
    for name, (task, wrong_share) in situations.items():
        usual, decided, trained = held_out_costs(task, wrong_share)
        gains = (
            _clear_gain("the decision", usual - decided),
            _clear_gain("the loss", decided - trained),
        )
        means = (f"{costs.mean():.3f}" for costs in (usual, decided, trained))
        print(_ROW.format(name, *means, "; ".join(filter(None, gains)) or "no gain"), flush=True)
    print(_EXPLANATION)


def held_out_costs(
    task: SingleLabelTask, wrong_share: float, seed: int = 0
) -> list[NDArray[np.float64]]:
    """Return each test row's cost under argmax, the Bayes decision, and training with the loss."""
    X, y = load_digits(return_X_y=True)
    X_train, X_test, y_train, y_test = train_test_split(X / 16, y, test_size=0.5, random_state=seed)
    is_wrong = np.random.default_rng(seed).random(len(y_train)) < wrong_share
    y_train = np.where(is_wrong, (y_train + 1) % _DIGITS, y_train)

    logistic = ConvFYClassifierCV(strengths=[0]).fit(X_train, y_train)
    probabilities = logistic.predict_proba(X_test)
    trained = ConvFYClassifierCV(task, reject_label=_DIGITS).fit(X_train, y_train)
    methods = probabilities.argmax(axis=1), task.decide(probabilities), trained.predict(X_test)
    return [np.asarray(task.loss(it, y_test, n_classes=_DIGITS)) for it in methods]


def _clear_gain(source: str, savings: NDArray[np.float64]) -> str:
    """Describe the rows' mean saving, or return nothing if it may be chance."""
    gain, error = savings.mean(), savings.std(ddof=1) / np.sqrt(len(savings))
    return f"{source}, {gain:.3f} +- {error:.3f}" if gain > 2 * error else ""
