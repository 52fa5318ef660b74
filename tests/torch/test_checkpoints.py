"""A criterion's settings travel with a model's checkpoint, in each way that those are stored."""

import io
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from functools import partial

import accelerate
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as distributed
import transformers
from cases import CASES
from safetensors.torch import save_file
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict

from convfy import ConvFY
from convfy.entropies import Tsallis
from convfy.tasks import CostMatrix, Ordinal, Reject, ZeroOne
from convfy.torch import ConvFYLayer, ConvFYLoss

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


FRAUD = CostMatrix([[0, 1], [50, 0]], classes=["ok", "fraud"])
DAYS = [date(2026, 1, day) for day in (1, 2, 3)]


@dataclass(frozen=True)
class Priced(ZeroOne):
    price: object = None


class PlainlyPriced(ZeroOne):
    def __init__(self, price):
        self.price = price


class Fraud(CostMatrix):
    def __init__(self, missed, currency="EUR"):
        super().__init__([[0, 1], [missed, 0]])
        self.currency = currency


DIFFERENT = {
    "classes": (FRAUD, CostMatrix([[0, 50], [1, 0]], classes=["fraud", "ok"])),
    "decisions": tuple(CostMatrix(FRAUD.costs, decisions=it) for it in (["a", "b"], ["b", "a"])),
    "dates": (Ordinal(levels=DAYS), Ordinal(levels=DAYS[::-1])),
    "float32": (Priced(np.float32(1)), Priced(np.float32(9))),
    "decimal": (Priced(Decimal(1)), Priced(Decimal(9))),
    "set": (Priced(frozenset("ab")), Priced(frozenset("ac"))),
    "task": (Priced(Reject(0.1)), Priced(Reject(0.2))),
    "matrix": (Priced(FRAUD), Priced(CostMatrix(FRAUD.costs.T, FRAUD.classes))),
    "partial": (Priced(partial(round, ndigits=1)), Priced(partial(round, ndigits=2))),
    "function": (Priced(model_with), Priced(reopened)),
    "attribute": (PlainlyPriced(1), PlainlyPriced(9)),
    "array": (PlainlyPriced(np.arange(2000)), PlainlyPriced(np.arange(2000) % 1999)),
    "subclass": (Fraud(50), Fraud(50, "USD")),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_names_and_fields_are_compared_by_value(name):
    trained, other = DIFFERENT[name]
    state = reopened(model_with(trained, strength=4).state_dict())
    with pytest.raises(ValueError, match="trained for"):
        model_with(other).load_state_dict(state)
    (same := model_with(trained)).load_state_dict(state)
    assert (same.loss.task, same.loss.strength) == (trained, 4)


def test_equal_values_load_whatever_their_type():
    for prices in [(np.float32(0.5), 0.5), (0.5, np.float32(0.5)), (np.int64(2), 2.0)]:
        saved, loading = (model_with(Priced(price)) for price in prices)
        assert not any(loading.load_state_dict(saved.state_dict()))


def test_a_subclass_keeps_its_class_and_takes_the_costs():
    for state in (model_with(Fraud(50)).state_dict(), {"loss.costs": torch.tensor(FRAUD.costs)}):
        (fresh := model_with(Fraud(7))).load_state_dict(state, strict=False)
        task = fresh.loss.task
        assert (type(task), task.currency, task.spread()) == (Fraud, "EUR", 50)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_matrix_without_names_goes_by_position(tmp_path):
    unnamed = CostMatrix(FRAUD.costs)
    for name, saved, loading in [("unnamed", unnamed, FRAUD), ("named", FRAUD, unnamed)]:
        distributed.save(model_with(saved, strength=3).state_dict(), checkpoint_id=tmp_path / name)
        state = (fresh := model_with(loading)).state_dict()
        distributed.load(state, checkpoint_id=tmp_path / name)
        fresh.load_state_dict(state)
        assert (fresh.loss.task, fresh.loss.strength) == (loading, 3)


@pytest.mark.parametrize("task", [Reject(0.1), FRAUD], ids=["reject", "matrix"])
def test_a_cut_or_damaged_state_is_named(task):
    whole = ConvFYLoss(task).state_dict()["_extra_state"]
    cut = [whole[:end] for end in range(len(whole))]
    flipped = whole ^ torch.eye(len(whole), dtype=torch.uint8)
    averaged = (whole + ConvFYLoss(task, strength=4).state_dict()["_extra_state"].float()) / 2
    for state in [*cut, *flipped, averaged, whole.repeat(2), 255 - whole, None]:
        with pytest.raises(ValueError, match="_extra_state"):
            ConvFYLoss(task).load_state_dict({"_extra_state": state})


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}, "auto"])
def test_accelerate_loads_the_settings_too(device_map, tmp_path):
    def network(task, **options):
        return torch.nn.Sequential(torch.nn.Linear(3, 3), ConvFYLayer(task, **options))

    trained, path = network(COSTS, strength=4), str(tmp_path / "model.safetensors")
    save_file(trained.state_dict(), path, {"format": "pt"})
    fresh = accelerate.load_checkpoint_and_dispatch(network(OTHER_COSTS), path, device_map)
    assert torch.equal(fresh(torch.eye(3)), trained(torch.eye(3)))
    assert not list(fresh.buffers())
    other = network(COSTS)
    other[1].entropy = "squared"
    with pytest.raises(ValueError, match="trained for"):
        accelerate.load_checkpoint_in_model(other, path, device_map and {"": "cpu"})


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
    # A distributed checkpoint loads only into a tensor of its own size.
    assert criterion.state_dict()["_extra_state"].shape == stored.shape
    line = b'{"task": ["CostMatrix", {"shape": [2, 2]}], "entropy": ["Shannon", {}]}\n'
    stored = torch.tensor([*line, *np.array([4, 0, 1, 9, 0], "<f8").tobytes()], dtype=torch.uint8)
    (criterion := ConvFYLoss(FRAUD)).load_state_dict({"_extra_state": stored})
    assert criterion.task == CostMatrix([[0, 1], [9, 0]], FRAUD.classes)
    assert criterion.state_dict()["_extra_state"].shape == stored.shape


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
