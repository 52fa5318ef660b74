"""Splitting CSV and TSV text into cells, so that no quote swallows a row."""

import csv
import re
from contextlib import suppress
from functools import cached_property

import pandas as pd

# A later one is likelier to stand inside a cell, so it loses a tie.
_SEPARATORS = "\t;|,"


def split_cells(text: str, label: str | None) -> pd.DataFrame:
    """Return the cells from the first line that has `label` on, with line numbers as the index.

    The separator, which is the one beside `label` or else the one on most lines, is in `attrs`.
    """
    lines = text.split("\n")
    cell, any_separator = rf' *"?{re.escape(label or "")}"? *', f"[{_SEPARATORS}]"
    beside = rf"^{cell}({any_separator})|({any_separator}){cell}(?:\2|$)"
    if label and (found := re.search(beside, text, re.MULTILINE)):
        first, separator = text.count("\n", 0, found.start()), found[1] or found[2]
    else:
        first, separator = 0, max(_SEPARATORS, key=lambda it: sum(it in line for line in lines))
    rows = _Splitter(lines, separator, label).rows(first)
    width = max(map(len, rows.values()))
    padded = [row + [""] * (width - len(row)) for row in rows.values()]
    cells = pd.DataFrame(padded, list(rows), dtype=object)
    cells.attrs["separator"] = separator
    if short := [line for line, row in rows.items() if 1 < len(row) < len(rows[first + 1])]:
        cells.attrs["notes"] = [
            f"{len(short)} row(s) have fewer cells than the header, first on line {short[0]}; "
            "their last cells were taken to be empty"
        ]
    return cells


class _Splitter:
    def __init__(self, lines: list[str], separator: str, label: str | None) -> None:
        self._lines, self._separator, self._label = lines, separator, label
        self._padding = re.compile(rf'(?<=") +(?={re.escape(separator)}|$)')
        self._header: list[str] = []

    def rows(self, index: int) -> dict[int, list[str]]:
        """Return the rows from `lines[index]` on, each under the number of its first line."""
        rows = {}
        while index < len(self._lines):
            cells, line_count = self._row(index)
            self._header = self._header or [cell.strip() for cell in cells]
            rows[index + 1] = cells
            index += line_count
        return rows

    def _row(self, index: int) -> tuple[list[str], int]:
        plain = self._lines[index].split(self._separator)
        if '"' not in self._lines[index]:
            return plain, 1
        quoted = self._quoted_row(index)
        if self._separator == "\t":
            # Many programs write TSV without quoting, so a quote that does not fit is text.
            if not quoted or len(quoted[0]) < len(plain) == len(self._header):
                return plain, 1
        elif not quoted:
            raise ValueError(
                f"line {index + 1} has a quote that is not closed at the end of its cell: put "
                "that cell in quotes, and double the quotes inside it"
            )
        return quoted

    def _quoted_row(self, index: int) -> tuple[list[str], int] | None:
        """Return the row's cells and its number of lines, or None if its quotes are stray."""
        lines = (
            self._padding.sub("", self._lines[i]) + "\n" for i in range(index, len(self._lines))
        )
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=True, strict=True)
        try:
            cells = next(reader)
        except csv.Error:
            return None
        if reader.line_num > 1 and self._are_several_rows(index, index + reader.line_num):
            return None
        return cells, reader.line_num

    def _are_several_rows(self, start: int, stop: int) -> bool:
        """Tell whether both ends of these lines, or most of them, are whole rows with a label."""
        if self._label not in self._header:
            return False
        rows = (line.split(self._separator) for line in self._lines[start:stop])
        labelled = [self._label_of(row) in self._labels for row in rows]
        return (labelled[0] and labelled[-1]) or 2 * sum(labelled) > len(labelled)

    @cached_property
    def _labels(self) -> set[str]:
        """The labels that are found if every quote is taken at its word."""
        labels = set()
        with suppress(csv.Error):
            for row in csv.reader(self._lines, delimiter=self._separator, skipinitialspace=True):
                labels.add(self._label_of(row))
        return labels - {""}

    def _label_of(self, row: list[str]) -> str:
        place = self._header.index(str(self._label))
        return row[place].strip() if len(row) == len(self._header) else ""
