"""XGBoost's JSON or UBJSON file, with one more attribute."""

import json
from collections.abc import Iterable, Sized
from itertools import accumulate
from typing import Any

import xgboost

from convfy.boosting import checksum, ubjson
from convfy.boosting.features import Categories


def write(booster: xgboost.Booster, extra: str, is_json: bool) -> bytes:
    """Return the model file, with `extra` inside it."""
    booster = booster.copy()
    booster.set_attr(convfy=extra)
    return bytes(booster.save_raw("json" if is_json else "ubj"))


def read(content: bytes) -> tuple[xgboost.Booster, str | None]:
    """Return the booster of a model file, and any `extra`."""
    content = content.rstrip()  # an editor may have added a line end
    if not checksum.verify(content):
        _check_structure(ubjson.loads(content) if content[:2] == b"{L" else json.loads(content))
    booster = xgboost.Booster(model_file=bytearray(content))
    extra = booster.attr("convfy")
    booster.set_attr(convfy=None)
    return booster, extra


def name_categories(booster: xgboost.Booster, categories: Categories) -> None:
    """Tell the booster which text each index stands for, so that it recodes a DataFrame.

    XGBoost has no call for this, but its model format has a place for the names.
    """
    columns = [categories.get(place, []) for place in range(booster.num_features())]
    # XGBoost mixes up names that are not ASCII. With only an empty name it refuses them all.
    columns = [names if "".join(names).isascii() else [""] for names in columns]
    document = json.loads(booster.save_raw("json"))
    _model(document)["cats"] = {
        "enc": [
            {"offsets": _offsets(names) if names else [], "values": list("".join(names).encode())}
            for names in columns
        ],
        "feature_segments": _offsets(columns),
        "sorted_idx": [index for names in columns for index in range(len(names))],
    }
    booster.load_model(bytearray(json.dumps(document).encode()))


def _offsets(parts: Iterable[Sized]) -> list[int]:
    return list(accumulate(map(len, parts), initial=0))


def _model(document: Any) -> Any:
    booster = document["learner"]["gradient_booster"]
    return booster.get("gbtree", booster)["model"]  # DART holds its trees one level down


def _check_structure(document: Any) -> None:
    """Raise for the faults on which XGBoost would crash, hang or leave out trees."""
    model, sizes = _model(document), document["learner"]["learner_model_param"]
    trees, rounds = model["trees"], model["iteration_indptr"]
    outputs = max(int(sizes["num_target"]), int(sizes["num_class"]))
    if not (
        [tree["id"] for tree in trees] == list(range(len(trees)))
        and all(0 <= output < outputs for output in model["tree_info"])
        and rounds == sorted({0, *rounds, len(trees)})
    ):
        raise ValueError("its trees do not make up whole rounds")
    for index, tree in enumerate(trees):
        if not _is_sound(tree, int(sizes["num_feature"])):
            raise ValueError(f"tree {index} refers to something that is not there")


def _is_sound(tree: dict[str, Any], features: int) -> bool:
    nodes = len(tree["parents"])
    # A tree with several outputs in each leaf keeps something else in a leaf's right child.
    sides = enumerate(zip(tree["left_children"], tree["right_children"], strict=True))
    splits = {node: pair for node, pair in sides if pair[0] != -1}
    children = [child for pair in splits.values() for child in pair]
    ends = list(accumulate(tree["categories_sizes"], initial=0))
    return (
        len(tree["base_weights"]) == nodes * max(1, int(tree["tree_param"]["size_leaf_vector"]))
        and len(set(children)) == len(children)
        and all(0 < child < nodes for child in children)
        and all(right == left + 1 for left, right in splits.values())
        and all(0 <= parent < nodes for parent in tree["parents"][1:])
        and all(0 <= tree["split_indices"][node] < features for node in splits)
        and tree["categories_nodes"]
        == [node for node, kind in enumerate(tree["split_type"]) if kind]
        and [*tree["categories_segments"], len(tree["categories"])] == ends
        and all(0 <= category < 2**24 for category in tree["categories"])
    )
