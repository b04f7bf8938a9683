"""Tracers and autograd give the right answer or an error, where they cannot see into a call."""

import warnings

import pytest
import torch
import torchvision
from every_call import contents, every_call, with_each_array
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import bevel.torch
from bevel import embedding, jagged
from bevel import quantized as q

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning",
    "ignore::FutureWarning",
    "ignore::DeprecationWarning",
    "ignore:There is a performance drop",
)


class Wrapped(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


RECORDERS = {
    "jit.trace": lambda f, x: torch.jit.trace(f, x, check_trace=False),
    "make_fx": lambda f, x: make_fx(f)(x),
    "make_fx fake": lambda f, x: make_fx(f, tracing_mode="fake", _allow_non_fake_inputs=True)(x),
    "make_fx pre-dispatch": lambda f, x: make_fx(f, pre_dispatch=True)(x),
    "export": lambda f, x: torch.export.export(Wrapped(f), (x,)).module(),
}
OFFSETS = torch.tensor([0, 1, 3])


def random(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


OFFSET, WEIGHT, PACKED = random(1, 2, 2, 2), random(1, 2, 1, 1), random(1, 2, 2, 3)
LEVELS, POINTS = torch.tensor([[1, 2]]), random(1, 1, 2, 1, 1, 2)
OPERATORS = {
    "deform_conv2d": lambda x: bevel.torch.deform_conv2d(x, OFFSET, WEIGHT),
    "attention": lambda x: bevel.torch.multi_scale_attention(x, LEVELS, POINTS, POINTS[..., 0]),
    "dcn": lambda x: bevel.torch.dcn_v4(x, PACKED, 1),
    "fake_quantize": lambda x: bevel.torch.fake_quantize(x, 0.01, 0),
}


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return every_call(tmp_path_factory.mktemp("calls"), torch.from_numpy)


def tensors_in(result):
    if isinstance(result, list | tuple):
        return [x for part in result for x in tensors_in(part)]
    return [result] if isinstance(result, torch.Tensor) else []


@pytest.mark.parametrize("recorder", ["jit.trace", "make_fx", "make_fx pre-dispatch"])
def test_no_call_becomes_a_constant(calls, recorder):
    def run_all(x):
        for call in calls:
            if any(isinstance(a, torch.Tensor | q.QTensor) for a in call.args):
                with pytest.raises(RuntimeError, match="would keep its result as a constant"):
                    call()
        return x + 1

    RECORDERS[recorder](run_all, torch.ones(1))


@pytest.mark.parametrize("recorder", ["make_fx fake", "export"])
def test_fake_inputs_are_refused(recorder):
    with pytest.raises(TypeError, match="FakeTensor"):
        RECORDERS[recorder](lambda x: q.fake_quantize(x[1:], 0.1, 0), random(4))


def test_compiled_code_calls_out():
    def pool(x):
        return q.fake_quantize(x * 2, 0.1, 0) + 1

    compiled = torch.compile(pool, backend="aot_eager")
    with warnings.catch_warnings(action="ignore"):  # that the graph breaks
        for x in (random(3), 1 - random(3)):
            assert torch.equal(compiled(x), pool(x))
        with pytest.raises(RuntimeError, match="requires a gradient"):
            compiled(random(3).requires_grad_())


def test_modes_that_record_nothing_are_no_obstacle():
    with FlopCounterMode(display=False), torch.device("cpu"):
        assert jagged.segment_sum(torch.ones(3), OFFSETS).tolist() == [1, 2]


@pytest.mark.parametrize("recorder", RECORDERS)
@pytest.mark.parametrize("name", OPERATORS)
def test_torch_operators_are_recorded(recorder, name):
    x = random(1, 2, 2, 2)
    recorded = RECORDERS[recorder](lambda x: OPERATORS[name](x), x)
    assert torch.equal(recorded(1 - x), OPERATORS[name](1 - x))


@pytest.mark.parametrize("name", OPERATORS)
def test_torch_operators_refuse_tangents(name):
    operator, x = OPERATORS[name], random(1, 2, 2, 2)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="has a tangent"):
        operator(forward_ad.make_dual(x, x))
    for function in (operator, lambda x: torch.func.vmap(operator)(x[None])):
        with pytest.raises(RuntimeError, match="has a tangent"):
            torch.func.jvp(function, (x,), (x,))
    # On constants, and under other transforms, they work.
    _, tangent = torch.func.jvp(
        lambda gain: gain * operator(x), (torch.ones(()),), (torch.ones(()),)
    )
    assert torch.equal(tangent, operator(x))
    assert torch.equal(torch.func.vmap(operator)(torch.stack([x, -x]))[1], operator(-x))


def test_torchvision_s_operator_refuses_a_tangent_under_enable():
    x = random(1, 2, 2, 2)
    bevel.torch.enable()
    try:
        with pytest.raises(RuntimeError, match="has a tangent"):
            torch.func.jvp(lambda x: torchvision.ops.deform_conv2d(x, OFFSET, WEIGHT), (x,), (x,))
    finally:
        bevel.torch.disable()


def test_no_call_drops_a_tangent(calls):
    def dual(x):
        return forward_ad.make_dual(x, x) if x.is_floating_point() else None

    with forward_ad.dual_level():
        for call in calls:
            for _, with_dual in with_each_array(call, torch.Tensor, dual):
                with pytest.raises(RuntimeError, match="has a tangent"):
                    with_dual()


def test_no_call_drops_a_gradient(calls):
    def tracked(x):
        return x.clone().requires_grad_() if x.is_floating_point() else None

    refused, cut = [], []
    for call in calls:
        for place, with_tracked in with_each_array(call, torch.Tensor, tracked):
            with torch.no_grad():
                assert contents(with_tracked()) == contents(call())
            try:
                floats = [x for x in tensors_in(with_tracked()) if x.is_floating_point()]
                cut += [place] if floats and not any(x.requires_grad for x in floats) else []
            except RuntimeError as error:
                refused.append(str(error))
    assert len(refused) > 20
    assert all("requires a gradient" in message for message in refused)
    assert [place for place in cut if "lambda" not in place] == []  # those copy weights


def test_a_parameter_serves_until_a_backward_pass_reaches_it():
    module, ids = torch.nn.EmbeddingBag(4, 2, mode="sum"), torch.tensor([[0, 3]])
    for table in (module.weight, module.weight[:], embedding.Table.wrap(module.weight)):
        pooled = embedding.bag(table, ids)
        assert torch.equal(pooled, module(ids))
        with pytest.raises(RuntimeError, match="the table requires a gradient"):
            pooled.relu_().sum().backward()


def test_out_and_numbers_lose_no_gradient():
    out, x = torch.zeros(2), torch.nn.Parameter(torch.ones(3))
    with pytest.raises(RuntimeError, match="values requires a gradient"):
        jagged.segment_sum(x, OFFSETS, out=out)
    assert out.tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="padding_value requires a gradient"):
        jagged.to_padded_dense(x.detach(), OFFSETS, 2, x[0])
    with pytest.raises(RuntimeError, match="scale requires a gradient"):
        q.fake_quantize(x.detach(), x[0], 0.0, learnable=True)


def test_a_function_of_the_callers_may_supply_the_derivatives():
    class Sum(torch.autograd.Function):
        @staticmethod
        def forward(context, x):
            return jagged.segment_sum(x, OFFSETS)

        @staticmethod
        def jvp(context, tangent):
            return jagged.segment_sum(tangent, OFFSETS)

        @staticmethod
        def backward(context, gradient):
            return gradient.repeat_interleave(OFFSETS.diff())

    x = random(3).double().requires_grad_()
    assert torch.autograd.gradcheck(Sum.apply, x, check_forward_ad=True)
