"""Reading the numbers among a table's text cells."""

import re
from collections.abc import Collection
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

# These mark a missing cell even among text labels, where a dash or "none" may be a class.
_NO_VALUE = {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "\\n", "?"}
_NO_NUMBER = _NO_VALUE | {"none", "-", "--", "\u2013", "\u2014", "."}
_SIGN = r"[$\u20ac\u00a3\u00a5%]"
# Currency and percent signs, and the spaces and apostrophes that group digits.
_DECORATION = rf"{_SIGN}|(?<=\d)[\s'\u2019](?=\d{{3}}\b)"
# A currency's code before a number, or any word after it. "A11" and "Zone 1" are names.
_AMOUNT = r"[-+(\u2212]?[\d.,][\d.,\s'\u2019]*?\)?"
_WITH_UNIT = re.compile(
    rf"(?P<before>[A-Z]{{3}})\s+{_AMOUNT}|{_AMOUNT}\s+(?P<after>[^\W\d][\w/.]*)"
)
# With more distinct numbers than this, a column that also has text is no set of categories.
_MAX_NUMERIC_CATEGORIES = 12


def _pattern(decimal: str, group: str) -> re.Pattern[str]:
    point, digits = re.escape(decimal), rf"\d+|[1-9]\d{{0,2}}(?:{re.escape(group)}\d{{3}})+"
    return re.compile(rf"[+-]?(?:(?:{digits})(?:{point}\d*)?|{point}\d+)(?:[eE][+-]?\d+)?")


_GROUP = {".": ",", ",": "."}
_NUMBER = {decimal: _pattern(decimal, group) for decimal, group in _GROUP.items()}


class _Column:
    """The distinct cells of a text column, and what each is under either decimal mark."""

    def __init__(self, name: Any, cells: pd.Series, takes_units: bool) -> None:
        try:
            self.name, (self.codes, distinct) = name, pd.factorize(cells)
        except TypeError as error:
            raise ValueError(
                f"column {name!r} holds lists or other values that are neither numbers nor text: "
                "leave it out with --drop"
            ) from error
        self.texts = np.array([str(cell).strip() for cell in distinct], object)
        self.missing = np.array([text.lower() in _NO_NUMBER for text in self.texts], bool)
        self.unit = _shared_unit(name, self.texts[~self.missing]) if takes_units else ""
        bare = [re.sub(_DECORATION, "", text.replace(self.unit, "")) for text in self.texts]
        bare = [text.strip().replace("\u2212", "-") for text in bare]
        bare = [re.sub(r"^\((.+)\)$", r"-\1", text) for text in bare]  # an accountant's minus
        self.values = {mark: np.array([_number(text, mark) for text in bare]) for mark in _GROUP}
        # A workbook's own numbers are the same under either mark.
        self.is_typed = np.array([_is_typed_number(cell) for cell in distinct], bool)
        for values in self.values.values():
            values[self.is_typed] = np.asarray(distinct)[self.is_typed]
        readable = {mark: ~np.isnan(values) for mark, values in self.values.items()}
        self.is_number = readable["."] | readable[","]
        self.is_numeric = bool(self.is_number.any() and (self.is_number | self.missing).all())
        # The marks under which every number can be read.
        self.marks = {mark for mark in _GROUP if (readable[mark] == self.is_number).all()}

    def _merges(self, among: np.ndarray, spellings: list[Any]) -> bool:
        """Tell whether two of the cells `among` have one value, but differ in their `spellings`."""
        values = self.values[max(self.marks, default=".")][among]
        return len(set(values)) < len(set(zip(values, np.array(spellings)[among], strict=True)))

    def are_codes(self) -> bool:
        """Tell whether reading numbers would merge codes, such as 0110 and 110."""
        padding = [len(text) - len(re.sub(r"^0+(?=\d)", "", text)) for text in self.texts]
        return self._merges(self.is_number, padding)

    def are_levels(self) -> bool:
        """Tell numeric labels from names, such as 1.1 and 1.10, or 1, 2 and None."""
        # 1 and 1.0 are one class, but 1E3 and 10E2, or numbers too long for a float, are not.
        spellings = [re.sub(r"^\+|[.,]0{0,2}$|[.,](?=\d{3}\b)", "", text) for text in self.texts]
        is_named = any(text.lower() == "none" for text in self.texts)
        return not is_named and not self._merges(self.is_number, spellings)

    def spread_out(self, values: np.ndarray) -> np.ndarray:
        return np.asarray(np.append(values, np.nan)[self.codes])

    def as_text(self, missing: Collection[str]) -> np.ndarray:
        is_missing = [text.lower() in missing for text in self.texts]
        return self.spread_out(np.where(is_missing, np.nan, self.texts))

    def refuse_stray_text(self) -> None:
        odd = ~(self.is_number | self.missing)
        if odd.any() and self.is_number.sum() > max(_MAX_NUMERIC_CATEGORIES, odd.sum()):
            raise ValueError(
                f"column {self.name!r} holds numbers, but also {self.texts[odd][0]!r}: correct "
                "or empty that cell, or leave the column out with --drop"
            )

    def as_numbers(
        self, marks_elsewhere: set[str], decimal: str | None, doubted: str
    ) -> np.ndarray:
        marks = self.marks & {decimal} if decimal else self.marks
        if len(marks) == 2 and len(marks_elsewhere) == 1:
            marks = marks_elsewhere
        written = self.texts[self.is_number & ~self.is_typed]
        if len(signs := {sign for text in written for sign in re.findall(_SIGN, text)}) > 1:
            raise _several_units(self.name, signs)
        unclear = [text for text in written if set(doubted) & set(text.replace(self.unit, ""))]
        if len(marks) == 2 and unclear:
            raise ValueError(
                f"{unclear[0]!r} in column {self.name!r} could have a decimal mark or a thousands "
                "separator: say which mark is the decimal one with --decimal"
            )
        if not marks:
            mark = f"the decimal mark {decimal!r}" if decimal else "one decimal mark"
            raise ValueError(f"column {self.name!r} does not keep to {mark}")
        return self.spread_out(self.values["." if "." in marks else ","])


def _is_typed_number(cell: Any) -> bool:
    return isinstance(cell, Real) and not isinstance(cell, bool)


def _shared_unit(name: Any, texts: np.ndarray) -> str:
    """Return the unit that every cell has, or "". Refuse many amounts in several units."""
    found = [_WITH_UNIT.fullmatch(text) for text in texts if text != "0"]
    units = [it["before"] or it["after"] for it in found if it]
    if len(set(units)) == 1 and len(units) == len(found):
        return str(units[0])
    if len(units) > max(_MAX_NUMERIC_CATEGORIES, len(found) / 2):
        others = [text for text in texts if text != "0" and not _WITH_UNIT.fullmatch(text)]
        raise _several_units(name, {*units, *others[:1]})
    return ""


def _several_units(name: Any, units: set[str]) -> ValueError:
    return ValueError(
        f"column {name!r} holds amounts that do not share a unit, with {sorted(units)[:5]}: "
        "convert them to one, or leave the column out with --drop"
    )


def _number(text: str, decimal: str) -> float:
    if not _NUMBER[decimal].fullmatch(text):
        return np.nan
    return float(text.replace(_GROUP[decimal], "").replace(decimal, "."))


def with_numbers(
    table: pd.DataFrame, label: Any = None, decimal: str | None = None, keep: Collection[Any] = ()
) -> pd.DataFrame:
    """Return `table` with only float and text columns; the `label` column may also be integers.

    A text column whose cells are all numbers, or marks of a missing one, becomes floats. Notes on
    the units that were taken off are in `attrs["units"]`. In the columns `keep`, words stay words.
    """
    texts = {
        name: _Column(name, cells, takes_units=name not in (label, *keep))
        for name, cells in table.items()
        if cells.dtype.kind not in "biuf"
        and not (name == label and getattr(cells.dtype, "ordered", False))
    }
    marks = {mark for c in texts.values() if c.is_numeric and len(c.marks) == 1 for mark in c.marks}
    # Semicolons are the habit of those who write a thousand as 1.000.
    result, doubted = table.copy(), ",." if table.attrs.get("separator") == ";" else ","
    result.attrs["units"] = []
    for name, column in texts.items():
        is_numeric = column.is_numeric and not column.are_codes()
        if name == label:
            has_kept_marks = label in keep and column.missing.any()
            is_numeric = is_numeric and column.are_levels() and not has_kept_marks
        elif name not in keep:
            column.refuse_stray_text()
        if is_numeric:
            result[name] = column.as_numbers(marks, decimal, doubted)
            if column.unit:
                result.attrs["units"].append(f"read column {name!r} as numbers of {column.unit!r}")
        else:
            missing = _NO_VALUE if name == label and label not in keep else {""}
            result[name] = pd.Series(column.as_text(missing), table.index, object)
    for name, cells in table.items():
        if name not in texts and name != label:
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
