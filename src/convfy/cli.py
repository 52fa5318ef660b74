"""The `convfy` command. Heavy imports wait until a command needs them."""

import argparse
import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

from convfy import __version__, tasks
from convfy.errors import ConvergenceError

_TASKS = (
    "zero-one, reject:COST, top:K, ordinal, ordinal:squared, hierarchy, macro-f1, "
    "balanced-accuracy, kappa, matthews, coverage:SHARE or selective-error:RATE"
)
_EXTRAS = {
    "lightgbm": "lightgbm",
    "xgboost": "xgboost",
    "matplotlib": "plots",
    "pyarrow": "parquet",
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        if options.command == "demo":
            import_module("convfy._demo").demo()
        elif options.command == "predict":
            _predict(options)
        else:
            _compare(options)
    except ModuleNotFoundError as error:
        if (name := (error.name or "").partition(".")[0]) not in _EXTRAS:
            raise
        return _fail(f"this needs {name}: install it, or convfy's extra [{_EXTRAS[name]}]")
    except (ValueError, OSError, ConvergenceError) as error:
        return _fail(str(error))
    except KeyboardInterrupt:
        return 130
    return 0


def _fail(message: str) -> int:
    print("convfy:", *message.split(), file=sys.stderr)
    return 2


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="convfy", description="Train models for the discrete loss they are judged by."
    )
    parser.add_argument("--version", action="version", version=f"convfy {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="show what convfy gains on handwritten digits")
    summary = "find out whether this loss helps on your table"
    add = commands.add_parser("compare", help=summary, description=summary).add_argument
    add("file", help="a CSV, TSV, gzip, .xlsx or Parquet file with a header")
    add("--label", required=True, metavar="COLUMN", help="the column to predict")
    add("--task", help=f"{_TASKS} (default: zero-one, or ordinal with --levels)")
    add("--costs", metavar="FILE", help="a table of costs: true classes down, decisions across")
    add(
        "--cost-columns",
        nargs="+",
        metavar="COLUMN",
        help="costs per row of two classes: false positive, false negative, then any "
        "true positive and true negative. Each is a column or a number",
    )
    add("--positive", metavar="CLASS", help="for --cost-columns (default: the later in order)")
    add("--ancestors", nargs="+", metavar="COLUMN", help="the label's taxonomy, from the top down")
    add("--back-off", action="store_true", help="let the answer be an inner node of the taxonomy")
    add("--groups", metavar="COLUMN", help="keep the rows of one value in one fold")
    add("--time", metavar="COLUMN", help="test on later rows than those of training")
    add("--levels", nargs="+", metavar="LEVEL", help="ordered labels, lowest first")
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    add("--drop", help="columns to leave out", **columns)
    add("--keep", help="columns to take as they are, also those of costs", **columns)
    add("--missing", nargs="+", default=[], metavar="WORD", help="words for an empty cell")
    add("--model", choices=["linear", "lightgbm", "xgboost"], default="linear")
    add("--json", action="store_true", help="print the results as JSON")
    add("--plot", metavar="FILE", help="draw the loss against the strength")
    add("--save", metavar="FILE", help="fit the winner on all rows, for convfy predict")
    _add_file_options(add)

    summary = "score a table with a model from compare --save"
    add = commands.add_parser("predict", help=summary, description=summary).add_argument
    add("model", help="the saved model")
    add("file", help="a table with the model's columns; it needs no label")
    add("--output", required=True, metavar="CSV", help="for the decisions and probabilities")
    add("--copy", help="columns to repeat in the output, such as an identifier", **columns)
    _add_file_options(add)
    return parser


def _add_file_options(add: Callable[..., object]) -> None:
    add("--decimal", choices=[".", ","], help="the decimal mark, if the file leaves it open")
    add("--encoding", default="utf-8", help="of text files, such as cp1252 or utf-16")


def _predict(options: argparse.Namespace) -> None:
    from convfy.compare._table_model import TableModel, check_output

    check_output(options.output, options.model)
    notes = TableModel.load(options.model).predict_file(
        options.file,
        options.output,
        copy=_listed(options.copy),
        decimal=options.decimal,
        encoding=options.encoding,
    )
    for note in notes:
        print("Note:", note, file=sys.stderr)


def _compare(options: argparse.Namespace) -> None:
    import pandas as pd

    from convfy._labels import bind
    from convfy.compare import read_table
    from convfy.compare._contest import compare_tidy
    from convfy.compare._splitting import Splitting
    from convfy.compare._table_model import check_output

    # What can fail without the data fails before the work.
    if options.model != "linear":
        import_module(f"convfy.{options.model}")
    if options.plot:
        import_module("convfy.plots._canvas").check_target(Path(options.plot))
    if options.save:
        check_output(options.save, options.file, options.costs)
    splitting, costs = Splitting(options.groups, options.time), _cost_columns(options)
    keep = _listed(options.keep)
    given = {
        "drop": _listed(options.drop),
        "keep": [*keep, *splitting.columns, *(it for it in costs if isinstance(it, str))],
        "missing": options.missing,
        "ancestors": _listed(options.ancestors or []),
        "decimal": options.decimal,
        "encoding": options.encoding,
    }
    reading = {name: value for name, value in given.items() if value and value != "utf-8"}
    table = read_table(options.file, options.label, **reading)
    arguments = [
        repr(options.file),
        repr(options.label),
        *(f"{k}={v!r}" for k, v in reading.items()),
    ]
    source = f"table = compare.read_table({', '.join(arguments)})"
    labels = table[options.label].to_numpy()
    goal = _goal(options, labels, costs)
    if options.task == "kappa" and options.levels:
        levels = _levels(options, labels)
        bind(tasks.Ordinal(levels=levels), labels)  # names a label that is no level
        table[options.label] = pd.Categorical(labels, levels, ordered=True)
        column = f"table[{options.label!r}]"
        source += f"\n{column} = {column}.astype('category').cat.set_categories({levels}, True)"
    result = replace(
        compare_tidy(table, options.label, goal, options.model, splitting, keep), source=source
    )
    print(json.dumps(result.to_dict(), indent=2) if options.json else result)
    if options.save:
        result.fit().save(options.save)
    if options.plot:
        import_module("convfy.plots").loss_against_strength(result).savefig(options.plot, dpi=150)


def _listed(words: list[str]) -> list[str]:
    """Take names as separate words, or as one word with commas."""
    return [name.strip() for name in words[0].split(",")] if len(words) == 1 else words


def _cost_columns(options: argparse.Namespace) -> list[Any]:
    words = _listed(options.cost_columns or [])
    if len(words) == 1 or len(words) > 4 or (options.positive and not words):
        raise ValueError("--cost-columns takes 2 to 4 columns or numbers, and --positive needs it")
    return [float(word) if _is_number(word.removeprefix("-")) else word for word in words]


def _is_number(word: str) -> bool:
    return word.replace(".", "", 1).isdecimal()


def _levels(options: argparse.Namespace, labels: Any) -> list[Any] | None:
    from convfy.compare import _cells as cells

    if not options.levels and labels.dtype == object:
        raise ValueError(f"column {options.label!r} is text: give its order with --levels")
    return cells.as_names(_listed(options.levels), labels) if options.levels else None


def _goal(options: argparse.Namespace, labels: Any, costs: list[Any]) -> Any:
    from convfy import metrics
    from convfy.compare import _cells as cells
    from convfy.compare import read_costs
    from convfy.sklearn import CostColumns

    if options.ancestors or options.back_off or options.task == "hierarchy":
        if options.task not in (None, "hierarchy") or options.costs or options.levels or costs:
            raise ValueError("--ancestors and --back-off go only with --task hierarchy")
        return tasks.Hierarchy(sorted(set(map(str, labels))), options.back_off)
    if (options.costs or costs) and (options.task or options.levels or (options.costs and costs)):
        raise ValueError("costs are a task of their own: give one kind, without --task or --levels")
    if options.costs:
        return read_costs(options.costs, labels, decimal=options.decimal, encoding=options.encoding)
    if costs and not options.positive and labels.dtype == object and len(set(labels)) == 2:
        raise ValueError(
            f"column {options.label!r} is text: name its positive class with --positive"
        )
    if costs:
        positive = cells.as_names([options.positive], labels)[0] if options.positive else None
        return replace(CostColumns(*costs), pos_label=positive)
    name = options.task or ("ordinal" if options.levels else "zero-one")
    if name in ("ordinal", "ordinal:squared"):
        return tasks.Ordinal(name.partition(":")[2] or "absolute", _levels(options, labels))
    if name == "kappa":
        _levels(options, labels)
        return metrics.QuadraticKappa()
    if options.levels:
        raise ValueError(f"--levels goes with --task ordinal or kappa, not {options.task!r}")
    plain = {
        "zero-one": tasks.ZeroOne,
        "macro-f1": metrics.MacroF1,
        "balanced-accuracy": metrics.BalancedAccuracy,
        "matthews": metrics.Matthews,
    }
    numbered = {
        "reject": tasks.Reject,
        "coverage": metrics.Coverage,
        "selective-error": metrics.SelectiveError,
    }
    kind, _, number = name.partition(":")
    if name in plain:
        return plain[name]()
    if kind == "top" and number.isdecimal():
        return tasks.TopK(int(number))
    if kind in numbered and _is_number(number):
        return numbered[kind](float(number))
    raise ValueError(f"--task must be {_TASKS}, got {options.task!r}")
