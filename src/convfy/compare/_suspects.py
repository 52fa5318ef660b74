"""Finding the rows that are no examples, the columns that are no features, and slips in labels."""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

from convfy.compare._models import MAX_CATEGORIES

_SUBTOTAL = re.compile(r"(grand |sub[ -]?)totals?:?", re.IGNORECASE)
_SUMMARY = re.compile(r"(totals?|sum|average|mean):?", re.IGNORECASE)
# A total, an average and a count may stand under one another.
_ROWS_OF_SUMMARIES = 3

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAY = "|".join(
    [
        r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-(?:0\d|1[0-2])",
        r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?[-/]\d\d?[-/]\d\d|\d\d\.\d\d\.\d\d",
        rf"\d\d?\.?[ -]{_MONTH}[ -]\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}}",
    ]
)
_TIME = r"\d\d?:\d\d(?::\d\d(?:\.\d+)?)? ?(?:[ap]m|z|utc|[+-]\d\d:?\d\d)?"
_DATE = re.compile(rf"(?:{_DAY})(?:,?[ t]{_TIME})?|(?:\d+ days? )?{_TIME}", re.IGNORECASE)

# Fewer whole numbers than this can rise, or fill their range, by chance.
_MIN_IDENTIFIERS = 10


def named_summaries(table: pd.DataFrame, label: Any) -> np.ndarray:
    """Return a mask of the rows that the first column or the label calls a total, or the like.

    A word such as "Total" may be a name too, so it counts only if it stands once, at an end.
    """
    rows, found = np.arange(len(table)), np.zeros(len(table), bool)
    at_an_end = (rows == 0) | (rows >= len(table) - _ROWS_OF_SUMMARIES)
    for column in (table.iloc[:, 0], table[label]):
        if column.dtype.kind == "O":
            texts = pd.Series([str(cell).strip() for cell in column], dtype=object)
            found |= _matches(texts, _SUBTOTAL)
            found |= _matches(texts, _SUMMARY) & at_an_end & ~texts.duplicated(False).to_numpy()
    return found


def ends_with_sums(table: pd.DataFrame) -> bool:
    """Tell whether a number in the last row is the sum of those above it, in any language."""
    for _, column in table.select_dtypes("number").items():
        above, last = column.iloc[:-1].dropna(), column.iloc[-1:].sum()
        # A few small numbers, or numbers that cancel, can add up by chance.
        stands_out = np.count_nonzero(above) > 3 and abs(last) > 2 * above.abs().max()
        if stands_out and np.isclose(last, above.sum(), rtol=1e-6, atol=0):
            return True
    return False


def why_no_feature(column: pd.Series) -> str | None:
    """Return what a tidy column holds if a model could only misuse it, and otherwise None."""
    cells = column.dropna()
    if column.dtype != object:
        return "identifiers" if _counts_rows(cells) else None
    distinct = cells.drop_duplicates()
    if 2 * _matches(distinct, _DATE).sum() > len(distinct):
        return "dates or times"
    if len(distinct) > max(MAX_CATEGORIES, len(cells) / 2):
        return "text that differs in most rows"
    return None


def lookalikes(labels: pd.Series) -> list[str]:
    """Return the labels that differ from another only in case, letter width or a last period."""
    names = pd.Series([name for name in labels.unique() if isinstance(name, str)], dtype=object)
    plain = names.map(lambda name: unicodedata.normalize("NFKC", name).casefold().rstrip("."))
    return sorted(names[plain.duplicated(False)])


def _counts_rows(numbers: pd.Series) -> bool:
    """Tell whether whole numbers count up or down the file, or did before it was shuffled."""
    distinct = numbers.nunique()
    if distinct < max(_MIN_IDENTIFIERS, 0.9 * len(numbers)) or (numbers % 1).any():
        return False
    fill_their_range = distinct == len(numbers) and numbers.max() - numbers.min() < 1.25 * distinct
    return bool(
        numbers.is_monotonic_increasing or numbers.is_monotonic_decreasing or fill_their_range
    )


def _matches(texts: pd.Series, pattern: re.Pattern[str]) -> np.ndarray:
    return np.array([bool(pattern.fullmatch(text)) for text in texts], bool)
