"""`convfy demo`: three tasks on scikit-learn's digits, beside logistic regression."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold, cross_val_predict

from convfy.sklearn import ConvFYClassifier
from convfy.tasks import CostMatrix, Reject, SingleLabelTask, ZeroOne

_ROW = "{:<26}{:>17}{:>17}{:>9}{:>23}"


def demo() -> None:
    """Print the held-out loss of each method on each task."""
    X, y = load_digits(return_X_y=True)
    X = X / 16
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    excess = np.arange(10) - np.arange(10)[:, None]  # [true digit, digit read]
    tasks: dict[str, SingleLabelTask] = {
        "accuracy (0-1 loss)": ZeroOne(),
        "cost matrix": CostMatrix(np.where(excess > 0, 5 * excess, -excess)),
        "reject at cost 0.2": Reject(0.2),
    }
    print(f"Mean held-out loss on {len(y)} handwritten digits (5 folds, C=10; lower is better).")
    print("The first run compiles the kernels, which takes a few seconds.\n")
    print(_ROW.format("task", "logistic, argmax", "logistic, Bayes", "convfy", "convfy less Bayes"))
    logistic = LogisticRegression(C=10, max_iter=1000)
    probabilities = cross_val_predict(logistic, X, y, cv=folds, method="predict_proba")
    for name, task in tasks.items():
        model = ConvFYClassifier(task, C=10, reject_label=10)
        methods = (
            probabilities.argmax(axis=1),
            task.decide(probabilities),
            cross_val_predict(model, X, y, cv=folds),
        )
        losses = [task.loss(decisions, y, n_classes=10) for decisions in methods]
        change = losses[2] - losses[1]
        difference = f"{change.mean():+.4f} +- {change.std(ddof=1) / np.sqrt(len(y)):.4f}"
        print(_ROW.format(name, *(f"{loss.mean():.4f}" for loss in losses), difference), flush=True)
    print(
        "\nThe cost matrix charges 5 for each unit by which a digit is read too high, and 1 for too"
        "\nlow. 'Bayes' takes the decision of least expected loss under logistic regression's"
        "\nprobabilities. A difference within two standard errors (+-) may be chance."
    )
