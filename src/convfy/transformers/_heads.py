"""Which kinds of model the layer can serve, and where their classes lie."""

import inspect
import re
from typing import Any, NamedTuple, NoReturn

import torch

from convfy.tasks import LabelSetTask, Task


class Head(NamedTuple):
    outputs: tuple[str, ...] = ("logits",)
    """The fields of the model's output that hold scores."""
    dim: int = -1
    has_label_list: bool = False
    """Whether `config.num_labels` counts the classes."""
    has_problem_type: bool = False
    """Whether `config.problem_type` chooses the loss, which can then be for label sets."""
    has_side_heads: bool = False
    """Whether the loss may score further predictions of the same labels."""
    may_be_causal: bool = False
    has_vocabulary: bool = False


# By the end of a class's name. For "QuestionAnswering" the classes are the places in the text.
_HEADS = {
    "For(Sequence|Image|Audio|Video)Classification": Head(
        has_label_list=True, has_problem_type=True
    ),
    "For(Token|AudioFrame)Classification": Head(has_label_list=True),
    "ForSemanticSegmentation": Head(dim=1, has_label_list=True, has_side_heads=True),
    "ForQuestionAnswering(Simple)?": Head(("start_logits", "end_logits")),
    "For(MultipleChoice|NextSentencePrediction)": Head(),
    "ForMaskedLM": Head(has_vocabulary=True),
    "ForCausalLM|LMHead(Model)?|ForConditionalGeneration|EncoderDecoderModel|MarianMTModel": Head(
        may_be_causal=True, has_vocabulary=True
    ),
}


def unwrapped(model: Any) -> Any:
    """Return the model inside any wrappers of PEFT, the compiler or data parallelism."""
    if isinstance(model, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    if "_orig_mod" in getattr(model, "_modules", ()):
        return unwrapped(model._modules["_orig_mod"])
    return unwrapped(model.get_base_model()) if hasattr(model, "get_base_model") else model


def refuse(model: Any, reason: str) -> NoReturn:
    """Raise the ValueError for a model in which the layer cannot be right."""
    raise ValueError(f"convfy cannot serve {type(model).__name__}: {reason}")


def head_of(model: Any) -> Head:
    """Return the model's kind of head, or refuse the model."""
    for kind in type(model).__mro__:
        for pattern, head in _HEADS.items():
            if re.search(f"({pattern})$", kind.__name__):
                return head
    refuse(
        model,
        "it is no classifier, language model or extractive question answerer. Put a ConvFYLayer "
        "before your own cross-entropy",
    )


def check_placement(model: Any, task: Task) -> None:
    """Refuse a model whose setup does not fit the task. Each call checks the loss itself."""
    head, config = head_of(model), model.config
    arguments = inspect.signature(model.forward).parameters
    if len(head.outputs) == 2 and ("start_positions" not in arguments or "cls_index" in arguments):
        refuse(model, "its answer is not one start and one end")
    problem = getattr(config, "problem_type", None) if head.has_problem_type else None
    if isinstance(task, LabelSetTask) and not head.has_problem_type:
        refuse(model, "it has one class in each place, so the task cannot be Hamming")
    if not head.has_label_list:
        return
    if problem == "regression" or (config.num_labels == 1 and problem is None):
        refuse(model, "it is set up for regression or for a single score, not for classes")
    if problem not in (None, problem_type(task)):
        refuse(model, f"its problem_type is {problem!r}, but {task} needs {problem_type(task)!r}")
    try:
        task.check_size(config.num_labels)
    except ValueError as error:
        refuse(model, f"it has {config.num_labels} labels, and {error}")
    check_names(model, task)


def problem_type(task: Task) -> Any:
    """Return what a classifier's config calls this kind of task."""
    return f"{'multi' if isinstance(task, LabelSetTask) else 'single'}_label_classification"


def check_names(model: Any, task: Task) -> None:
    """Scores follow the model's order of labels, so a task that names them must too."""
    labels = [name for _, name in sorted(model.config.id2label.items())]
    names = [str(name) for name in task.class_names or ()]
    if sorted(names) == sorted(map(str, labels)) and names != list(map(str, labels)):
        refuse(model, f"its labels are in the order {labels}, but the task's are {names}")
