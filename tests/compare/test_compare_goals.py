"""`convfy compare` with metrics, cost columns, groups and time."""

import io
import json
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score

from convfy.cli import main
from convfy.compare import TableModel, compare, read_table
from convfy.compare import _judging as judging
from convfy.compare._splitting import Splitting, in_time_order
from convfy.metrics import MacroF1
from convfy.sklearn import CostColumns

rng = np.random.default_rng(0)
SIGNAL = rng.normal(size=300)
TABLE = pd.DataFrame(
    {
        "x": SIGNAL.round(3),
        "grade": np.array(["low", "mid", "high"])[
            np.digitize(SIGNAL + rng.normal(size=300) / 3, [0.3, 1.2])
        ],
        "status": np.where(SIGNAL + rng.normal(size=300) / 2 > 1, "fraud", "ok"),
        "amount": rng.integers(5, 500, 300),
        "customer": [f"c{it}" for it in rng.integers(150, size=300)],
        "day": pd.Series(pd.date_range("2024-01-01", periods=100))
        .sample(300, replace=True, random_state=0)
        .to_numpy(),
    }
)
TABLE["band"] = TABLE.grade.map({"low": None, "mid": "upper", "high": "upper"})
LEVELS = ["--levels", "low", "mid", "high"]


@pytest.fixture(autouse=True)
def small_grids(monkeypatch):
    monkeypatch.setattr("convfy.sklearn.ConvFYClassifierCV._grid", lambda _: np.array([1.0]))


def run(tmp_path, capsys, label, *options):
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    drop = [it for it in TABLE.columns[1:] if it not in (label, *options)]
    status = main(
        ["compare", str(tmp_path / "table.csv"), "--label", label, "--drop", *drop, *options]
    )
    return status, capsys.readouterr()


@pytest.mark.parametrize(
    "options",
    [
        ["grade", "--task", "macro-f1", "--groups", "customer"],
        ["grade", "--task", "kappa", *LEVELS, "--time", "day"],
        ["grade", "--task", "ordinal:squared", *LEVELS],
        ["grade", "--task", "coverage:0.7"],
        ["grade", "--back-off", "--ancestors", "band"],
        ["status", "--task", "selective-error:0.05"],
        ["status", "--cost-columns", "10", "amount", "--positive", "fraud", "--groups", "customer"],
    ],
    ids=lambda options: options[2],
)
@pytest.mark.full(when=lambda case: case.options[2] in ("macro-f1", "selective-error:0.05"))
def test_each_goal_is_judged_and_its_code_runs(options, tmp_path, capsys):
    printed = run(tmp_path, capsys, *options, "--json", "--save", str(tmp_path / "model"))[1]
    result, names = json.loads(printed.out), {}
    exec(result["code"], names)
    assert names["model"][0].feature_names_in_.tolist() == ["x"]
    TABLE[["amount", "x"]].to_csv(tmp_path / "new.csv", index=False)
    saved = TableModel.load(tmp_path / "model")
    saved.predict_file(tmp_path / "new.csv", tmp_path / "scored.csv")
    decisions = pd.read_csv(tmp_path / "scored.csv").decision
    assert decisions.tolist() == names["predict"](tmp_path / "new.csv").tolist()
    argmax, bayes, ours = result["methods"]
    if "coverage:0.7" in options:
        assert bayes["budget"] == ours["budget"] == pytest.approx(0.7)
        assert argmax["budget"] == 1
        assert bayes["loss"] < argmax["loss"]
    elif "selective-error:0.05" in options:
        assert bayes["budget"] == pytest.approx(0.05, abs=0.025)
        assert "argmax" not in result["winner"]
    elif "--cost-columns" in options:
        assert max(bayes["loss"], ours["loss"]) < min(
            argmax["loss"] / 2, 10 * (TABLE.status == "ok").mean()
        )
    elif "--ancestors" in options:
        assert 0.3 < bayes["loss"] < 0.6
        assert "('upper', 'high')" in result["code"] or "argmax" in result["winner"]
    else:
        assert 0.05 < bayes["loss"] < 0.35
        assert 0.05 < ours["loss"] < 0.35


def test_groups_stop_a_leak():
    table = pd.DataFrame({"who": np.arange(300) % 30}).assign(
        name=lambda it: "n" + it.who.astype(str)
    )
    table["y"] = rng.permutation(30)[table.who] % 2
    assert compare(table, "y", drop="who").methods[1].loss == 0
    assert compare(table, "y", groups="who").methods[1].loss > 0.4


def test_time_folds_train_on_the_past_alone():
    table = in_time_order(TABLE.astype({"day": str}), "day")
    for train, test in Splitting(time="day").folds(table, table.status.to_numpy(), 5, 0):
        assert table.day.iloc[train].max() < table.day.iloc[test].min()


def test_a_metrics_loss_and_error():
    labels, decisions = rng.integers(2, size=2000), rng.integers(2, size=(3, 2000))
    judged = judging.by_metric(MacroF1(), labels, decisions, 2, np.arange(2000))
    assert judged.losses == pytest.approx(
        [1 - f1_score(labels, it, average="macro") for it in decisions]
    )
    # For balanced classes macro F1 is close to accuracy, whose error has a formula.
    expected = judging.by_losses(1.0 * (decisions != labels), np.arange(2000)).standard_errors
    assert judged.standard_errors == pytest.approx(expected, rel=0.15)
    doubled = judging.by_losses(np.tile(1.0 * (decisions != labels), 2), np.arange(4000) % 2000)
    assert doubled.standard_errors == pytest.approx(expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["grade", "--task", "kappa"], "give its order with --levels"),
        (["grade", "--task", "kappa", "--levels", "low", "mid"], "'high', which is not among"),
        (["grade", "--cost-columns", "1", "amount"], "need two classes"),
        (["status", "--cost-columns", "amount"], "2 to 4"),
        (["status", "--cost-columns", "1", "customer", "--positive", "ok"], "must be numbers"),
        (["status", "--cost-columns", "1", "amount"], "with --positive"),
        (["status", "--time", "customer"], "write times as numbers"),
        (["status", "--time", "day", "--groups", "customer"], "not both"),
        (["grade", "--ancestors", "band", "--task", "kappa"], "only with --task hierarchy"),
        (["status", "--groups", "grade"], "more than 5 groups"),
    ],
)
def test_bad_options_get_one_line(options, message, tmp_path, capsys):
    status, printed = run(tmp_path, capsys, *options)
    assert (status, printed.err.count("\n")) == (2, 1)
    assert message in printed.err


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    terminal = type("Terminal", (io.StringIO,), {"isatty": lambda _: True})()
    monkeypatch.setattr(sys, "stderr", terminal)
    monkeypatch.setattr("convfy._estimators.tuning._QUIET_SECONDS", 0)
    compare(TABLE[["x", "status"]], "status")
    assert "comparing" in terminal.getvalue()


def test_early_rows_of_one_class_and_columns_named_twice():
    table = pd.DataFrame(
        {"x": SIGNAL, "t": np.arange(300), "y": (SIGNAL > 1) & (np.arange(300) > 70)}
    )
    assert compare(table, "y", MacroF1(), time="t").methods[1].loss < 0.3
    with pytest.raises(ValueError, match="dropped, but"):
        compare(table, "y", time="t", drop="t")
    with pytest.raises(ValueError, match=r"month\.year"):
        compare(table.assign(t=1.2020 + table.t % 12), "y", time="t")


@pytest.mark.parametrize(
    "form", ["%d/%m/%Y", "%d.%m.%Y %H:%M", "%d %b %Y", "%m/%d/%y", "%B %d, %Y"]
)
def test_dates_as_people_write_them_give_the_order(form):
    ordered = in_time_order(TABLE.assign(text=TABLE.day.dt.strftime(form)), "text")
    assert ordered.day.is_monotonic_increasing


@pytest.mark.parametrize("days", [["01/02/2024", "03/04/2024"], ["13/02/2024", "02/13/2024"]])
def test_a_day_that_could_be_a_month_is_refused(days):
    with pytest.raises(ValueError, match="the day or the month first"):
        in_time_order(pd.DataFrame({"day": days}), "day")


def test_a_row_without_a_group_is_its_own():
    units = Splitting("who").units(pd.DataFrame({"who": ["a", None, "b", None, "a"]}))
    assert units.tolist() == [0, 2, 1, 3, 0]


def test_a_column_of_costs_may_have_a_unit_and_is_a_feature_if_it_is_kept():
    table = TABLE[["x"]].assign(amount="EUR " + TABLE.amount.astype(str) + ".5")
    table["y"], costs = TABLE.amount > 250, CostColumns(10, "amount")
    without, kept = (compare(table, "y", costs, keep=it, folds=2) for it in ([], ["amount"]))
    assert kept.table.amount.tolist() == (TABLE.amount + 0.5).tolist()
    assert kept.methods[1].loss < without.methods[1].loss / 2


def test_ragged_levels_with_repeated_names_lose_no_row(tmp_path, capsys):
    paths = [["Food", "Other", None], ["Toys", "Other", "Kite"], ["Toys", "Toys", None]]
    table = pd.DataFrame(paths * 20, columns=["top", "middle", "low"])
    table.assign(x=np.arange(60) % 3).to_csv(tmp_path / "table.csv", index=False)
    table = read_table(tmp_path / "table.csv", "low", ancestors=["top", "middle"])
    assert table.low.tolist() == ["Food > Other", "Toys > Other > Kite", "Toys > Toys"] * 20
    table.to_csv(tmp_path / "paths.csv", index=False)
    assert main(["compare", str(tmp_path / "paths.csv"), "--label=low", "--task=hierarchy"]) == 0
    assert "60 rows, linear model, Hierarchy([['Food', 'Food > Other'], " in capsys.readouterr().out
