"""CUDA graphs under torch. These need a GPU, so only `make gpu-check` runs them."""

import sys
from pathlib import Path

import pytest
import torch

import bevel
import bevel.torch

sys.path.append(str(Path(__file__).parents[1] / "gpu"))
import replays

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch has no GPU")


class Gpu:
    """What tests/gpu/framework.py stands in for."""

    def put(self, array):
        return torch.from_numpy(array).cuda()

    def overwrite(self, tensor, array):
        tensor.copy_(torch.from_numpy(array))

    def get(self, tensor):
        return tensor.cpu().numpy()

    def capture(self, call):
        call()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = call()
        return result, graph.replay


@pytest.mark.parametrize("name", replays.CALLS)
def test_a_call_is_replayed_on_new_inputs(name):
    replays.check_call(Gpu(), name)


@pytest.mark.parametrize("features", [3, 40, 400])
def test_a_collection_s_features_are_kept_by_the_graph(features):
    replays.check_collection(Gpu(), features)


def test_each_replay_is_a_training_step():
    replays.check_step(Gpu())


def test_draws_advance_at_each_replay():
    replays.check_draws(Gpu())


def test_a_replay_s_fault_is_reported():
    lengths = torch.ones(4, dtype=torch.int32, device="cuda")
    _, replay = Gpu().capture(lambda: bevel.jagged.lengths_to_offsets(lengths))
    lengths[2] = -7
    replay()
    torch.cuda.synchronize()
    with pytest.raises(ValueError, match="-7"):
        bevel.gpu.synchronize()


def test_a_call_that_waits_is_refused_and_the_capture_goes_on():
    lengths, graph = torch.ones(4, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        with pytest.raises(RuntimeError, match="cannot be captured"):
            bevel.gpu.to_device(lengths, "cpu")
        offsets = bevel.jagged.lengths_to_offsets(lengths)
    graph.replay()
    assert offsets.tolist() == [0, 1, 2, 3, 4]


def test_reduce_overhead_trains_as_eager_does():
    def loss(*tensors):
        return bevel.torch.deform_conv2d(*tensors, padding=1).square().sum()

    compiled = torch.compile(loss, mode="reduce-overhead")
    for _ in range(4):
        shapes = (2, 8, 9, 9), (2, 18, 9, 9), (8, 8, 3, 3)
        tensors = [torch.randn(shape, device="cuda", requires_grad=True) for shape in shapes]
        torch.compiler.cudagraph_mark_step_begin()
        replayed = [x.clone() for x in torch.autograd.grad(compiled(*tensors), tensors)]
        torch.testing.assert_close(replayed, list(torch.autograd.grad(loss(*tensors), tensors)))
