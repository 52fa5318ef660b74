"""Reading the numbers among a table's text cells."""

import re
from typing import Any

import numpy as np
import pandas as pd

_MISSING = {
    "",
    "na",
    "n/a",
    "n.a.",
    "#n/a",
    "nan",
    "null",
    "none",
    "?",
    "-",
    "--",
    "\u2013",
    "\u2014",
    ".",
}
# Currency and percent signs, and the spaces and apostrophes that group digits.
_DECORATION = r"[$\u20ac\u00a3\u00a5%]|(?<=\d)[\s'\u2019](?=\d{3}\b)"
# With more distinct numbers than this, a column that also has text is no set of categories.
_MOST_NUMERIC_CATEGORIES = 12


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    point, digits = re.escape(decimal), rf"\d+|[1-9]\d{{0,2}}(?:{re.escape(group)}\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{digits})(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?")


_GROUP = {".": ",", ",": "."}
_NUMBER = {decimal: _pattern(decimal, group) for decimal, group in _GROUP.items()}


class _Column:
    """The distinct cells of a text column, and what each is under either decimal mark."""

    def __init__(self, name: Any, cells: pd.Series) -> None:
        self.name, (self.codes, distinct) = name, pd.factorize(cells)
        self.texts = np.array([str(cell).strip() for cell in distinct], object)
        self.missing = np.array([text.lower() in _MISSING for text in self.texts], bool)
        bare = [re.sub(_DECORATION, "", text).strip().replace("\u2212", "-") for text in self.texts]
        bare = [re.sub(r"^\((.+)\)$", r"-\1", text) for text in bare]  # an accountant's minus
        self.values = {mark: np.array([_number(text, mark) for text in bare]) for mark in _GROUP}
        readable = {mark: ~np.isnan(values) for mark, values in self.values.items()}
        self.is_number = readable["."] | readable[","]
        self.is_numeric = bool(self.is_number.any() and (self.is_number | self.missing).all())
        # The marks under which every number can be read.
        self.marks = {mark for mark in _GROUP if (readable[mark] == self.is_number).all()}

    def are_levels(self) -> bool:
        """Tell numeric labels from codes, such as 1.1 and 1.10, or 1, 2 and None."""
        values = self.values[max(self.marks, default=".")]
        broken = self.is_number & (values % 1 != 0)
        merges = len(set(values[broken])) < len(set(self.texts[broken]))
        return not merges and not any(text.lower() == "none" for text in self.texts)

    def spread_out(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.append(values, np.nan)[self.codes])

    def as_text(self, refuse_numbers: bool) -> np.ndarray:
        odd = ~(self.is_number | self.missing)
        if refuse_numbers and self.is_number.sum() > max(_MOST_NUMERIC_CATEGORIES, odd.sum()):
            raise ValueError(
                f"column {self.name!r} holds numbers, but also {self.texts[odd][0]!r}: correct "
                "or empty that cell, or leave the column out with --drop"
            )
        return self.spread_out(np.where(self.texts == "", np.nan, self.texts))

    def as_numbers(
        self, marks_elsewhere: set[str], decimal: str | None, doubted: str
    ) -> np.ndarray:
        marks = self.marks & {decimal} if decimal else self.marks
        if len(marks) == 2 and len(marks_elsewhere) == 1:
            marks = marks_elsewhere
        unclear = [text for text in self.texts[self.is_number] if set(doubted) & set(text)]
        if len(marks) == 2 and unclear:
            raise ValueError(
                f"{unclear[0]!r} in column {self.name!r} could have a decimal mark or a thousands "
                "separator: say which mark is the decimal one with --decimal"
            )
        if not marks:
            mark = f"the decimal mark {decimal!r}" if decimal else "one decimal mark"
            raise ValueError(f"column {self.name!r} does not keep to {mark}")
        return self.spread_out(self.values["." if "." in marks else ","])


def _number(text: str, decimal: str) -> float:
    if not _NUMBER[decimal].fullmatch(text):
        return np.nan
    return float(text.replace(_GROUP[decimal], "").replace(decimal, "."))


def with_numbers(
    table: pd.DataFrame, label: Any = None, decimal: str | None = None
) -> pd.DataFrame:
    """Return `table` with only float and text columns; the `label` column may also be integers.

    A text column whose cells are all numbers, or marks of a missing one, becomes floats.
    """
    texts = {
        name: _Column(name, cells)
        for name, cells in table.items()
        if cells.dtype.kind not in "biuf"
        and not (name == label and getattr(cells.dtype, "ordered", False))
    }
    marks = {mark for c in texts.values() if c.is_numeric and len(c.marks) == 1 for mark in c.marks}
    # Semicolons are the habit of those who write a thousand as 1.000.
    result, doubted = table.copy(), ",." if table.attrs.get("separator") == ";" else ","
    for name, cells in table.items():
        if name in texts and texts[name].is_numeric and (name != label or texts[name].are_levels()):
            result[name] = texts[name].as_numbers(marks, decimal, doubted)
        elif name in texts:
            result[name] = pd.Series(texts[name].as_text(name != label), table.index, object)
        elif name != label:
            result[name] = cells.to_numpy(float, na_value=np.nan)
    return result


def as_names(texts: list[str], classes: np.ndarray) -> list[Any]:
    """Read typed class names as the label column's were: as numbers, if those are."""
    if classes.dtype.kind not in "iuf":
        known = {str(name): name for name in set(classes.tolist())}
        return [known.get(text.strip(), text.strip()) for text in texts]
    numbers = [_number(text.strip(), "," if "," in text else ".") for text in texts]
    return [
        text if np.isnan(n) else int(n) if n.is_integer() else n
        for text, n in zip(texts, numbers, strict=True)
    ]
