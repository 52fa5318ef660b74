"""The cells of the study. A cell is a data set, a task and a kind of model."""

from typing import NamedTuple

ARGMAX, BAYES = "cross-entropy, argmax", "cross-entropy, Bayes"
BLEND_AT_0, CONVFY_ALONE, CONVFY = "blend at strength 0", "convfy, best candidate", "convfy"

MODELS = ("linear", "network", "lightgbm")
LABEL_SET_TASKS = ("Hamming", "F1")

_DATA_FOR_TASK = {
    "0-1": [
        *("letter", "satimage", "segment", "vehicle", "pendigits", "dry_bean", "leaves100_margin")
    ],
    "published costs": ["german_credit", "bank_marketing_costs"],
    "random costs": ["letter", "satimage", "vehicle", "dry_bean"],
    "reject": ["letter", "satimage", "vehicle", "dry_bean"],
    "ordinal": ["winequality-red", "wine_quality_white", "car"],
    "top-3": ["letter", "leaves100_margin"],
    "Hamming": ["emotions", "scene", "yeast"],
    "F1": ["emotions", "scene", "yeast"],
    "0-1, noisy": ["letter", "satimage", "pendigits"],
}
_QUICK_DATA = ("vehicle", "german_credit", "car", "emotions")


class Cell(NamedTuple):
    task: str
    data: str
    model: str


# The boosters take one class in each row.
CELLS = [
    Cell(task, data, model)
    for model in MODELS
    for task, names in _DATA_FOR_TASK.items()
    for data in names
    if not (model == "lightgbm" and task in LABEL_SET_TASKS)
]
QUICK_CELLS = [cell for cell in CELLS if cell.data in _QUICK_DATA]
