"""Every call refuses an array whose memory does not hold its values, in any place."""

import re
import warnings

import numpy as np
import pytest
import torch
from every_call import contents, every_call, with_each_array

import bevel
from bevel import embedding, jagged
from bevel import quantized as q


class Wrapper(torch.Tensor):
    """Has no memory of its own, like DTensor."""

    @staticmethod
    def __new__(cls, x):
        return cls._make_wrapper_subclass(
            cls, x.shape, x.stride(), x.storage_offset(), dtype=x.dtype
        )

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


class Tagged(torch.Tensor):
    pass


def sliced(make):
    """The odd tensor lies at an offset, so that its address is not NULL."""
    return lambda x: make(torch.stack([x, x]))[1]


def resized(size):
    def make(x):
        view = torch.stack([x, x])[1]
        view.untyped_storage().resize_(size(x))
        return view

    return make


def zeros(x):
    return torch._efficientzerotensor(x.shape, dtype=x.dtype)


ODDITIES = {
    "Wrapper": lambda x: Wrapper(torch.stack([x, x])[1]),
    "FakeTensor": sliced(lambda x: torch._subclasses.FakeTensorMode().from_tensor(x)),
    "MaskedTensor": lambda x: torch.masked.masked_tensor(x, torch.ones_like(x, dtype=torch.bool)),
    "meta": sliced(lambda x: x.to("meta")),
    "functionalized": sliced(torch._to_functional_tensor),
    "torch.func": lambda x: torch._C._functorch._add_batch_dim(torch.stack([x, x]), 0, 1),
    "sparse": lambda x: x.to_sparse(),
    "mkldnn": lambda x: x.float().to_mkldnn() if x.ndim <= 5 else None,
    "nested": lambda x: torch.nested.nested_tensor(list(x)),
    "zero tensor": sliced(zeros),
    "freed": resized(lambda x: 0),
    "shrunk": resized(lambda x: 2 * x.nbytes - 1),
}


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    return every_call(tmp_path_factory.mktemp("calls"), torch.from_numpy)


def outcomes(calls, kind, spoil):
    """The message of each call's refusal, with each of its arrays spoiled in turn."""
    for call in calls:
        for place, spoiled in with_each_array(call, kind, spoil):
            try:
                spoiled()
                yield place, "accepted"
            except (TypeError, ValueError) as error:
                yield place, str(error)


@pytest.mark.parametrize("words", ODDITIES)
def test_a_tensor_that_is_not_plain_memory_is_refused_by_name(calls, words):
    with warnings.catch_warnings(action="ignore"):  # that these are prototypes
        found = dict(outcomes(calls, torch.Tensor, ODDITIES[words]))
    assert len(found) > 75
    assert {place: text for place, text in found.items() if words not in text} == {}


@pytest.mark.parametrize("words", ODDITIES)
def test_such_a_tensor_is_refused_as_out_and_as_a_number(words):
    codes = q.QTensor(np.uint8([[1, 2]]), 1.0, 0)
    with warnings.catch_warnings(action="ignore"):
        out, scale = ODDITIES[words](torch.ones(1, 2)), ODDITIES[words](torch.ones(1))
        with pytest.raises(TypeError, match=f"^out .*{re.escape(words)}"):
            codes.dequantize(out=out)
        with pytest.raises(TypeError, match=f"^scale .*{re.escape(words)}"):
            q.quantize(np.ones(2), scale, 0)
        with pytest.raises(TypeError, match=f"^values .*{re.escape(words)}"):
            jagged.segment_sum([out, out], [0, 2])


def test_a_rare_type_is_held_to_its_storage_too():
    """It takes the route through DLPack, as a tensor on a GPU does."""
    x = torch.tensor([1, 2, 3], dtype=torch.uint16)
    assert bevel.gpu.to_device(x[1:], "cpu").tolist() == [2, 3]
    for words in ("freed", "shrunk"):
        with pytest.raises(TypeError, match=words):
            bevel.gpu.to_device(ODDITIES[words](x), "cpu")


def masked(x):
    return np.ma.array(x, mask=np.arange(x.size).reshape(x.shape) == 0)


def test_a_masked_number_is_refused():
    values, hidden = np.arange(2), np.ma.array(1, mask=True)
    with pytest.raises(ValueError, match="stride_per_key has masked elements"):
        bevel.jagged.KeyedJagged(["a", "b"], values, [1, 1], stride_per_key=[1, hidden])
    with pytest.raises(ValueError, match="max_length has masked elements"):
        bevel.jagged.to_padded_dense(values, np.array([0, 2]), hidden)


def test_masked_elements_are_refused(tmp_path):
    operators = [call for call in every_call(tmp_path) if "memory" not in call.func.__module__]
    found = dict(outcomes(operators, np.ndarray, masked))
    assert len(found) > 75
    assert {place: text for place, text in found.items() if "has masked elements" not in text} == {}


@pytest.mark.parametrize(
    "call",
    [
        lambda rows: q.quantize([rows], 1.0, 0),
        lambda rows: embedding.bag(rows, [[0]]),
        lambda rows: embedding.bag(np.ones((4, 2)), [[0, 1], [2, 3]], per_sample_weights=rows),
        lambda rows: embedding.Table(rows),
        lambda rows: embedding.Table(np.ones((2, 2))).set_rows([0, 1], rows),
        lambda rows: jagged.KeyedJagged.from_lists({"a": rows}),
        lambda rows: jagged.segment_sum(list(rows[0]), [0, 2]),
        lambda rows: jagged.to_padded_dense([1.0], [0, 1], 2, rows[0][0]),
        lambda rows: q.quantize([1.0], rows[0][0], 0),
    ],
)
def test_masked_elements_are_refused_inside_lists(call):
    call(list(np.ma.array(np.ones((2, 2)), mask=False)))
    with pytest.raises(ValueError, match="has masked elements"):
        call(list(masked(np.ones((2, 2)))))


@pytest.mark.parametrize(
    "dress",
    [
        lambda x: torch.nn.Parameter(x, x.is_floating_point()),
        lambda x: x.as_subclass(Tagged),
        lambda x: torch._neg_view(-x),
    ],
    ids=["Parameter", "subclass", "lazily negated"],
)
def test_tensors_with_real_memory_are_taken(calls, dress):
    for call in calls:
        if "memory" in call.func.__module__ or call.keywords.get("learnable"):
            continue
        expected = contents(call())
        for place, dressed in with_each_array(
            call, torch.Tensor, lambda x: x if x.dtype == torch.bool else dress(x)
        ):
            assert contents(dressed()) == expected, place
