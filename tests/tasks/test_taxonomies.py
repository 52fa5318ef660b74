"""Taxonomies as people keep them: as text, as tables, with repeated names and inner labels."""

import numpy as np
import pandas as pd
import polars
import pyarrow
import pytest
from numpy.testing import assert_array_equal
from sklearn.linear_model import LogisticRegression

from convfy._serialization import deserialize, serialize
from convfy.lightgbm import BoostedClassifier
from convfy.metrics import DecisionRule
from convfy.sklearn import ConvFYClassifier, DecisionClassifier
from convfy.tasks import Hierarchy

PATHS = [
    ["Food", "Fruit", "Other"],
    ["Food", "Fruit", "Apple"],
    ["Food", "Other"],
    ["Utilities", "Utilities"],
    ["Toys"],
]
TEXTS = [" > ".join(path) for path in PATHS]
LEVELS = pd.DataFrame(
    [path + [None] * (3 - len(path)) for path in PATHS], columns=["top", "middle", "low"]
)


@pytest.mark.parametrize(
    "paths",
    [
        TEXTS,
        pd.Series(TEXTS),
        [text.replace(" ", "") for text in TEXTS],
        dict(zip(TEXTS, PATHS, strict=True)),
        LEVELS,
        LEVELS.fillna("").to_numpy(str),
        LEVELS.astype("string"),
        polars.from_pandas(LEVELS),
        pyarrow.Table.from_pandas(LEVELS),
    ],
    ids=lambda paths: type(paths).__name__,
)
def test_every_form_gives_the_same_tree(paths):
    assert Hierarchy(paths) == Hierarchy(PATHS)


def test_a_node_is_its_whole_path():
    task = Hierarchy(PATHS, back_off=True)
    assert task.nodes == (
        *("Food > Fruit > Other", "Apple", "Food > Other", "Utilities", "Toys"),
        *("Food", "Fruit", "Utilities > *", "(root)"),
    )
    assert task.loss([0, 0, 0, 7], [1, 2, 3, 3]).tolist() == [2, 3, 5, 1]
    assert Hierarchy(["income > >50K", "income > low"]).class_names == (">50K", "low")
    assert Hierarchy(["A -> B > fast", "A -> B > slow"]).class_names == ("fast", "slow")
    for arrow in (" -> ", "->", " >> "):
        assert Hierarchy([it.replace(" > ", arrow) for it in TEXTS], back_off=True) == task


def edges_between(one, other):
    one, other = ([] if it == "(root)" else it.replace(" ", "").split(">") for it in (one, other))
    shared = sum(one[:end] == other[:end] for end in range(1, min(len(one), len(other)) + 1))
    return len(one) + len(other) - 2 * shared


def rows_of(names):
    places = np.arange(300) % len(names)
    X = np.eye(len(names))[places] + np.random.default_rng(0).normal(size=(300, len(names))) / 2
    return X, np.array(names)[places]


@pytest.mark.parametrize("separator", [" > ", ">"])
@pytest.mark.parametrize(
    "build",
    [
        ConvFYClassifier,
        lambda task: BoostedClassifier(task, n_estimators=20),
        lambda task: DecisionClassifier(LogisticRegression(), task),
    ],
)
@pytest.mark.each_value
def test_labels_may_be_whole_paths_and_inner_nodes(build, separator):
    X, y = rows_of([it.replace(" > ", separator) for it in (*TEXTS, "Food > Fruit", "Utilities")])
    model = build(Hierarchy(LEVELS, back_off=True)).fit(X, y)
    assert_array_equal(model.classes_, np.unique(y))
    assert "Food" in model.predict(X)
    losses = list(map(edges_between, model.predict(X), y))
    assert -model.score(X, y) == pytest.approx(np.mean(losses))
    assert np.mean(losses) < 1
    assert -model.score(X[:1], ["Food"]) == edges_between(model.predict(X[:1])[0], "Food")


def test_a_unique_name_works_alone_beside_paths():
    X, y = rows_of(["Apple", "Food > Other", "Fruit", "Utilities"])
    model = ConvFYClassifier(Hierarchy(TEXTS)).fit(X, y)
    assert set(model.predict(X)) == set(y)
    probabilities = LogisticRegression().fit(*rows_of(TEXTS)).predict_proba(rows_of(TEXTS)[0])
    rule = DecisionRule(Hierarchy(TEXTS)).fit(probabilities, rows_of(TEXTS)[1])
    assert np.mean(rule.predict(probabilities) == rows_of(TEXTS)[1]) > 0.6


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Other", "Toys"], r"'Other' could be any of \['Food > Fruit > Other', 'Food > Other'\]"),
        (["Pear", "Toys"], "'Pear' is no node"),
        (["Apple", "Food > Fruit > Apple"], "name the same node"),
    ],
)
def test_an_unclear_label_is_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        ConvFYClassifier(Hierarchy(TEXTS)).fit(*rows_of(labels))


def test_a_stored_task_keeps_a_class_whose_name_is_empty():
    stored = {
        "kind": "Hierarchy",
        "value": {"paths": serialize((("a", ""), ("a", "b"))), "back_off": False},
    }
    assert deserialize(stored).class_names == ("", "b")
