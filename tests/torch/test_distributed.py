"""Two processes give what one gives: with DistributedDataParallel, and with DTensors."""

import itertools
import multiprocessing

import pytest
import torch
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.nn import Sequential
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from convfy.tasks import CostMatrix, Hamming, Reject, TopK
from convfy.torch import ConvFYLoss, linear_conv_fy_loss

COSTS = CostMatrix([[1, 2, 1001], [3, 0, 400], [700, 900, 2]])


def check_data_parallel(rank):
    features, labels = torch.randn(8, 3).double(), torch.randint(3, (8,))
    model, grads = torch.nn.Linear(3, 3).double(), []
    for wrap, rows in ((Sequential, slice(None)), (DistributedDataParallel, slice(rank, None, 2))):
        model.zero_grad()
        network = wrap(model)
        scores, tasks = network(features[rows]), (None, Reject(0.3), COSTS)
        sum(ConvFYLoss(task)(scores, labels[rows]) for task in tasks).backward()
        grads.append(model.weight.grad.clone())
    assert_close(*grads)


def assert_same_when_sharded(function, mesh, *placed):
    """Compare the result, and its gradient for the first tensor."""
    plain = [tensor.clone() for tensor, _ in placed]
    sharded = [distribute_tensor(tensor, mesh, [place]) for tensor, place in placed]
    expected, found = (function(it[0].requires_grad_(), *it[1:]) for it in (plain, sharded))
    assert_close(found.full_tensor(), expected)
    if expected.requires_grad:
        expected.square().sum().backward()
        found.square().sum().backward()
        assert_close(sharded[0].grad.full_tensor(), plain[0].grad)


def check_dtensors():
    mesh = init_device_mesh("cpu", (2,))
    scores, labels = torch.randn(5, 3, 7).double(), torch.randint(3, (5, 7))
    labels[0] = -100  # the processes count different numbers of rows
    places = (Shard(0), Shard(0)), (Shard(2), Shard(1)), (Shard(1), Replicate())
    for (across, rows), reduction in itertools.product(places, ["mean", "sum", "none"]):
        criterion = ConvFYLoss(COSTS, reduction=reduction, weight=torch.tensor([1.0, 2, 3]))
        for target in ((labels, rows), (scores.softmax(1).flip(0), across)):
            assert_same_when_sharded(criterion, mesh, (scores, across), target)
        costs = torch.rand(5, 7, 3, 3), rows
        assert_same_when_sharded(criterion, mesh, (scores, across), (labels, rows), costs)
        sets = (scores > 0).flip(0).double(), across
        assert_same_when_sharded(
            ConvFYLoss(Hamming(), reduction=reduction), mesh, (scores, across), sets
        )
    for task in (None, TopK(2), Hamming()):
        for method in (ConvFYLoss(task).predict, ConvFYLoss(task).predict_proba):
            assert_same_when_sharded(method, mesh, (scores, Shard(2)))
    by_rows = (scores, Shard(0)), (labels, Shard(0))
    compiled = torch.compile(ConvFYLoss(), fullgraph=True, backend="aot_eager")
    assert_same_when_sharded(compiled, mesh, (scores[:4], Shard(0)), (labels[:4], Shard(0)))
    head = (torch.randn(4, 5).double(), Shard(0)), (scores[..., 0].T, Replicate())
    assert_same_when_sharded(linear_conv_fy_loss, mesh, *head, (labels[1, :4], Shard(0)))
    with pytest.raises(TypeError, match="input is a DTensor, so target must be one too"):
        assert_same_when_sharded(lambda it, _: ConvFYLoss()(it, labels), mesh, *by_rows)


def check(rank, folder):
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.manual_seed(0)
    check_data_parallel(rank)
    check_dtensors()
    torch.distributed.destroy_process_group()


def test_two_processes_give_the_results_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Both processes are forked from a fresh one, so torch is imported once.
    multiprocessing.set_forkserver_preload(["convfy.torch", "torch.distributed.tensor", "numba"])
    torch.multiprocessing.start_processes(check, (tmp_path,), 2, start_method="forkserver")
