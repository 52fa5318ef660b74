"""LightGBM's text file, with one more header line."""

import re
from urllib.parse import quote, unquote

import lightgbm

from convfy.boosting import checksum

_ENDING = re.compile(r"\nend of parameters\n+pandas_categorical:.*\n*\Z")
_TREE = re.compile(r"^Tree=.*?\n\n\n", re.MULTILINE | re.DOTALL)


def write(booster: lightgbm.Booster, extra: str) -> bytes:
    """Return the model file, with `extra` inside it."""
    # LightGBM skips a header line whose key it does not know, if that has only one "=".
    first, rest = booster.model_to_string().split("\n", 1)
    return f"{first}\nconvfy={quote(extra, safe=' ,:[]{}')}\n{rest}".encode()


def read(content: bytes) -> tuple[lightgbm.Booster, str | None]:
    """Return the booster of a model file, and any `extra`."""
    # LightGBM finds its trees by their sizes in bytes, which other line ends would shift.
    content = content.replace(b"\r\n", b"\n")
    text = content.decode()
    if not checksum.verify(content):
        _check_structure(text)
    try:
        # Without the sizes it reads on one thread, where an error does not abort the process.
        booster = lightgbm.Booster(model_str=re.sub(r"\ntree_sizes=.*", "", text, count=1))
    except lightgbm.basic.LightGBMError as error:
        raise ValueError(str(error)) from error
    found = re.search(r"^convfy=(.*)$", text, re.MULTILINE)
    return booster, found and unquote(found[1])


def _check_structure(text: str) -> None:
    """Raise for the faults on which LightGBM would crash, hang or leave out trees."""
    if not _ENDING.search(text):
        raise ValueError("it does not end as a LightGBM model does")
    header, trees = _fields(text.partition("\n\n")[0]), _TREE.findall(text)
    if _integers(header["tree_sizes"]) != [len(tree) for tree in trees]:
        raise ValueError("its trees do not have the sizes that its header gives")
    outputs = int(header["num_class"])
    if outputs != int(header["num_tree_per_iteration"]) or outputs < 1 or len(trees) % outputs:
        raise ValueError("its trees do not make up whole rounds")
    parameters = text.partition("\nparameters:\n")[2].partition("\nend of parameters")[0]
    if not all(re.fullmatch(r"\[\w+: .*\]", line) for line in parameters.split("\n") if line):
        raise ValueError("its parameters cannot be read")
    for index, tree in enumerate(trees):
        if not _is_sound(_fields(tree), int(header["max_feature_idx"])):
            raise ValueError(f"tree {index} refers to something that is not there")


def _is_sound(tree: dict[str, str], last_feature: int) -> bool:
    leaves, features = int(tree["num_leaves"]), _integers(tree["split_feature"])
    # Each leaf, which has a negative number, and each node but the root is a child once.
    children = sorted(_integers(f"{tree['left_child']} {tree['right_child']}"))
    if leaves != len(tree["leaf_value"].split()) or leaves != len(features) + 1:
        return False
    bounds = _integers(tree.get("cat_boundaries", "0"))
    splits = zip(_integers(tree["decision_type"]), tree["threshold"].split(), strict=True)
    return (
        (leaves == 1 or children == [*range(-leaves, 0), *range(1, leaves - 1)])
        and all(0 <= feature <= last_feature for feature in features)
        and all(0 <= int(place) < len(bounds) - 1 for kind, place in splits if kind & 1)
        and bounds == sorted(map(abs, bounds))
        and bounds[-1] == len(tree.get("cat_threshold", "").split())
        and len(bounds) == int(tree["num_cat"]) + 1
    )


def _fields(block: str) -> dict[str, str]:
    return dict(re.findall(r"^(\w+)=(.*)$", block, re.MULTILINE))


def _integers(text: str) -> list[int]:
    return [int(word) for word in text.split()]
