"""Pickles that name a module by its earlier name still open."""

import io
import pickle
from importlib import import_module

import pytest
import torch

from convfy import tasks
from convfy._moved import MOVED
from convfy.torch import ConvFYLoss


@pytest.mark.parametrize("old", MOVED)
def test_each_old_name_gives_the_module_of_today(old):
    assert import_module(old) is import_module(MOVED[old])


def test_a_pickle_with_old_names_opens():
    stored = b"cconvfy.tasks.reject\nReject\n(F0.2\nI3\ntR."
    assert pickle.loads(stored) == tasks.Reject(0.2, 3)
    assert pickle.loads(b"cconvfy.torch.module\nConvFYLoss\n.") is ConvFYLoss


def test_weights_only_loading_knows_the_old_names():
    file = io.BytesIO()
    torch.save(tasks.TopK(2), file, _use_new_zipfile_serialization=False)
    stored = file.getvalue().replace(b"convfy.tasks._top_k", b"convfy.tasks.top_k")
    assert stored != file.getvalue()
    assert torch.load(io.BytesIO(stored), weights_only=True) == tasks.TopK(2)
