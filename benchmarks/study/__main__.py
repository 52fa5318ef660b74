"""Run the cells that the results file lacks, and print the tables of docs/results.md."""

import argparse
import json
import re
import sys
from pathlib import Path

from joblib import Parallel, delayed, parallel_config

from benchmarks.study import measure, report
from benchmarks.study.cells import CELLS, QUICK_CELLS
from benchmarks.study.heads import cells as head_cells
from benchmarks.study.heads import measure as head_measure
from benchmarks.study.heads import report as head_report
from benchmarks.study.records import read_records


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    parser.add_argument("data", type=Path, help="the data folder; see docs/data.md")
    parser.add_argument("results", type=Path, help="a JSON Lines file, which gets a line per cell")
    parser.add_argument("--quick", action="store_true", help="only four small data sets")
    parser.add_argument("--heads", action="store_true", help="the study of docs/noisy-labels.md")
    parser.add_argument("--only", default="", help="a pattern for the cells: task, data, model")
    parser.add_argument("--jobs", type=int, default=-1, help="cells at once (default: all cores)")
    options = parser.parse_args(arguments)
    options.results.touch()
    done = read_records(options.results)
    cells = head_cells.CELLS if options.heads else QUICK_CELLS if options.quick else CELLS
    measuring, reporting = (head_measure, head_report) if options.heads else (measure, report)
    pending = [it for it in cells if it not in done and re.search(options.only, ", ".join(it))]
    with parallel_config("loky", inner_max_num_threads=1):
        parallel = Parallel(options.jobs, batch_size=1, return_as="generator_unordered")
        records = parallel(delayed(measuring.measure)(options.data, cell) for cell in pending)
        for count, record in enumerate(records, 1):
            with options.results.open("a") as file:
                print(json.dumps(record), file=file)
            print(
                "{}/{}: {task}, {data}, {model}".format(count, len(pending), **record),
                file=sys.stderr,
            )
    done = read_records(options.results)
    tables = reporting.tables(done)
    if options.heads:
        tables |= head_report.fine_tuning_tables(done)
    for name, table in tables.items():
        print(f"<!-- {name} -->\n{table}\n")


if __name__ == "__main__":
    main()
