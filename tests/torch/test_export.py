"""The layer, `predict` and `predict_proba` under the compiler, `torch.export` and ONNX."""

import math
import subprocess
import sys

import onnxruntime
import pytest
import torch
from cases import CASES, draw_scores, rng_for
from torch.testing import assert_close

from convfy import tasks
from convfy.torch import ConvFYLayer, ConvFYLoss

# torch's exporters warn of their own deprecated parts.
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

IN_ONNX = ["zero-one", "reject-0.2", "top-3", "ordinal-quantile", "hamming-by-label"]
IN_ONNX += ["matrix-wide", "hierarchy"]
BUILT_IN = [*IN_ONNX, "precision-2", "ndcg", "f2-capped", "defer"]
BATCH = ({0: torch.export.Dim.DYNAMIC},)


class Head(torch.nn.Module):
    def __init__(self, task, methods=("predict", "predict_proba", "layer")):
        super().__init__()
        self.criterion = ConvFYLoss(task, strength=2)
        is_served = isinstance(task, tasks.SingleLabelTask | tasks.Hamming)
        self.layer = ConvFYLayer(task, strength=2) if is_served else torch.nn.Identity()
        self.methods = methods
        self.eval()

    def forward(self, scores):
        return tuple(
            self.layer(scores) if name == "layer" else getattr(self.criterion, name)(scores)
            for name in self.methods
        )


def scores_for(name):
    scores = torch.tensor(draw_scores(rng_for(name), CASES[name].size, ties=False)).float()
    scores[1, 0], scores[2, 1] = -math.inf, math.nan
    return scores


@pytest.mark.parametrize("name", BUILT_IN)
@pytest.mark.full(when=lambda case: case.name not in ("reject-0.2", "matrix-wide", "ndcg", "defer"))
def test_compiled_and_exported_with_a_dynamic_batch(name):
    torch.compiler.reset()
    head, scores = Head(CASES[name].task), scores_for(name)
    program = torch.export.export(head, (scores[:3],), dynamic_shapes=BATCH, strict=name == "ndcg")
    compiled = torch.compile(head, fullgraph=True, dynamic=True, backend="aot_eager")
    for run in (compiled, program.module(), program.run_decompositions().module()):
        for rows in (scores, scores[:7]):
            assert_close(run(rows), head(rows), equal_nan=True)


@pytest.mark.parametrize("name", ["top-3", "hamming"])
@pytest.mark.full(when=lambda case: case.name == "top-3")
def test_compiled_gradients_on_images(name):
    torch.compiler.reset()
    head, scores = Head(CASES[name].task), torch.randn(2, CASES[name].size, 4, 4).requires_grad_()
    vectors = torch.randn(2, *scores.shape).unbind()
    backend = "inductor" if name == "top-3" else "aot_eager"
    found, expected = torch.compile(head, fullgraph=True, backend=backend)(scores), head(scores)
    assert_close(found, expected)
    assert_close(*(torch.autograd.grad(it[1:], scores, vectors) for it in (found, expected)))


def test_a_saved_program_runs_in_another_process(tmp_path):
    head, scores = Head(CASES["matrix-wide"].task), scores_for("matrix-wide")
    program = torch.export.export(head, (scores[:3],), dynamic_shapes=BATCH)
    torch.export.save(program, tmp_path / "head.pt2")
    torch.save((scores, head(scores)), tmp_path / "expected.pt")
    code = (
        "import torch, convfy.torch; scores, expected = torch.load('expected.pt');"
        "found = torch.export.load('head.pt2').module()(scores);"
        "torch.testing.assert_close(found, expected, equal_nan=True)"
    )
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def test_a_trace_does_not_freeze_its_example():
    head, scores = Head(tasks.Reject(0.2)), scores_for("reject-0.2")
    traced = torch.jit.trace(head, scores[3:6], check_trace=False)
    assert_close(traced(scores), head(scores), equal_nan=True)


@pytest.mark.parametrize("name", IN_ONNX)
@pytest.mark.full(when=lambda case: case.name != "matrix-wide")
def test_onnx_holds_standard_operators_and_gives_the_same(name):
    head = Head(CASES[name].task)
    scores = scores_for(name)
    source = (
        torch.export.export(head, (scores,), dynamic_shapes=BATCH)
        if name in ("top-3", "hierarchy")
        else head
    )
    model = torch.onnx.export(
        source, (scores[:3],), dynamic_shapes=BATCH, verbose=False
    ).model_proto
    assert {node.domain for node in model.graph.node} == {""}
    found = onnxruntime.InferenceSession(model.SerializeToString()).run(
        None, {"scores": scores.numpy()}
    )
    assert_close(
        tuple(map(torch.tensor, found)), head(scores), rtol=1e-5, atol=2e-5, equal_nan=True
    )


@pytest.mark.parametrize("strength", [0, 4])
@pytest.mark.full(when=lambda case: case.strength == 0)
def test_onnx_takes_images_costs_per_row_and_smoothing(strength):
    class Pixels(torch.nn.Module):
        def forward(self, scores, costs):
            criterion = ConvFYLoss(strength=strength, label_smoothing=0.1)
            return criterion.predict(scores, costs), ConvFYLayer(strength=strength)(scores, costs)

    torch.manual_seed(0)
    inputs = torch.randn(5, 3, 2, 4), torch.rand(5, 2, 4, 3, 3)
    program = torch.onnx.export(
        Pixels().eval(), tuple(it[:2] for it in inputs), dynamic_shapes=2 * BATCH, verbose=False
    )
    assert_close(tuple(program(*inputs)), Pixels()(*inputs), rtol=1e-4, atol=1e-4)


def test_what_cannot_be_exported_says_why():
    scores = torch.zeros(3, 4)
    with pytest.raises(Exception, match="NDCG cannot be exported to ONNX"):
        torch.onnx.export(Head(CASES["ndcg"].task), (scores,), verbose=False)
    with pytest.raises(TypeError, match="strength as a number"):
        torch.export.export(ConvFYLayer(strength=torch.tensor(1.0)), (scores,))
    with pytest.raises(TypeError, match="LabelRanking is neither built in nor"):
        torch.export.export(Head(CASES["own-label-ranking"].task), (torch.zeros(3, 9),))
