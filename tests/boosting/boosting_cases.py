"""What the tests of the boosters share."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_classification

from convfy import lightgbm, xgboost
from convfy.tasks import CostMatrix

X, Y = make_classification(600, 6, n_informative=4, n_classes=3, weights=[0.6, 0.3], random_state=0)
NAMES = np.array(["pine", "ash", "oak"])
TASK = CostMatrix([[0, 1, 4], [9, 0, 1], [2, 6, 0]])
FAST = {"n_estimators": 10, "n_jobs": 1}
each_library = pytest.mark.parametrize("module", [lightgbm, xgboost], ids=["lightgbm", "xgboost"])


def table():
    """The class is the kind, or where that is missing, whether the size is."""
    kinds = np.array(["k5", "k0", "k3", "k1", "k4", "k2", None])[np.arange(700) % 7]
    frame = pd.DataFrame({"kind [x]": kinds, "size": np.where(np.arange(700) % 2, np.nan, 1.0)})
    frame["band"] = pd.cut(np.arange(700), 2)
    return frame, NAMES[
        np.where(np.arange(700) % 7 == 6, np.arange(700) % 2, np.arange(700) % 7 % 3)
    ]


def counts():
    """The class is whether the first of three counts is 0."""
    features = np.c_[np.arange(120) % 3, np.arange(120) % 4, np.arange(120) % 5].astype(float)
    return features, features[:, 0] == 0
