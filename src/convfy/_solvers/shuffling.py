"""Drawing a decision of top-k, precision or NDCG without writing a mixture out.

As the strength grows from 0, the shift pools neighbouring scores, and pools only ever merge. Each
item falls at the rate of its pool's average place. So the shift at the full strength is the average
shift of this random ranking: take the pools at a uniform share of the strength, and shuffle each.
"""

from collections.abc import Callable

from convfy._core.arrays import best_first, cast, take
from convfy._core.backends import Array, namespace


def shuffled_ranking(shifted: Callable[[Array], Array], scores: Array, draws: Array) -> Array:
    """Return all items in a random order, from (rows, 1 + size) uniform `draws`.

    `shifted(scores)` solves the rows, and gives the items of a pool exactly equal values.
    """
    # Dividing the scores by a share gives the pools that multiplying the strength by it would.
    pools = shifted(scores / cast(1 - draws[:, :1], scores.dtype))
    shuffled = namespace(draws).argsort(draws[:, 1:], axis=-1, stable=False)
    return take(shuffled, best_first(take(pools, shuffled)))
