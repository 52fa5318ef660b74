"""`convfy compare`, and the files that it reads."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.linear_model import LogisticRegression

from convfy.cli import main
from convfy.compare import Comparison, Method, compare, read_costs, read_table
from convfy.compare._models import Recipe
from convfy.compare._splitting import Splitting
from convfy.tasks import CostMatrix, ZeroOne

rng = np.random.default_rng(0)
SIGNAL = rng.normal(size=120)
TABLE = pd.DataFrame(
    {
        "amount": (1000 * SIGNAL).round(2),
        "rate": np.where(np.arange(120) % 9, rng.random(120).round(3), np.nan),
        "city": rng.choice(["Köln", "New York, NY", "Lyon"], 120),
        "risk": np.array(["low", "[b]mid$^$", "high"])[
            np.digitize(SIGNAL + rng.normal(size=120) / 2, [-0.3, 0.7])
        ],
    }
)
CLEAN, EUROPEAN = TABLE.to_csv(index=False), TABLE.to_csv(index=False, sep=";", decimal=",")
SAVED = {
    "clean.csv": CLEAN.encode(),
    "tabs.tsv": TABLE.to_csv(index=False, sep="\t").encode(),
    "packed.csv.gz": gzip.compress(CLEAN.encode()),
    "european.csv": EUROPEAN.encode(),
    "windows[1].csv": ("\ufeff" + CLEAN).replace("\n", "\r\n").encode(),
    "mixed-line-ends.csv": CLEAN.replace("\n", "\r\n", 3).encode(),
    "title.csv": ("Loans by risk, 2024\n\n" + EUROPEAN).encode(),
    "padded-title.csv": ("Loans;;;\n;;;\n" + EUROPEAN + ";;;\n;;;\n").encode(),
    "empty-rows.csv": (CLEAN.replace("\n", "\n\n", 5) + "  \nTotal: 120 rows\n").encode(),
    "excel.csv": ("sep=;\n" + EUROPEAN).encode(),
    "quoted.csv": TABLE.to_csv(index=False, sep=";", quoting=1).encode(),
    "row-numbers.csv": TABLE.to_csv(na_rep="NA").encode(),
    "formatted.csv": TABLE.assign(amount=TABLE.amount.map("${:,.2f}".format))
    .to_csv(index=False)
    .encode(),
}


@pytest.fixture
def clean(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean.csv").write_bytes(SAVED["clean.csv"])
    return ["compare", "clean.csv", "--label", "risk"]


@pytest.mark.parametrize("name", [*SAVED, "table.parquet"])
def test_a_table_as_people_save_it_reads_as_the_clean_one(name, tmp_path):
    if name in SAVED:
        (tmp_path / name).write_bytes(SAVED[name])
    else:
        TABLE.to_parquet(tmp_path / name)
    table = read_table(tmp_path / name, "risk")
    assert_frame_equal(table, TABLE.astype({"city": object, "risk": object}))
    assert "read as categories: ['city']" in table.attrs["notes"]


@pytest.mark.parametrize("separator", ";\t")
def test_a_comma_that_could_be_either_needs_other_cells_or_the_option(separator, tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a;b;y\n1,234;2;x\n5,678;3;y\n".replace(";", separator))
    with pytest.raises(ValueError, match=r"'1,234' in column 'a'.*--decimal"):
        read_table(path, "y")
    assert read_table(path, "y", decimal=".").a.tolist() == [1234, 5678]
    path.write_text("a;b;c;y\n1,234;2,5;1.200;x\n5,678;3;900;y\n")
    assert read_table(path, "y").iloc[0].tolist() == [1.234, 2.5, 1200, "x"]


@pytest.mark.parametrize(
    "text",
    [
        ",1,2\n1,0,0.5\n2,7,0\n",
        "Costs\n\ntrue;2;1\n2;0;7\n1;0,5;0\n",
        '"","1","2"\n"1",0,0.5\n"2",7,0\n',
    ],
)
def test_a_cost_file_is_matched_by_name(text, tmp_path):
    (tmp_path / "costs.csv").write_text(text)
    assert read_costs(tmp_path / "costs.csv", [2, 1, 2]) == CostMatrix([[0, 0.5], [7, 0]], [1, 2])


@pytest.mark.parametrize(
    "options",
    [
        ["--task", "reject:0.2", "--plot", "loss.png"],
        ["--task", "top:2", "--drop", "city", "rate"],
        ["--levels", "low,[b]mid$^$,high"],
        ["--costs", "costs.csv"],
        ["--model", "lightgbm"],
        ["--model", "xgboost"],
    ],
    ids=lambda options: options[1],
)
@pytest.mark.full(when=lambda case: case.options[1] not in ("reject:0.2", "lightgbm"))
def test_the_command_reports_and_its_code_builds_the_winner(
    clean, options, capsys, tmp_path, monkeypatch
):
    for library in ("lightgbm", "xgboost"):
        monkeypatch.setattr(
            f"convfy.{library}.BoostedClassifierCV._default_grid", lambda *_: {"n_jobs": [1]}
        )
    (tmp_path / "costs.csv").write_text(",lend,refuse\nhigh,9,0\nlow,0,2\n[b]mid$^$,1,1\n")
    assert main([*clean, *options, "--json"]) == 0
    printed = capsys.readouterr()
    result, names = json.loads(printed.out), {}
    exec(result["code"], names)
    table, model = names["table"], names["model"]
    fitted = model.score(table.drop(columns="risk"), table.risk)
    constant = model[-1].fit(np.zeros((120, 1)), table.risk).score(np.zeros((120, 1)), table.risk)
    assert fitted > constant
    trivial = isinstance(names["task"], ZeroOne) - constant
    assert [0 <= method["loss"] < trivial for method in result["methods"][1:]] == [True, True]
    assert (tmp_path / "loss.png").exists() == ("--plot" in options)


def test_the_baseline_is_logistic_regression_and_bayes_beats_argmax_under_costs():
    x = np.random.default_rng(1).normal(size=(3000, 1))
    y = np.random.default_rng(2).random(3000) < 1 / (1 + np.exp(1 - x[:, 0]))
    task = CostMatrix([[0, 1], [9, 0]])
    result = compare(pd.DataFrame({"x": x[:, 0], "y": y}), "y", task)
    argmax, bayes, _ = result.methods
    probabilities = LogisticRegression().fit(x, y).predict_proba(x)
    assert bayes.loss == pytest.approx(task.loss(task.decide(probabilities), y).mean(), rel=0.03)
    assert argmax.differs
    assert argmax.difference == pytest.approx(argmax.loss - bayes.loss)
    assert result.verdict in str(result)


@pytest.mark.parametrize(
    ("difference", "verdict", "winner"),
    [
        (-0.019, "no measurable difference", 1),
        (-0.021, "convfy helps", 2),
        (0.021, "does not help", 1),
    ],
)
def test_the_verdict_needs_two_standard_errors(difference, verdict, winner):
    methods = [Method(str(i), 1 + d, d, 0.01, 1, 1, {}) for i, d in enumerate([0.5, 0, difference])]
    recipe = Recipe("linear", ZeroOne(), ZeroOne(), Splitting(), ["y"])
    result = Comparison(recipe, 100, methods, [0], np.zeros((1, 1)), [])
    assert verdict in result.verdict
    assert result.winner is methods[winner]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (
            CLEAN,
            ["--label", "Risk"],
            "no column 'Risk'; the columns are ['amount', 'rate', 'city', 'risk']",
        ),
        (CLEAN, ["--drop", "town"], "no column 'town'"),
        (CLEAN, ["--costs", "costs.csv"], "has the class 'medium', but the data's classes are"),
        (CLEAN, ["--costs", "absent.csv"], "there is no file 'absent.csv'"),
        (CLEAN, ["--task", "ordinal"], "give its order with --levels"),
        (CLEAN, ["--levels", "low", "high"], "y has '[b]mid$^$', which is not among the levels"),
        (CLEAN, ["--task", "reject"], "--task must be"),
        (CLEAN, ["--task", "reject:2"], "got 2.0"),
        (CLEAN, ["--task", "top:3"], "k must be less than the 3 classes"),
        (CLEAN, ["--plot", "loss.txt"], "needs the ending of an image"),
        (CLEAN + "about 5,1,Lyon,low\n", [], "column 'amount' holds numbers, but also 'about 5'"),
        (CLEAN + "5,1,Paris, Texas,low\n", [], "'low' in column 5, which has no name"),
        ("a,risk\n1,low\n2,low\n", [], "only one class, 'low'"),
        ("a,risk\n", [], "no labelled rows"),
        ("a,a,risk\n1,2,low\n", [], "2 columns are named 'a'"),
        ("", [], "is empty"),
        (CLEAN.encode("cp1252"), [], "is not utf-8 text"),
    ],
    ids=lambda value: value[:25] if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(clean, content, options, message, tmp_path, capsys):
    (tmp_path / "clean.csv").write_bytes(
        content if isinstance(content, bytes) else content.encode()
    )
    (tmp_path / "costs.csv").write_text(",low,high\nlow,0,1\nmedium,1,1\nhigh,5,0\n")
    assert main([*clean, *options]) == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("\n")) == ("", 1)


def test_saved_row_numbers_are_no_feature(tmp_path):
    TABLE.sample(frac=1, random_state=0).to_parquet(tmp_path / "table.parquet")
    assert list(read_table(tmp_path / "table.parquet", "risk")) == list(TABLE)


def test_a_dot_between_semicolons_is_in_doubt(tmp_path):
    (tmp_path / "table.csv").write_text("a;y\n950;x\n1.200;y\n")
    with pytest.raises(ValueError, match=r"'1\.200' in column 'a'.*--decimal"):
        read_table(tmp_path / "table.csv", "y")


@pytest.mark.parametrize("labels", [["1.1", "1.10", "1.2"], ["None", "1", "2"]])
def test_labels_that_only_look_like_numbers_stay_text(labels, tmp_path):
    (tmp_path / "table.csv").write_text("a,y\n" + "".join(f"0,{label}\n" for label in labels))
    assert read_table(tmp_path / "table.csv", "y").y.tolist() == labels
