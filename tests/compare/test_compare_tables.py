"""Tables and cost files that are easy to misread."""

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from convfy.cli import main
from convfy.compare import compare, read_costs, read_table
from convfy.tasks import CostMatrix

rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "amount": rng.integers(100, 9000, 80).astype(float),
        "rate": rng.random(80).round(3),
        "y": pd.Series(np.repeat(["bad", "good"], 40), dtype=object),
    }
)
DAYS = pd.date_range("2024-01-01", periods=80, freq="25h")


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        text = content if isinstance(content, str) else content.to_csv(index=False)
        (tmp_path / "table.csv").write_text(text)
        return read_table(tmp_path / "table.csv", "y", **options)

    return read


def notes(table):
    return " ".join(table.attrs["notes"])


@pytest.mark.parametrize(
    "codes", [["0110", "110", "0200"], ["1E3", "10E2", "5"], [str(2**60), str(2**60 + 1), "5"]]
)
def test_labels_of_one_value_but_two_spellings_stay_apart(read, codes):
    assert read(pd.DataFrame({"a": 0, "y": codes})).y.tolist() == codes


def test_padded_codes_stay_apart_as_features_and_whole_labels_still_merge(read):
    table = read("a,b,y\n0110,01,1\n110,02,1.0\n200,03,2\n")
    assert table.to_dict("list") == {"a": ["0110", "110", "200"], "b": [1, 2, 3], "y": [1, 1, 2]}


@pytest.mark.parametrize("labels", [["TRUE", "FALSE"], [1, 2]])
@pytest.mark.parametrize("mark", ["NA", r"\N"])
def test_among_numbers_a_missing_label_is_no_class_unless_it_is_kept(read, labels, mark):
    content = pd.DataFrame({"a": 0, "y": [*labels, mark]})
    table = read(content)
    assert table.y.tolist() == labels
    assert "left out 1 row(s) without a label" in notes(table)
    assert read(content, keep=["y"]).y.tolist() == [*map(str, labels), mark]


def test_everything_in_doubt_goes_into_one_question(read):
    table = TABLE.assign(
        rank=rng.permutation(80) + 1,
        day=DAYS,
        size=TABLE.amount.astype(str).where(TABLE.index != 7, "unknown"),
        y=TABLE.y.where(TABLE.index % 3 > 0, "NA"),
    )
    with pytest.raises(ValueError, match="--keep y for classes, or --missing NA") as error:
        read(table)
    for question in ("--keep rank", "--time day", "but also 'unknown'"):
        assert question in str(error.value)
    answered = read(table, keep=["y", "rank"], drop=["day"], missing=["unknown"])
    assert answered.y.tolist() == table.y.tolist()
    assert answered["rank"].tolist() == table["rank"].tolist()
    assert answered["size"].isna().tolist() == [row == 7 for row in range(80)]
    assert set(read(table[["rate", "y"]], missing=["NA"]).y) == {"bad", "good"}


def test_a_sorted_salary_is_a_feature(read):
    salary = np.sort(rng.choice(np.arange(20_000, 90_000), 80, replace=False))
    table = read(TABLE.assign(salary=salary))
    assert table.salary.tolist() == salary.tolist()
    assert compare(table, "y", folds=2).methods[1].loss < 0.15


def test_durations_and_truth_values_are_numbers(read):
    table = read("time,is_new,y\n3:07,true,a\n12:00,FALSE,b\n1:00:05,,a\n")
    assert table.time.tolist() == [187, 720, 3605]
    assert table.is_new.tolist()[:2] == [1, 0]


def titles(separator, changes):
    names = [changes.get(row, f"Film {row % 4}") for row in range(1, 21)]
    rows = [("title", "a", "y"), *((name, "1", "ab"[row % 2]) for row, name in enumerate(names))]
    return names, "".join(separator.join(row) + "\n" for row in rows)


@pytest.mark.parametrize(
    "changes", [{3: '"Night train', 15: 'pipe 12"'}, {3: '"Night" train'}, {3: '"Night train'}]
)
def test_a_stray_quote_is_text_between_tabs_and_is_refused_between_commas(read, changes):
    names, text = titles("\t", changes)
    assert read(text).title.tolist() == names
    with pytest.raises(ValueError, match="line 4 has a quote that is not closed"):
        read(titles(",", changes)[1])


@pytest.mark.parametrize("separator", [",", "\t"])
def test_a_cell_in_quotes_may_hold_lines_separators_and_quotes(read, separator):
    cell = f'Dear all{separator}\nsee "this"{separator} a\nand that{separator} b c\nend'
    table = pd.DataFrame({"text": [cell, "plain"] * 3, "y": list("abaabb")}, dtype=object)
    assert_frame_equal(read(table.to_csv(index=False, sep=separator)), table)


@pytest.mark.parametrize(
    ("cells", "reason"),
    [
        (1001 + np.arange(80), "may number the rows"),
        (rng.permutation(80), "may number the rows"),
        ([f"C{row}" for row in range(80)], "holds text that differs in most rows"),
        *(
            (DAYS.strftime(form), "holds dates")
            for form in ("%Y-%m-%d", "%d.%m.%Y %H:%M", "%m/%d/%y", "%d-%b-%y", "%B %d, %Y")
        ),
    ],
)
def test_a_column_that_may_be_no_feature_is_asked_about(read, cells, reason):
    with pytest.raises(ValueError, match=f"'extra' {reason}: give --drop extra, or --keep extra"):
        read(TABLE.assign(extra=cells))
    assert_frame_equal(read(TABLE.assign(extra=cells), drop=["extra"]), TABLE)
    assert "extra" in read(TABLE.assign(extra=cells), keep=["extra"])


@pytest.mark.parametrize("name", ["id", "Customer ID", "loanId"])
def test_a_column_that_is_called_an_identifier_and_never_repeats_is_left_out(read, name):
    table = read(TABLE.assign(**{name: 1001 + 7 * np.arange(80), "paid": rng.random(80)}))
    assert list(table) == [*TABLE, "paid"]
    assert f"left out column {name!r}, which holds identifiers" in notes(table)


def test_an_identifier_does_not_give_a_sorted_label_away(read):
    table = TABLE.assign(customer_id=np.arange(80))
    assert compare(table, "y", folds=2).methods[1].loss > 0.3
    assert compare(read(table, keep=["customer_id"]), "y", folds=2).methods[1].loss < 0.15


@pytest.mark.parametrize(
    "rows",
    [
        f"{TABLE.amount.sum()},0.5,Total",
        "Total,12,80\nAverage,0.5,1",
    ],
)
def test_a_row_of_totals_is_no_example(read, rows):
    table = read(TABLE.to_csv(index=False) + rows)
    assert_frame_equal(table, TABLE)
    assert "totals" in notes(table)


def test_a_last_row_with_a_label_of_its_own_is_asked_about(read):
    text = TABLE.to_csv(index=False) + f"{TABLE.amount.sum()},0.5,Gesamt"
    with pytest.raises(ValueError, match="--missing Gesamt"):
        read(text)
    assert_frame_equal(read(text, missing=["Gesamt"]), TABLE)


def test_a_short_row_and_labels_that_look_alike_get_a_note(read):
    table = read("y,a,b\ngood,1,2\nbad,3\nGood.,4,5\n")
    assert "1 row(s) are short, first on line 3" in notes(table)
    assert "['Good.', 'good'] look alike" in notes(table)


def test_a_class_may_be_called_total(read):
    table = TABLE.replace("good", "Total")
    assert_frame_equal(read(table), table)


@pytest.mark.parametrize("form", ["EUR {:.0f}", "{:,.2f} EUR", "{:.0f} kg"])
def test_amounts_in_one_unit_are_numbers(read, form):
    table = read(TABLE.assign(amount=TABLE.amount.map(form.format)))
    assert_frame_equal(table, TABLE)
    assert "read column 'amount' as numbers of" in notes(table)


@pytest.mark.parametrize("units", [("EUR ", "USD "), ("$", "€"), ("EUR ", "about ")])
def test_amounts_in_several_units_are_refused(read, units):
    cells = [f"{units[row == 5]}{amount}" for row, amount in enumerate(TABLE.amount)]
    with pytest.raises(
        ValueError, match=r"column 'amount' holds numbers, but (in the units|also 'about)"
    ):
        read(TABLE.assign(amount=cells))


def test_a_workbook_is_read_with_its_own_numbers(tmp_path):
    with pd.ExcelWriter(tmp_path / "table.xlsx") as book:
        # The text has decimal commas, which must not turn the rate 0.123 into 123.
        typed = TABLE.assign(amount=TABLE.amount.map("{:.0f},0".format), rate=TABLE.rate + 1)
        pd.DataFrame(["Exported today"]).to_excel(book, sheet_name="cover")
        typed.assign(day=DAYS).to_excel(book, sheet_name="loans", startrow=2, index=False)
    table = read_table(tmp_path / "table.xlsx", "y", drop=["day"])
    assert_frame_equal(table, TABLE.assign(rate=TABLE.rate + 1))
    assert "only the sheet 'loans'" in notes(table)
    pd.DataFrame([[0, 0.5], [7, 0]], [1, 2], [1, 2]).to_excel(tmp_path / "costs.xlsx")
    assert read_costs(tmp_path / "costs.xlsx", [1, 2]) == CostMatrix([[0, 0.5], [7, 0]], [1, 2])
    (tmp_path / "table.xlsx").write_text("a,y\n")
    with pytest.raises(ValueError, match=r"cannot read .*table\.xlsx"):
        read_table(tmp_path / "table.xlsx", "y")


@pytest.mark.parametrize("separator", [" ", "\t", ","])
def test_a_table_as_r_writes_it(read, separator):
    table = TABLE.assign(town=pd.Series(["New York", "Lyon"] * 40, dtype=object))
    named = table.set_axis([str(row + 1) for row in range(80)])
    assert_frame_equal(read(named.to_csv(sep=separator, index_label=False, quoting=2)), table)


@pytest.mark.parametrize("separator", [" ", ","])
def test_costs_as_r_writes_them(separator, tmp_path):
    text = '"lend" "refuse"\n"bad" 5 0\n"good" 0 1.5\n'
    (tmp_path / "costs.txt").write_text(text.replace(" ", separator))
    expected = CostMatrix([[5, 0], [0, 1.5]], ["bad", "good"], ["lend", "refuse"])
    assert read_costs(tmp_path / "costs.txt", ["bad", "good"]) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (",bad,good,why\nbad,0,5,lost\ngood,1,0,\n", "column 'why' .* but has 'lost'"),
        (",bad,good\nbad,0,5,lost\ngood,1,0\n", "needs a name above each column"),
        (",bad,good\n,EUR,EUR\nbad,0,5\ngood,1,0\n", "a class before each row"),
        (",bad,good\nbad,0,\ngood,1,0\n", "column 'good' .* needs a number for each class"),
        (",bad,good\nbad,0,$5\ngood,1%,0\n", "several units"),
    ],
)
def test_a_cost_file_is_refused_for_the_true_reason(text, message, tmp_path):
    (tmp_path / "costs.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_costs(tmp_path / "costs.csv", ["bad", "good"])


@pytest.mark.parametrize("value", [[1, 2], {"a": 1}])
def test_a_nested_parquet_column_is_refused_by_name(value, tmp_path):
    path = tmp_path / "table.parquet"
    pd.DataFrame({"a": [1], "tags": [value], "y": ["x"]}).to_parquet(path)
    with pytest.raises(ValueError, match="column 'tags' holds lists"):
        read_table(path, "y")
    assert list(read_table(path, "y", drop=["tags"])) == ["a", "y"]


def test_the_command_passes_keep_on_to_its_code(tmp_path, capsys):
    TABLE.assign(id=np.arange(80)).to_csv(tmp_path / "table.csv", index=False)
    assert main(["compare", str(tmp_path / "table.csv"), "--label", "y", "--keep", "id"]) == 0
    printed = capsys.readouterr().out
    assert "keep=['id'])" in printed
    assert "left out" not in printed
