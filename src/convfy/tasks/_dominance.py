"""Finding the decisions of a cost matrix that are never needed."""

import numpy as np

_CLASSES_IN_FIRST_LOOK = 16


def undominated(costs: np.ndarray) -> np.ndarray:
    """Return the indices of the columns that no other column beats or equals for every class.

    Of equal columns the first is kept.
    """
    columns = np.ascontiguousarray(costs.T)
    # A column can only be dominated by one that comes before it in lexicographic order.
    order = np.lexsort(costs[::-1])
    kept = np.empty(len(order), dtype=np.intp)
    count = 0
    best = np.full(len(costs), np.inf)
    for candidate in order:
        column = columns[candidate]
        if not _is_dominated(column, columns, kept[:count], best):
            kept[count] = candidate
            count += 1
            np.minimum(best, column, out=best)
    return np.sort(kept[:count])


def _is_dominated(
    column: np.ndarray, columns: np.ndarray, rivals: np.ndarray, best: np.ndarray
) -> bool:
    if (column < best).any():
        return False
    # Most rivals lose on the few classes where the candidate is closest to the best cost.
    classes = np.argsort(column - best)
    start, stop = 0, _CLASSES_IN_FIRST_LOOK
    while rivals.size and start < len(classes):
        block = classes[start:stop]
        rivals = rivals[(columns[rivals[:, None], block] <= column[block]).all(axis=1)]
        start, stop = stop, 2 * stop
    return bool(rivals.size)
