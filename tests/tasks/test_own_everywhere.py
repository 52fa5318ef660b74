"""A task that is defined here trains in every front end, and opens in a new process.

That process imports this file, so JAX, which it has no use for, is imported where it is needed.
"""

import json
import pickle
import subprocess
import sys
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose, assert_array_equal

from convfy import ConvFY, lightgbm, tasks, xgboost
from convfy.sklearn import ConvFYClassifier, DecisionClassifier
from convfy.torch import ConvFYLayer, ConvFYLoss
from convfy.transformers import attach, restore


@tasks.register
@dataclass(frozen=True)
class Bakery(tasks.SingleLabelTask):
    """Each loaf too many costs 1, and each too few costs `short`. It is written for NumPy."""

    short: float

    def count_decisions(self, size):
        return size

    def class_loss(self, made, sold, size):
        return np.maximum(made - sold, self.short * (sold - made))


TASK = Bakery(3.0)
MATRIX = tasks.CostMatrix.from_function(lambda made, sold: TASK.class_loss(made, sold, 4), range(4))
X = np.random.default_rng(0).normal(size=(200, 4)).astype(np.float32)
Y = np.digitize(X[:, 0] + X[:, 1] / 3, [-0.7, 0, 0.7])
ROWS, TOKENS = torch.tensor(X), torch.arange(12).view(4, 3)


def network(task):
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), ConvFYLayer(task, strength=2))


def trained(model, criterion):
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    for _ in range(50):
        optimizer.zero_grad()
        criterion(model(ROWS), torch.tensor(Y)).backward()
        optimizer.step()
    return model


def test_it_trains_in_torch_as_its_matrix_does_and_on_the_kernels():
    from cases import kernels_only

    with kernels_only():
        by_loss = trained(network(TASK)[0], ConvFYLoss(TASK, strength=2))
        by_layer = trained(network(TASK), torch.nn.CrossEntropyLoss())
    expected = trained(network(MATRIX)[0], ConvFYLoss(MATRIX, strength=2))
    assert torch.equal(by_loss.weight, expected.weight)
    torch.testing.assert_close(by_layer[0].weight, expected.weight, atol=1e-3, rtol=0)
    decisions = TASK.decide(by_layer(ROWS).softmax(1))
    best_constant = MATRIX.costs[Y].mean(axis=0).min()
    assert TASK.loss(decisions, torch.tensor(Y), 4).mean() < best_constant / 3


def test_it_trains_under_jit():
    import jax

    from convfy.jax import conv_fy_loss

    gradient = jax.jit(jax.grad(lambda w: conv_fy_loss(X @ w, Y, TASK).mean()))
    weights = expected = np.zeros((4, 4))
    for _ in range(20):
        weights = weights - np.asarray(gradient(weights))
        expected = expected - X.T @ ConvFY(MATRIX).grad(X @ expected, Y) / len(X)
    assert_allclose(weights, expected, atol=1e-7)


def test_its_names_need_not_be_sorted():
    names = ("none", "few", "some", "many")
    named = type("Named", (Bakery,), {"class_names": names})(3.0)
    labels = np.array(names)[Y]
    ours, plain = ConvFYClassifier(named).fit(X, labels), ConvFYClassifier(MATRIX).fit(X, Y)
    assert_array_equal(ours.predict(X), np.array(names)[plain.predict(X)])
    assert_allclose(ours.predict_proba(X), plain.predict_proba(X)[:, np.argsort(names)], atol=1e-6)
    assert ours.score(X, labels) == plain.score(X, Y)
    decided = DecisionClassifier(ConvFYClassifier(strength=0), named).fit(X, labels)
    assert -decided.score(X, labels) < 0.3


def write_results(folder):
    """Write the probabilities of each stored model."""
    folder = Path(folder)
    layered = network(TASK)
    layered[1].strength = 7.0
    layered.load_state_dict(torch.load(folder / "state.pt"))
    bert = restore(transformers.BertForSequenceClassification.from_pretrained(folder / "bert"))
    with torch.no_grad():
        results = {
            "lightgbm": lightgbm.BoostedClassifier.load_model(folder / "lightgbm").predict_proba(X),
            "xgboost": xgboost.BoostedClassifier.load_model(folder / "xgboost").predict_proba(X),
            "pickle": pickle.loads((folder / "pickle").read_bytes()).predict_proba(X),
            "state": layered(ROWS).softmax(1),
            "program": torch.export.load(folder / "program.pt2").module()(ROWS).softmax(1),
            "bert": bert(TOKENS).logits.softmax(1),
        }
    (folder / "found").write_text(json.dumps({name: it.tolist() for name, it in results.items()}))


def test_it_is_saved_in_each_format_and_opens_in_a_new_process(tmp_path):
    expected = {}
    for name, library in {"lightgbm": lightgbm, "xgboost": xgboost}.items():
        model = library.BoostedClassifier(TASK, n_estimators=10).fit(X, Y)
        model.save_model(tmp_path / name)
        same = library.BoostedClassifier(MATRIX, n_estimators=10).fit(X, Y)
        expected[name] = same.predict_proba(X)
    (tmp_path / "pickle").write_bytes(pickle.dumps(ConvFYClassifier(TASK).fit(X, Y)))
    expected["pickle"] = ConvFYClassifier(MATRIX).fit(X, Y).predict_proba(X)
    torch.save(network(TASK).state_dict(), tmp_path / "state.pt")
    torch.export.save(torch.export.export(network(TASK), (ROWS,)), tmp_path / "program.pt2")
    expected["state"] = expected["program"] = network(MATRIX)(ROWS).softmax(1).detach()
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "num_labels": 4}
    config = transformers.BertConfig(intermediate_size=8, initializer_range=1.0, **sizes)
    bert = attach(transformers.BertForSequenceClassification(config).eval(), TASK)
    bert.save_pretrained(tmp_path / "bert")
    expected["bert"] = attach(bert, MATRIX)(TOKENS).logits.softmax(1).detach()

    program = f"import {__name__} as tests, sys; tests.write_results(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True, cwd=Path(__file__).parent)
    found = json.loads((tmp_path / "found").read_text())
    assert found.keys() == expected.keys()
    for name, probabilities in found.items():
        assert_allclose(probabilities, expected[name], atol=1e-6, err_msg=name)


def test_an_unknown_name_is_refused_and_nothing_is_imported(tmp_path, monkeypatch):
    path = tmp_path / "model"
    lightgbm.BoostedClassifier(TASK, n_estimators=1).fit(X, Y).save_model(path)
    monkeypatch.delitem(sys.modules["convfy._serialization"]._by_name, "Bakery")
    with pytest.raises(ValueError, match=r"^'Bakery' is not a registered task"):
        lightgbm.BoostedClassifier.load_model(path)
    config = transformers.BertConfig(hidden_size=4, num_hidden_layers=0, num_attention_heads=1)
    config.convfy = {"format": 1, "task": {"kind": "this.s", "value": {}}, "strength": 1}
    with pytest.raises(ValueError, match=r"^'this.s' is not a registered task"):
        restore(transformers.BertForSequenceClassification(config))
    assert "this" not in sys.modules


def test_what_could_not_be_rebuilt_is_refused(tmp_path):
    class Fraud(tasks.CostMatrix):
        def __init__(self, missed):
            super().__init__([[0, 1], [missed, 0]])

    with pytest.raises(TypeError, match=r"rebuilt from its fields.*takes \['missed'\]"):
        tasks.register(Fraud)
    with pytest.raises(TypeError, match="made with @dataclass"):
        tasks.register(tasks.Task)
    with pytest.raises(ValueError, match="'Reject' is taken"):
        tasks.register(type("Reject", (tasks.Reject,), {"__module__": "__main__"}))

    @tasks.register
    @dataclass(frozen=True)
    class Seasonal(tasks.ZeroOne):
        season: StrEnum

    model = lightgbm.BoostedClassifier(Seasonal(StrEnum("Season", "winter").winter), n_estimators=1)
    with pytest.raises(TypeError, match=r"winter.*cannot be stored"):
        model.fit(X, Y).save_model(tmp_path / "model")
