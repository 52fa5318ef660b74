"""Modules that have moved since a release. Pickles name their classes' modules, and must open."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType

# These modules have only gained an underscore.
_MARKED_PRIVATE = {
    "compare": "models report splitting",
    "metrics": "base budgets classic",
    "sklearn": "calibration classifier decision scoring tuned",
    "tasks": "defer f_beta hamming hierarchy ndcg ordinal precision reject row_costs top_k "
    "zero_one",
    "torch": "linear trainer",
    "transformers": "attaching evaluation heads",
}
_NEW_NAMES = {
    "boosting": "_estimators.boosting",
    "boosting.objective": "_estimators.boosting.objective",
    "boosting.stalls": "lightgbm",
    "labels": "_labels",
    "labels.classes": "_labels.classes",
    "labels.coding": "_labels.coding",
    "labels.cost_columns": "_labels.cost_columns",
    "labels.rows": "_labels.coding",
    "sklearn.training": "_estimators.training",
    "tasks.cost_matrix": "tasks._single_label",
    "torch.layer": "torch._modules",
    "torch.module": "torch._modules",
}
MOVED = {f"convfy.{old}": f"convfy.{new}" for old, new in _NEW_NAMES.items()} | {
    f"convfy.{package}.{name}": f"convfy.{package}._{name}"
    for package, names in _MARKED_PRIVATE.items()
    for name in names.split()
}


class MovedModules:
    """An import hook that answers each old name in `MOVED` with the module of today."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave it to Python to make the placeholder that `exec_module` replaces."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
