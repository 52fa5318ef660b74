"""Reading the cells of a table, a block of rows at a time. csv, openpyxl and pyarrow parse it."""

import csv
import gzip
import os
import zlib
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias
from zipfile import BadZipFile

import openpyxl
import pandas as pd

FilePath: TypeAlias = str | os.PathLike[str]
Rows: TypeAlias = Iterator[tuple[int, list[Any]]]
"""The number of each row's first line, and its cells. An empty cell is None."""

# A later one is likelier to stand inside a cell, so it loses a tie.
_SEPARATORS = "\t;|,"
_HEAD = 100
"""The header is among this many first rows."""


class TableFile:
    """A CSV, TSV, gzip, Excel or Parquet file. Its header is the row that has most of `names`."""

    def __init__(self, path: FilePath, names: Collection[Any], encoding: str) -> None:
        if not Path(path).is_file():
            raise ValueError(f"there is no file {os.fspath(path)!r}")
        self.path, self.encoding = Path(path), encoding
        self.separator: str | None = None
        self.notes: list[str] = []
        self._names = {str(name).casefold() for name in names}

    def blocks(self, cells_at_once: int | None = None) -> Iterator[pd.DataFrame]:
        """Yield the rows under the header, with their line numbers as the index."""
        rows = self.rows()
        head = list(islice(rows, _HEAD))
        if not any(cells for _, cells in head):
            raise ValueError(f"{self.path} is empty")
        first = max(range(len(head)), key=lambda place: self._count_names(head[place][1]))
        header = [name if name is None else str(name) for name in head[first][1]]
        below = [cells for _, cells in head[first + 1 :] if any(cells)]
        if header[0] and below and all(self._has_row_name(cells, header) for cells in below):
            header.insert(0, None)
        if header[0] is None:
            self.notes.append("left out the first column, which has no name")
        data = self._data_rows(chain(head[first + 1 :], rows), header)
        size = cells_at_once and max(1, cells_at_once // len(header))
        block = dict(islice(data, size))
        while True:
            table = pd.DataFrame(list(block.values()), list(block), header, object)
            yield table.loc[:, table.columns.notna()]
            if not (block := dict(islice(data, size))):
                return

    def _count_names(self, cells: list[Any]) -> int:
        """Count the wanted names. A row of one cell is a title, unless all rows have one."""
        filled = [str(cell).casefold() for cell in cells if cell is not None]
        return 2 * len(self._names.intersection(filled)) + (len(filled) > 1)

    def _has_row_name(self, cells: list[Any], header: list[Any]) -> bool:
        """R starts each row with a name, or by default a number, that the header lacks."""
        is_one_longer = len(cells) == len(header) + 1 and cells[-1] is not None
        return is_one_longer and (self.separator != "," or str(cells[0]).isdecimal())

    def _data_rows(self, rows: Rows, header: list[Any]) -> Rows:
        """Leave out what is no data, and make each row as long as the header."""
        width, skipped, short = len(header), [], []
        unnamed = [place for place in range(1, width) if header[place] is None]
        for line, cells in rows:
            is_remark = len(cells) == 1 and width > 2
            if is_remark or cells == header or cells.count(None) == len(cells):
                skipped += [line] if cells else []
                continue
            for place in chain(unnamed, range(width, len(cells))):
                if place < len(cells) and cells[place] is not None:
                    raise ValueError(
                        f"line {line} of {self.path} has {cells[place]!r} in column {place + 1}, "
                        "which has no name in the header: is a separator in a cell without quotes?"
                    )
            short += [line] if len(cells) < width else []
            yield line, cells[:width] + [None] * (width - len(cells))
        for lines, note in (
            (
                skipped,
                "left out {} row(s) that are empty, a remark or the header, first on line {}",
            ),
            (short, "{} row(s) are short, first on line {}; their last cells count as empty"),
        ):
            if lines:
                self.notes.append(note.format(len(lines), lines[0]))

    def rows(self) -> Rows:
        """Yield all rows, also those above the header."""
        readers = {
            ".xlsx": self._sheet,
            ".xlsm": self._sheet,
            ".parquet": self._parquet,
            ".pq": self._parquet,
        }
        try:
            for line, cells in readers.get(self.path.suffix.lower(), self._text)():
                yield line, [(it.strip() or None) if isinstance(it, str) else it for it in cells]
        except UnicodeError as error:
            raise ValueError(
                f"{self.path} is not {self.encoding} text: give its --encoding"
            ) from error
        except (ValueError, LookupError, EOFError, zlib.error, BadZipFile) as error:
            raise ValueError(f"cannot read {self.path}: {error}") from error

    def _parquet(self) -> Rows:
        import pyarrow.parquet

        with pyarrow.parquet.ParquetFile(self.path) as file:
            batches = (it.to_pydict().values() for it in file.iter_batches(4096))
            rows = (row for columns in batches for row in zip(*columns, strict=True))
            yield from enumerate(chain([file.schema_arrow.names], rows))

    def _sheet(self) -> Rows:
        def most_names(sheet: Any) -> int:
            return max(map(self._count_names, islice(sheet.values, _HEAD)), default=0)

        with self.path.open("rb") as file:
            sheets = openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets
            sheet = max(sheets, key=most_names)
            if len(sheets) > 1:
                self.notes.append(f"read only the sheet {sheet.title!r}")
            yield from enumerate(sheet.values, 1)

    def _text(self) -> Rows:
        head = list(islice(self._lines(), _HEAD))

        def fit(separator: str) -> tuple[int, int]:
            rows = [[it.strip() for it in next(_reader([line], separator))] for line in head]
            counts = [self._count_names(cells) for cells in rows if len(cells) > 1]
            return max(counts, default=0), sum(counts)

        # R separates by spaces, but so do the words of any title.
        self.separator = max(_SEPARATORS, key=fit)
        if fit(self.separator)[0] <= 1 < fit(" ")[0]:
            self.separator = " "
        return self._records(self.separator)

    def _records(self, separator: str) -> Rows:
        reader, line = _reader(self._lines(), separator, strict=True), 1
        try:
            for cells in reader:
                if reader.line_num > line and _holds_rows(cells, separator):
                    raise csv.Error
                yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if separator != "\t":
                raise ValueError(
                    f"line {line} has a quote that is not closed at the end of its cell: put that "
                    "cell in quotes, and double the quotes inside it"
                ) from error
            # Many programs write TSV without quoting, so from here on a quote is text.
            rest = (text.split("\t") for text in islice(self._lines(), line - 1, None))
            yield from enumerate(rest, line)

    def _lines(self) -> Iterator[str]:
        opener: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        with opener(self.path, "rt", encoding=self.encoding.replace("utf-8", "utf-8-sig")) as file:
            yield from file


def _reader(lines: Any, separator: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _holds_rows(cells: list[str], separator: str) -> bool:
    """Tell whether two stray quotes have made one cell of whole rows."""
    gaps = len(cells) - 1
    return gaps > 1 and any(1 < cell.count("\n") == cell.count(separator) / gaps for cell in cells)
