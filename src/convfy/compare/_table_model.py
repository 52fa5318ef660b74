"""A fitted model with the rules for reading its columns: scoring files, saving and loading."""

import re
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Self
from zipfile import ZIP_DEFLATED

import numpy as np
import pandas as pd

from convfy._estimators.boosting.model_file import replace_file
from convfy._labels.cost_columns import CostColumns
from convfy.compare._cells import folded, read_cell, text_of
from convfy.compare._files import FilePath, TableFile
from convfy.compare._reading import Reading, select

FORMAT = 1
# A block then takes about 25 MB, and larger ones are no faster.
_CELLS_AT_ONCE = 100_000
_NUMBER_OR_DATE = re.compile(r"[\d.,:/-]*\d([eE][-+]?\d+|%)?")
_FORMULA = re.compile(r"[=+\-@\t\r]")


@dataclass(frozen=True, eq=False)
class TableModel:
    """The winner of a comparison, fitted on all rows. `Comparison.fit` returns one."""

    pipeline: Any
    """The preprocessor and the estimator."""
    reading: Reading
    costs: CostColumns | None = None

    def predict(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return "decision" and each class's probability, for a table that `read_like` gave.

        The further guesses of top-k are "decision_2" and so on.
        """
        return self._scored(self._respelled(table))

    def _scored(self, table: pd.DataFrame) -> pd.DataFrame:
        estimator = self.pipeline[-1]
        decisions, probabilities = np.empty((0, *estimator._coding.decision_shape)), None
        if len(table):
            options = {"costs": self.costs(table, estimator.classes_)} if self.costs else {}
            features = self.pipeline[0].transform(table)
            decisions = estimator.predict(features, **options)
            probabilities = estimator.predict_proba(features, **options)
        result = pd.DataFrame(decisions, table.index)
        result.columns = ["decision", *(f"decision_{it + 1}" for it in result.columns[1:])]
        names = [f"probability_{name}" for name in estimator.classes_.tolist()]
        return pd.concat([result, pd.DataFrame(probabilities, table.index, names)], axis=1)

    def predict_file(
        self,
        path: FilePath,
        output: FilePath,
        *,
        copy: Sequence[str] = (),
        decimal: str | None = None,
        encoding: str = "utf-8",
    ) -> list[str]:
        """Write `predict` for each row of a file as CSV, after the columns `copy`. Return notes.

        Memory does not grow with the file. If a row cannot be read, `output` stays as it was.
        """
        check_output(output, path)
        if Path(output).suffix.lower() in (".xlsx", ".xls", ".parquet", ".gz", ".zip"):
            raise ValueError(f"the output is plain CSV, so it cannot be named {output}")
        file, unseen = TableFile(path, self.reading.units, encoding), Counter[Any]()
        examples: dict[Any, str] = {}
        empty = dict.fromkeys(self.reading.units)

        def scored_blocks() -> Iterator[bytes]:
            blocks = self.reading.blocks(file, decimal, self._block)
            for number, (cells, as_read) in enumerate(blocks):
                table = self._respelled(as_read)
                for name, known in self._categories().items():
                    if len(new := table[name][table[name].notna() & ~table[name].isin(known)]):
                        unseen[name] += len(new)
                        examples.setdefault(name, new.iloc[0])
                for name in table.columns[table.notna().any()]:
                    empty.pop(name, None)
                result = self._scored(table)
                for name in result.columns[result.columns.str.startswith("decision")]:
                    result[name] = result[name].map({it: _as_text(it) for it in set(result[name])})
                copied = select(cells, copy).map(_without_formula).rename(columns=_without_formula)
                result = pd.concat([copied, result], axis=1)
                yield result.to_csv(index=False, header=number == 0, float_format="%.9g").encode()

        replace_file(Path(output), scored_blocks())
        if empty:
            file.notes.append(f"the columns {list(empty)} are empty in every row")
        return file.notes + [
            f"{count} row(s) have a new category in {name!r}, such as {examples[name]!r}"
            for name, count in unseen.items()
        ]

    @property
    def _block(self) -> int:
        """How many cells to read at once. Encoding makes a row wider, and so do its classes."""
        estimator = self.pipeline[-1]
        width = estimator.n_features_in_ + 8 * len(estimator.classes_)
        return min(_CELLS_AT_ONCE, 16 * _CELLS_AT_ONCE * len(self.reading.units) // width)

    def _categories(self) -> dict[Any, np.ndarray]:
        _, encoder, names = self.pipeline[0].transformers_[1]
        return dict(zip(names, encoder.categories_, strict=True)) if len(names) else {}

    def _respelled(self, table: pd.DataFrame) -> pd.DataFrame:
        """Spell "Single" as training's "single", if just one category is so like it."""
        for name, categories in self._categories().items():
            if new := list(set(table[name].dropna()) - set(categories)):
                known = categories[pd.notna(categories)]
                by_form = pd.Series(known, folded(known))[~folded(known).duplicated(keep=False)]
                matches = by_form.reindex(folded(new)).set_axis(new).dropna()
                table = table.replace({name: matches.to_dict()})
        return table

    def save(self, path: FilePath) -> None:
        """Write a skops file. If that fails, an earlier file of that name stays whole."""
        content = {
            "convfy_format": FORMAT,
            "pipeline": self.pipeline,
            "reading": self.reading._asdict(),
            "costs": self.costs,
        }
        replace_file(Path(path), [_skops().dumps(content, compression=ZIP_DEFLATED)])

    @classmethod
    def load(cls, path: FilePath) -> Self:
        """Open what `save` wrote. A file that names any class beyond a model's own is refused."""
        data = Path(path).read_bytes()
        try:
            named = _skops().get_untrusted_types(data=data)
            content = _skops().loads(data, trusted=list(filter(_is_part_of_a_model, named)))
            version = content["convfy_format"]
        except (ModuleNotFoundError, MemoryError):
            raise
        except Exception as error:  # damage can make a parser raise anything
            raise ValueError(
                f"{path} is damaged, or is no model from convfy compare --save: {error}"
            ) from error
        if version != FORMAT:
            raise ValueError(
                f"{path} has format {version!r}, but this convfy reads {FORMAT}: upgrade it"
            )
        return cls(content["pipeline"], Reading(**content["reading"]), content["costs"])


def _skops() -> Any:
    """Import skops, which goes through all of scikit-learn and would load 200 MB of torch."""
    hidden = {"torch", "dask"} - sys.modules.keys()
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        return import_module("skops.io")
    finally:
        for name in hidden:
            del sys.modules[name]


_OTHER_PARTS = {
    "collections.OrderedDict",
    "lightgbm.basic.Booster",
    "numpy.dtype",
    "sklearn.compose._column_transformer.make_column_selector",
    "sklearn.model_selection._split.TimeSeriesSplit",
    "xgboost.core.Booster",
}
_OWN_PARTS = re.compile(
    r"convfy\.(tasks|metrics|entropies|loss|_labels|sklearn|lightgbm|xgboost)\b"
)


def _is_part_of_a_model(name: str) -> bool:
    if not _OWN_PARTS.match(name):
        return name in _OTHER_PARTS
    module, _, attribute = name.rpartition(".")
    return _OWN_PARTS.match(getattr(import_module(module), attribute).__module__) is not None


def check_output(output: FilePath, *inputs: FilePath | None) -> None:
    """Raise if writing `output` would destroy an input, or cannot succeed."""
    target = Path(output)
    if target.is_dir() or not target.parent.is_dir():
        raise ValueError(f"cannot write {target}: it must be a file in a folder that exists")
    if target.exists() and any(it and Path(it).exists() and target.samefile(it) for it in inputs):
        raise ValueError(f"{target} is an input, and will not be overwritten")


def _as_text(name: Any) -> Any:
    """Mark a name that a spreadsheet would run as a formula, or would read as a number."""
    is_marked = isinstance(name, str) and (_FORMULA.match(name) or _NUMBER_OR_DATE.fullmatch(name))
    return f"'{name}" if is_marked else name


def _without_formula(cell: Any) -> Any:
    """Return a copied cell as it was, but marked if it is a formula and no number."""
    if pd.isna(cell):
        return cell
    text = text_of(cell)
    return f"'{text}" if _FORMULA.match(text) and np.isnan(read_cell(cell)[:2]).all() else text
