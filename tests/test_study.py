"""The study's statistics and its command, and the page that reports it."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from sklearn.datasets import make_classification
from sklearn.metrics import log_loss

from benchmarks.study import __main__ as command
from benchmarks.study import encoders, habits, network, report, scale
from benchmarks.study import metrics as metric_study
from benchmarks.study.cells import ARGMAX, BAYES, BLEND_AT_0, CELLS, CONVFY, MODELS, Cell
from benchmarks.study.data import load
from benchmarks.study.heads import cells as head_cells
from benchmarks.study.heads import data as head_data
from benchmarks.study.heads import report as head_report
from benchmarks.study.heads import rivals
from benchmarks.study.heads.linear import RivalLoss
from benchmarks.study.measure import probability_figures
from benchmarks.study.records import read_records
from tools.pages import ROOT, tables_in
from tools.simulation import mean_regrets, table_world

README = (ROOT / "README.md").read_text("utf-8")


@pytest.fixture
def folder(tmp_path):
    X, y = make_classification(240, 4, class_sep=2, flip_y=0.1, random_state=0)
    table = pd.DataFrame(X).assign(split=["train", "test"] * 120, label=np.where(y, "bad", "good"))
    table.to_csv(tmp_path / "german_credit.csv.gz", index=False)
    return tmp_path


def test_the_command_measures_each_cell_once(folder, monkeypatch, capsys):
    cells = [Cell("published costs", "german_credit", model) for model in MODELS]
    monkeypatch.setattr(network, "CHECKPOINTS", [10, 40])
    monkeypatch.setattr(
        "convfy.lightgbm.BoostedClassifierCV._default_grid",
        lambda *_: {"min_child_samples": [5], "num_leaves": [4], "colsample_bytree": [1.0]},
    )
    monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    results = folder / "results.jsonl"
    for wanted in (cells[:1], cells):
        monkeypatch.setattr(command, "CELLS", wanted)
        command.main([str(folder), str(results), "--jobs", "1"])
    assert [json.loads(line)["model"] for line in results.read_text().splitlines()] == [*MODELS]
    for methods in read_records(results).values():
        # Refusing every applicant costs 0.5.
        assert all(0 < figures["loss"] < 0.5 for figures in methods.values())
    assert "| all | 3 |" in capsys.readouterr().out


def test_noise_changes_training_labels_alone(folder):
    [clean], [noisy] = (
        load(folder, Cell(task, "german_credit", "linear"))[1] for task in ("0-1", "0-1, noisy")
    )
    assert 0.05 < (clean[0].y != noisy[0].y).mean() < 0.25
    assert (clean[1].y == noisy[1].y).all()


def test_holm_stops_at_the_first_p_value_that_fails():
    assert report.holm([0.04, 0.012, 0.0166, 0.03]).tolist() == [False, True, True, False]


def test_probability_figures():
    stated, labels = np.array([[0.9, 0.1]] * 4 + [[0.5, 0.5]]), np.array([0, 0, 0, 1, 1])
    figures = probability_figures(stated, labels)
    assert figures["log_loss"] == pytest.approx(log_loss(labels, stated))
    assert figures["calibration"] == pytest.approx(4 / 5 * (0.9 - 0.75))


def test_the_other_pages_show_their_stored_results():
    records = read_records(head_cells.PUBLISHED_RESULTS)
    assert sorted(records) == sorted(head_cells.CELLS)
    assert tables_in("noisy-labels.md") == head_report.tables(records)
    assert tables_in("fine-tuning.md") == head_report.fine_tuning_tables(records) | scale.tables()
    gain = 1 - head_report.ratio(head_report.groups(records)["noise: by class"])
    assert f"[{gain:.0%} less]" in README
    results = json.loads(metric_study.PUBLISHED.read_text())
    costs = json.loads(habits.PUBLISHED.read_text())
    assert tables_in("decisions.md") == metric_study.tables(results) | habits.tables(costs)


@pytest.mark.parametrize("name", [rivals.SMOOTHING, rivals.GENERALISED])
def test_the_linear_rivals_are_the_networks_losses(name):
    scores, labels = torch.randn(9, 4).double().requires_grad_(), torch.randint(4, (9,))
    expected = 9 * getattr(rivals, name)(0.3, scores, labels)
    values, grads = RivalLoss(None, name, 0.3).value_and_grad(
        scores.detach().numpy(), labels.numpy()
    )
    assert values.sum() == pytest.approx(expected.item())
    assert grads == pytest.approx(torch.autograd.grad(expected, scores)[0].numpy())


def test_validation_labels_are_as_wrong_as_training_labels(tmp_path, monkeypatch):
    rows = np.arange(4000)
    table = pd.DataFrame({"text": rows, "category": rows % 7, "split": ["train", "test"] * 2000})
    table.to_csv(tmp_path / "banking77.csv.gz", index=False)
    monkeypatch.setattr(head_data, "embedded", lambda texts: np.array(texts) % 7)
    split = head_data.load(tmp_path, Cell("0-1, by class", "banking77", "linear"), 0)
    assert [(split.y != split.X)[it].mean() for it in split.fold] == pytest.approx(
        [0.3, 0.3], abs=0.05
    )
    assert (split.X_test == split.y_test).all()


def test_the_page_shows_every_cell_of_the_stored_results():
    records = read_records()
    assert sorted(records) == sorted(CELLS)
    assert tables_in("results.md") == report.tables(records)
    ratio, error = report.geometric_mean(records, CONVFY, BLEND_AT_0)
    assert abs(ratio - 1) < 2 * error  # the README calls it a tie
    for task in ("published costs", "reject"):
        cells = {cell: it for cell, it in records.items() if cell.task == task}
        saving = 1 - report.geometric_mean(cells, BAYES, ARGMAX)[0]
        assert f"{saving:.0%}" in README


def test_simulated_regrets_fall_with_the_rows():
    regrets = mean_regrets(table_world, [100, 10_000], repeats=1)
    assert (regrets[:, 1] < regrets[:, 0] / 5).all()
    target, surrogate = regrets[1].T
    assert (target <= 3 * surrogate).all()


@pytest.mark.parametrize("n_trained", [1, 2])
def test_the_top_of_an_encoder_on_stored_states_is_the_whole_model(
    n_trained, tmp_path, monkeypatch
):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=7, num_hidden_layers=3, initializer_range=0.5, **sizes
    )
    whole = transformers.BertForSequenceClassification(config).eval()
    for weight in whole.parameters():
        weight.data += 0.1 * torch.randn_like(weight)  # biases start at 0
    words = {
        word: index for index, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"])
    }
    tokenizer, texts = transformers.BertTokenizer(words), ["a b a", "b", "b b a a"]
    for part in (whole, tokenizer):
        part.save_pretrained(tmp_path)
    monkeypatch.setattr(encoders, "CACHE", tmp_path)
    states = encoders.token_states(str(tmp_path), n_trained, texts)
    found = encoders.top_of(str(tmp_path), n_trained, 2)(**states.batch(torch.arange(3))).logits
    expected = whole(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=5e-3)  # the states are float16
