"""The `convfy` command. Heavy imports wait until a command needs them."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from importlib import import_module
from importlib.metadata import version
from pathlib import Path
from typing import Any

from convfy import tasks
from convfy.errors import ConvergenceError

_TASKS = "zero-one, reject:COST, ordinal or top:K"
_EXTRAS = {"lightgbm": "lightgbm", "xgboost": "xgboost", "matplotlib": "plots"}


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    options = _parser().parse_args(arguments)
    try:
        if options.command == "demo":
            import_module("convfy.demo").demo()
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
    parser.add_argument("--version", action="version", version=f"convfy {version('convfy')}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train on handwritten digits, beside logistic regression")
    summary = "find out whether this loss helps on your table"
    add = commands.add_parser("compare", help=summary, description=summary).add_argument
    add("file", help="a CSV, TSV, gzip, .xlsx or Parquet file with a header")
    add("--label", required=True, metavar="COLUMN", help="the column to predict")
    add("--task", help=f"{_TASKS} (default: zero-one, or ordinal with --levels)")
    add("--costs", metavar="FILE", help="a table of costs: true classes down, decisions across")
    add("--levels", nargs="+", metavar="LEVEL", help="ordered labels, lowest first")
    columns: dict[str, Any] = {"nargs": "+", "action": "extend", "default": [], "metavar": "COLUMN"}
    add("--drop", help="columns to leave out", **columns)
    add("--keep", help="columns to take as they are, though a note says otherwise", **columns)
    add("--model", choices=["linear", "lightgbm", "xgboost"], default="linear")
    add("--decimal", choices=[".", ","], help="the decimal mark, if the file leaves it open")
    add("--encoding", default="utf-8", help="of text files, such as cp1252 or utf-16")
    add("--json", action="store_true", help="print the results as JSON")
    add("--plot", metavar="FILE", help="draw the loss against the strength")
    return parser


def _compare(options: argparse.Namespace) -> None:
    from convfy.compare import read_table
    from convfy.compare.contest import compare_tidy

    # What can fail without the data fails before the work.
    if options.model != "linear":
        import_module(f"convfy.{options.model}")
    if options.plot:
        import_module("convfy.plots.canvas").check_target(Path(options.plot))
    given = {
        "drop": _listed(options.drop),
        "keep": _listed(options.keep),
        "decimal": options.decimal,
        "encoding": options.encoding,
    }
    reading = {name: value for name, value in given.items() if value and value != "utf-8"}
    table = read_table(options.file, options.label, **reading)
    task = _task(options, table[options.label].to_numpy())
    progress = partial(print, file=sys.stderr, flush=True)
    result = compare_tidy(table, options.label, task, options.model, progress)
    arguments = [
        repr(options.file),
        repr(options.label),
        *(f"{k}={v!r}" for k, v in reading.items()),
    ]
    result = replace(result, source=f"table = compare.read_table({', '.join(arguments)})")
    print(json.dumps(result.to_dict(), indent=2) if options.json else result)
    if options.plot:
        import_module("convfy.plots").loss_against_strength(result).savefig(options.plot, dpi=150)


def _listed(words: list[str]) -> list[str]:
    """Take names as separate words, or as one word with commas."""
    return [name.strip() for name in words[0].split(",")] if len(words) == 1 else words


def _task(options: argparse.Namespace, labels: Any) -> tasks.Task:
    from convfy.compare import cells, read_costs

    if options.costs:
        if options.task or options.levels:
            raise ValueError("--costs is a task of its own: leave out --task and --levels")
        return read_costs(options.costs, labels, decimal=options.decimal, encoding=options.encoding)
    kind, _, number = (options.task or ("ordinal" if options.levels else "zero-one")).partition(":")
    if kind == "ordinal" and not number:
        if not options.levels and labels.dtype == object:
            raise ValueError(f"column {options.label!r} is text: give its order with --levels")
        return tasks.Ordinal(
            levels=options.levels and cells.as_names(_listed(options.levels), labels)
        )
    if options.levels:
        raise ValueError(f"--levels goes with --task ordinal, not {options.task!r}")
    if kind == "zero-one" and not number:
        return tasks.ZeroOne()
    if kind == "top" and number.isdecimal():
        return tasks.TopK(int(number))
    if kind == "reject" and number.replace(".", "", 1).isdecimal():
        return tasks.Reject(float(number))
    raise ValueError(f"--task must be {_TASKS}, got {options.task!r}")
