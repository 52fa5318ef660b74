"""Reading the numbers among a column's cells."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

NO_VALUE = frozenset({"na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "?"})
"""Words for a missing cell. Among numbers, "none" and a dash are too."""
_NO_NUMBER = NO_VALUE | {"none", "-", "--", "\u2013", "\u2014", "."}
_TRUTH = {"true": "1", "false": "0"}
_CURRENCIES = "$\u20ac\u00a3\u00a5"
# A currency before a number, or any word after it. "A11" and "Zone 1" are names.
_AMOUNT = re.compile(
    rf"(?P<sign>[-+]?)(?P<before>[{_CURRENCIES}]|[A-Z]{{3}} )? ?"
    r"(?P<number>[-+]?[\d.,]+(?:[ '\u2019]\d{3}[\d.,]*)*(?:[eE][-+]?\d+)?)"
    rf"(?P<after> ?[{_CURRENCIES}%]| [^\W\d][\w/.]*)?"
)
_PLAIN_DECIMAL = re.compile(r"-?\d+\.(?:\d\d?|\d{4,})")
_DURATION = re.compile(r"\d+(?::[0-5]\d){1,2}(?:\.\d+)?")
_THOUSANDS = {".": ",", ",": "."}
_NUMBER = {
    mark: re.compile(
        rf"[-+]?(?=\D?\d)(?:\d*|[1-9]\d?\d?(?:\{group}\d{{3}})+)(?:\{mark}\d*)?(?:[eE].+)?"
    )
    for mark, group in _THOUSANDS.items()
}


def text_of(cell: Any) -> str:
    """Return a cell as text. A workbook may hold the code 12 as 12.0, and macOS splits accents."""
    is_whole = isinstance(cell, float) and cell.is_integer()
    return unicodedata.normalize("NFC", str(int(cell) if is_whole else cell).strip())


def folded(texts: Iterable[str]) -> pd.Index:
    """Return texts without what people vary at will: letter case and width, and a final stop."""
    return pd.Index(list(texts), dtype=str).str.normalize("NFKC").str.casefold().str.rstrip(".")


def read_cell(cell: Any) -> tuple[float, float, str]:
    """Return its number with a decimal point and with a decimal comma, or NaN; and its unit."""
    if isinstance(cell, Number | np.bool_):
        return float(cell), float(cell), ""  # type: ignore[arg-type]
    if _PLAIN_DECIMAL.fullmatch(str(cell)):  # most distinct cells, so they take a short way
        return float(cell), np.nan, ""
    text = unicodedata.normalize("NFKC", str(cell)).strip().replace("\u2212", "-")
    if text.startswith("(") and text.endswith(")"):  # an accountant's minus
        text = f"-{text[1:-1]}"
    if _DURATION.fullmatch(text):
        seconds = float(np.polyval([float(part) for part in text.split(":")], 60))
        return seconds, seconds, "m:ss"
    if not (amount := _AMOUNT.fullmatch(_TRUTH.get(text.lower(), text))):
        return np.nan, np.nan, ""
    number = amount["sign"] + re.sub("[ '\u2019]", "", amount["number"])
    with_point, with_comma = (
        float(number.replace(group, "").replace(mark, "."))
        if _NUMBER[mark].fullmatch(number)
        else np.nan
        for mark, group in _THOUSANDS.items()
    )
    return with_point, with_comma, f"{amount['before'] or ''}{amount['after'] or ''}".strip()


def units_agree(units: Collection[str]) -> bool:
    """Tell whether there is only one. People leave a currency sign out at will, but no other."""
    named = set(units) - {""}
    return len(set(units)) <= 1 or (len(named) == 1 and named <= set(_CURRENCIES))


class Cells:
    """The distinct cells of a column, as text and as numbers. `missing` are words for no value."""

    def __init__(self, column: pd.Series, missing: Collection[str] = ()) -> None:
        self.name, self._index = column.name, column.index
        try:
            self._codes, distinct = pd.factorize(column.mask(column.isin(["", *missing])))
        except TypeError as error:
            raise ValueError(f"column {self.name!r} holds lists: --drop {self.name}") from error
        self.texts = np.array([text_of(cell) for cell in distinct], object)
        read = pd.DataFrame([read_cell(cell) for cell in distinct], columns=[".", ",", "unit"])
        self._values = {mark: read[mark].to_numpy(float) for mark in _THOUSANDS}
        self.numbers = np.fmax(*self._values.values())
        is_number = ~np.isnan(self.numbers)
        self.words = [text for text in self.texts[~is_number] if text.lower() not in _NO_NUMBER]
        self.units = set(read["unit"][is_number & (self.numbers != 0)])
        self.are_numbers = bool(is_number.any()) and not self.words and units_agree(self.units)
        self.marks = {it for it in _THOUSANDS if not np.isnan(self._values[it][is_number]).any()}
        """The decimal marks with which every number can be read."""

    def as_text(self) -> pd.Series:
        return pd.Series(np.append(self.texts, np.nan)[self._codes], self._index, object)

    def as_numbers(self, file_marks: set[str]) -> pd.Series:
        """Return the numbers. A cell such as 1,234 is read with the file's one decimal mark."""
        marks = self.marks if len(self.marks) < 2 else file_marks
        unclear = list(
            self.texts[(self._values["."] != self._values[","]) & ~np.isnan(self.numbers)]
        )
        if len(self.marks) == len(marks) == 2:  # 1.234 is then the usual decimal point
            unclear = [text for text in unclear if "," in text]
        if len(marks) != 1 and len(unclear):
            raise ValueError(
                f"{unclear[0]!r} in column {self.name!r} could have a decimal mark or a thousands "
                "separator: write all numbers one way, and give --decimal"
            )
        if np.isinf(values := self._values[max(marks, default=".")]).any():
            raise ValueError(f"column {self.name!r} has an infinite value")
        return pd.Series(np.append(values, np.nan)[self._codes], self._index)


def shown_marks(columns: Iterable[Cells]) -> set[str]:
    """Return the decimal marks that some of these columns can only be read with."""
    return {mark for it in columns if it.are_numbers and len(it.marks) == 1 for mark in it.marks}


def decimal_marks(
    given: str | None, shown: set[str], separator: str | None, earlier: str | None = None
) -> set[str]:
    """Return the marks that a file may have. With none, even 1.000 may be a thousand."""
    if given or shown or earlier:
        return {given} if given else shown or {str(earlier)}
    return set() if separator == ";" else {".", ","}


def as_names(texts: list[str], classes: np.ndarray) -> list[Any]:
    """Read typed class names as the label column's were: as numbers, if those are."""
    known = {text_of(name): name for name in set(classes.tolist())}
    if classes.dtype.kind not in "iuf":
        return [known.get(text_of(text), text_of(text)) for text in texts]
    numbers = [np.fmin(*read_cell(text)[:2]).item() for text in texts]
    return [
        text if np.isnan(number) else int(number) if number.is_integer() else number
        for text, number in zip(texts, numbers, strict=True)
    ]
