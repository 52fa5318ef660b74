"""The cells, fixed before any test row was scored. A task's name ends with its labels."""

from pathlib import Path

from benchmarks.study.cells import Cell

PUBLISHED_RESULTS = Path(__file__).with_name("results.jsonl")
AT_0, CONVFY, SMOOTHED = "strength 0", "convfy", "convfy, smoothed"
SCALED, ATTACHED = "best scale", {"attach at 1": 1, "attach at 4": 4}
SEEDS = 0, 1, 2

_DATA_FOR_TASK = {
    "0-1, clean": ["banking77", "clinc150", "noisy_agnews"],
    "0-1, uniform": ["banking77", "clinc150", "noisy_agnews"],
    "0-1, by class": ["banking77", "noisy_agnews"],
    "0-1, people": ["noisy_agnews", "cebab"],
    "reject, clean": ["banking77"],
    "reject, people": ["noisy_agnews"],
    "hierarchy with back-off, clean": ["clinc150"],
    "hierarchy, by class": ["clinc150"],
    "ordinal, clean": ["cebab"],
    "ordinal, people": ["cebab"],
    "defer, clean": ["cebab"],
    "NDCG, clean": ["lightgbm_rank", "mq2008_part"],
}
# The short runs were added after the others had been scored.
FINE_TUNINGS = "fine-tuned", "fine-tuned briefly"
_FINE_TUNED = {
    "banking77": ["0-1, clean", "0-1, by class", "reject, clean"],
    "noisy_agnews": ["0-1, clean", "0-1, by class", "0-1, people"],
}
CELLS = [
    *(
        Cell(task, data, model)
        for model in ("linear", "network")
        for task, names in _DATA_FOR_TASK.items()
        for data in names
    ),
    *(
        Cell(task, data, model)
        for model in FINE_TUNINGS
        for data, tasks in _FINE_TUNED.items()
        for task in tasks
    ),
]


def noise_of(cell):
    return cell.task.rpartition(", ")[2]
