"""A criterion's settings travel with a model's checkpoint, in each way that those are stored."""

import io

import pytest
import torch
import torch.distributed.checkpoint as distributed
import transformers
from cases import CASES
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from convfy import ConvFY
from convfy.entropies import Tsallis
from convfy.tasks import CostMatrix, Reject
from convfy.torch import ConvFYLoss

COSTS = CostMatrix([[1, 2, 1001], [3, 0, 400], [700, 900, 2.1]])
OTHER_COSTS = CostMatrix(1 - torch.eye(3))


def model_with(task=None, **options):
    return torch.nn.ModuleDict({"net": torch.nn.Linear(3, 3), "loss": ConvFYLoss(task, **options)})


def reopened(value):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_costs_and_strength_are_restored_and_keep_their_precision():
    state = reopened(model_with(COSTS, strength=0.3).half().bfloat16().state_dict())
    for stored in (state, {key: value.half() for key, value in state.items()}):
        fresh = model_with(OTHER_COSTS)
        fresh.load_state_dict(stored)
        assert (fresh.loss.task, fresh.loss.strength) == (COSTS, 0.3)


@pytest.mark.parametrize(
    "other",
    [{"task": Reject(0.3)}, {"task": None}, {"task": Reject(0.1), "entropy": "squared"}],
    ids=["cost", "task", "entropy"],
)
def test_another_task_or_entropy_is_refused(other):
    state = model_with(Reject(0.1), strength=4).state_dict()
    with pytest.raises(ValueError, match=r'trained for .*"Reject", {"cost": 0.1}.*"Shannon"'):
        model_with(**other).load_state_dict(state)
    model_with(Reject(0.1, n_classes=3)).load_state_dict(state)


def test_checkpoints_without_settings_load():
    state = torch.nn.Linear(3, 3).state_dict(prefix="net.")
    plain, with_costs = model_with(Reject(0.3), strength=2), model_with(OTHER_COSTS, strength=2)
    plain.load_state_dict(state)
    assert (plain.loss.task, plain.loss.strength) == (Reject(0.3), 2)
    assert with_costs.load_state_dict(state, strict=False).missing_keys == ["loss._extra_state"]
    with_costs.load_state_dict(state | {"loss.costs": torch.tensor(COSTS.costs)})
    assert (with_costs.loss.task, with_costs.loss.strength) == (COSTS, 2)


def test_the_stored_form_stays_readable():
    line = b'{"task": ["Reject", {"cost": 0.1}], "entropy": ["Shannon", {}]}\n'
    criterion = ConvFYLoss(Reject(0.1))
    stored = torch.tensor([*line, 0, 0, 0, 0, 0, 0, 16, 64], dtype=torch.uint8)
    criterion.load_state_dict({"_extra_state": stored})
    assert criterion.strength == 4


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_distributed_checkpoints(tmp_path):
    distributed.save(get_model_state_dict(model_with(COSTS, strength=0.3)), checkpoint_id=tmp_path)
    fresh = model_with(OTHER_COSTS)
    state = get_model_state_dict(fresh)
    distributed.load(state, checkpoint_id=tmp_path)
    set_model_state_dict(fresh, state)
    assert (fresh.loss.task, fresh.loss.strength) == (COSTS, 0.3)


class Classifier(transformers.DistilBertForSequenceClassification):
    def __init__(self, config):
        super().__init__(config)
        self.criterion = ConvFYLoss(OTHER_COSTS)


def test_from_pretrained(tmp_path):
    config = transformers.DistilBertConfig(vocab_size=5, dim=4, hidden_dim=4, n_layers=1, n_heads=1)
    transformers.DistilBertModel(config).save_pretrained(tmp_path / "backbone")
    model = Classifier.from_pretrained(tmp_path / "backbone")
    assert model.criterion.task == OTHER_COSTS
    model.criterion = ConvFYLoss(COSTS, strength=0.3)
    model.save_pretrained(tmp_path / "trained")
    criterion = Classifier.from_pretrained(tmp_path / "trained", dtype=torch.bfloat16).criterion
    assert (criterion.task, criterion.strength) == (COSTS, 0.3)


@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("own")])
def test_built_in_settings_open_under_weights_only_loading(name):
    loss = ConvFY(CASES[name].task, 2, Tsallis())
    loss.predict(torch.zeros(CASES[name].size))  # this fills the task's caches
    settings = {"task": loss.task, "entropy": loss.entropy, "loss": loss}
    assert reopened(settings) == settings
