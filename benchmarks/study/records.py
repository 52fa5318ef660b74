"""The results file: a line of JSON for each cell."""

import json
from pathlib import Path

from benchmarks.study.cells import Cell

PUBLISHED_RESULTS = Path(__file__).with_name("results.jsonl")


def read_records(path=PUBLISHED_RESULTS):
    """Return each cell's figures, as {cell: {method: {figure: value}}}."""
    records = map(json.loads, path.read_text().splitlines())
    return {Cell(*(it[name] for name in Cell._fields)): it["methods"] for it in records}
