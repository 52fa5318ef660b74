"""From a table to a saved model, and from that to scored rows."""

import argparse
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import skops.io
from numpy.testing import assert_allclose
from sklearn.preprocessing import FunctionTransformer

from convfy import tasks
from convfy.cli import main
from convfy.compare import TableModel, compare, read_like, read_table

rng = np.random.default_rng(0)
AMOUNT = rng.integers(500, 4000, 200) + 0.25
CLEAN = pd.DataFrame(
    {
        "amount": AMOUNT,
        "is_owner": rng.random(200) < 0.5,
        "shop": rng.choice(["007", "12", "Köln"], 200),
        "weight": rng.integers(1, 9, 200) * 1.5,
    }
)
RISK = (AMOUNT - 2000) / 700 + CLEAN.is_owner + 2 * (CLEAN.shop == "007") + rng.normal(size=200)
LABELS = np.array(["=low", "0110", "high"])[np.digitize(RISK, [0, 2.5])]
WRITTEN = CLEAN.assign(
    amount=CLEAN.amount.map("${:,.2f}".format), weight=CLEAN.weight.map("{} kg".format)
)
NEW = WRITTEN[WRITTEN.shop != "Köln"].reset_index(drop=True)  # so its shops look like numbers


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    path = tmp_path_factory.mktemp("training") / "table.csv"
    WRITTEN.assign(y=LABELS).to_csv(path, index=False)
    return compare(read_table(path, "y"), "y", tasks.Reject(0.35), folds=2)


@pytest.fixture(scope="module")
def model(result):
    return result.fit()


@pytest.fixture
def predict(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model.save("model")

    def predict(content, *options, name="new.csv"):
        if content is not None:
            text = content if isinstance(content, str) else content.to_csv(index=False)
            Path(name).write_text(text, "utf-8")
        return main(["predict", "model", name, "--output", "scored.csv", *options])

    return predict


def assert_scored(model):
    """Check against the pipeline on the rows as they were before anything was written."""
    rows = CLEAN[CLEAN.shop != "Köln"].astype({"is_owner": float})
    scored = pd.read_csv("scored.csv", dtype={"decision": str})
    assert list(scored) == ["decision", *(f"probability_{it}" for it in ("0110", "=low", "high"))]
    assert set(scored.decision) == {"'=low", "'0110", "high", "reject"}
    assert scored.decision.str.lstrip("'").tolist() == model.pipeline.predict(rows).tolist()
    assert_allclose(scored.iloc[:, 1:], model.pipeline.predict_proba(rows), atol=1e-8)


EUROPEAN = NEW.assign(
    amount=NEW.amount.str.translate(str.maketrans(",.", ".,")),
    weight=NEW.weight.str.replace(".", ","),
)
SAVED = {
    "plain": NEW.to_csv(index=False),
    "other order and case": NEW.iloc[:, ::-1].rename(columns=str.title).assign(y="?").to_csv(),
    "european": "New rows, by shop\n\n" + EUROPEAN.to_csv(index=False, sep=";") + ";;;\n",
    "no currency": NEW.assign(amount=NEW.amount.str.lstrip("$"), is_owner=1 * NEW.is_owner).to_csv(
        sep="\t"
    ),
    "r": NEW.to_csv(sep=" ", index_label=False, quoting=2),
}


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.parametrize("cells_at_once", [30, 10**6])
@pytest.mark.each_value
def test_a_new_file_is_read_by_the_same_rules(name, cells_at_once, predict, model, monkeypatch):
    monkeypatch.setattr("convfy.compare._table_model._CELLS_AT_ONCE", cells_at_once)
    assert predict(SAVED[name]) == 0
    assert_scored(model)


@pytest.mark.parametrize("name", ["new.xlsx", "new.parquet", "new.csv.gz"])
def test_other_formats(name, predict, model):
    getattr(NEW, {"xlsx": "to_excel", "parquet": "to_parquet"}.get(name[4:], "to_csv"))(name)
    assert predict(None, name=name) == 0
    assert_scored(model)


def test_a_single_row_takes_the_decimal_mark_of_training(predict, result):
    text = "amount;is_owner;shop;weight\n1,250;true;12;3 kg\n"
    Path("new.csv").write_text(text.replace(";", ",").replace("1,250", '"1,250"'))
    assert read_like("new.csv", result.table.drop(columns="y")).amount.tolist() == [1250]
    assert predict(text) == 2
    assert predict(text, "--decimal", ",") == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda it: it.drop(columns=["shop", "amount"]), "each of ['amount', 'shop']"),
        (
            lambda it: it.assign(amount=it.amount.mask(it.index == 99, "much")),
            "line 101 has 'much'",
        ),
        (lambda it: it.assign(weight=it.weight.str.replace("kg", "lb")), "needs the unit 'kg'"),
        (lambda it: it.assign(amount=it.amount.str.replace("$", "£")), "needs the unit '$'"),
    ],
)
def test_a_row_that_does_not_fit_is_named_and_nothing_is_lost(
    change, message, predict, capsys, monkeypatch
):
    monkeypatch.setattr("convfy.compare._table_model._CELLS_AT_ONCE", 100)
    Path("scored.csv").write_text("earlier")
    assert predict(change(NEW)) == 2
    assert message in capsys.readouterr().err
    assert Path("scored.csv").read_text() == "earlier"
    assert sorted(os.listdir()) == ["model", "new.csv", "scored.csv"]


def test_copied_columns_new_categories_and_no_rows(predict, capsys):
    rows = NEW[:3].assign(shop=["Rome", None, "12"], who=["0042", "=1+1", "-5"])
    assert predict(rows, "--copy", "who") == 0
    assert pd.read_csv("scored.csv", dtype=str).who.tolist() == ["0042", "'=1+1", "-5"]
    assert "1 row(s) have a new category in 'shop', such as 'Rome'" in capsys.readouterr().err
    assert predict(NEW[:0]) == 0
    assert pd.read_csv("scored.csv").shape == (0, 4)


def test_no_input_is_overwritten(predict, capsys):
    predict(NEW)
    os.link("new.csv", "same.csv")
    for output in ("new.csv", "same.csv", "model"):
        assert main(["predict", "model", "new.csv", "--output", output]) == 2
    assert main(["compare", "new.csv", "--label", "shop", "--save", "./new.csv"]) == 2
    assert capsys.readouterr().err.count("will not be overwritten") == 4
    assert Path("new.csv").read_text() == NEW.to_csv(index=False)


def test_memory_does_not_grow_with_the_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr("convfy.compare._table_model._CELLS_AT_ONCE", 8000)
    peaks = []
    for copies in (30, 30, 120):  # the first run compiles
        pd.concat([NEW] * copies).to_csv(tmp_path / "new.csv", index=False)
        tracemalloc.start()
        model.predict_file(tmp_path / "new.csv", tmp_path / "scored.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


@pytest.mark.parametrize(
    ("library", "task"),
    [("lightgbm", tasks.TopK(2)), ("xgboost", tasks.CostMatrix([[0, 1, 4], [9, 0, 1], [2, 6, 0]]))],
)
def test_a_boosted_model_comes_back_whole(library, task, tmp_path, monkeypatch):
    monkeypatch.setattr(
        f"convfy.{library}.BoostedClassifierCV._default_grid", lambda *_: {"n_jobs": [1]}
    )
    result = compare(CLEAN.assign(y=LABELS), "y", task, model=library, folds=2)
    (model := result.fit()).save(tmp_path / "model")
    scored = TableModel.load(tmp_path / "model").predict(result.table)
    assert scored.equals(model.predict(result.table))
    assert ("decision_2" in scored) == (library == "lightgbm")


def test_a_file_that_is_cut_newer_or_names_other_code_is_refused(predict, model):
    content = {"convfy_format": 1, "reading": model.reading._asdict(), "costs": None}
    for other in (FunctionTransformer(os.getcwd), argparse.Namespace()):
        skops.io.dump(content | {"pipeline": other}, "other")
        with pytest.raises(ValueError, match="Untrusted types"):
            TableModel.load("other")
    skops.io.dump(content | {"convfy_format": 2}, "newer")
    with pytest.raises(ValueError, match="has format 2"):
        TableModel.load("newer")
    Path("model").write_bytes(Path("model").read_bytes()[:-100])
    assert predict(NEW) == 2


STORED = Path(__file__).parents[1] / "data" / "table_format_1.model"
"""Fitted on the amounts 100, 200, ..., 8,000 as whole numbers, with "high" from 4,000 on."""


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_stored_model_opens_and_does_not_guess_a_thousands_mark(tmp_path):
    model, new, scored = TableModel.load(STORED), tmp_path / "new.tsv", tmp_path / "scored.csv"
    new.write_text("amount\tshop\n5.848\t\n950\t\n")
    with pytest.raises(ValueError, match=r"'5\.848' .* give --decimal"):
        model.predict_file(new, scored)
    notes = model.predict_file(new, scored, decimal=",")
    assert pd.read_csv(scored).decision.tolist() == ["high", "low"]
    assert notes == ["the columns ['shop'] are empty in every row"]
    with pytest.raises(ValueError, match="plain CSV"):
        model.predict_file(new, tmp_path / "scored.xlsx")


def test_a_category_is_known_in_another_letter_case(predict, model, capsys):
    rows = WRITTEN[WRITTEN.shop == "Köln"]
    assert predict(rows.assign(shop=["KÖLN.", "Rome", *["köln"] * (len(rows) - 2)])) == 0
    expected = model.predict(CLEAN.loc[rows.index].astype({"is_owner": float}))
    is_same = np.isclose(pd.read_csv("scored.csv").probability_high, expected.probability_high)
    assert np.flatnonzero(~is_same).tolist() == [1]
    assert "1 row(s) have a new category in 'shop', such as 'Rome'" in capsys.readouterr().err


def test_the_columns_of_whole_numbers_are_recorded(model):
    assert set(model.reading.whole) - {"y"} == {"is_owner"}
