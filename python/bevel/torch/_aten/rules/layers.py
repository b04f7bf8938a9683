"""Products, norms, attention and recurrent layers."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from bevel.torch._aten.nodes import aten, same
from bevel.torch._aten.rules.elementwise import scaled
from bevel.torch._aten.values import Call, Size, Unsupported, Value, decomposes, translates

_KEY_PADDING = 1  # a mask_type


@translates("linear")
def _linear(t: Call, x: Value, weight: Value, bias: Value | None) -> Any:
    t.expect_float32(x, weight)
    return t.node("Gemm", x, weight, bias, transB=1) if weight.ndim == 2 else NotImplemented


@translates("matmul aten.mm.default aten.bmm.default mv dot")
def _matmul(t: Call, a: Value, b: Value) -> Value:
    if a.dtype not in (torch.int32, torch.int64):
        t.expect_float32(a, b)
    return t.node("MatMul", a, b)


@translates("aten.addmm.default aten.baddbmm.default")
def _addmm(t: Call, addend: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    product = scaled(t, _matmul(t, a, b), alpha) if alpha != 1 else _matmul(t, a, b)
    return product if beta == 0 else t.node("Add", product, scaled(t, addend, beta))


@translates("einsum")
def _einsum(t: Call, equation: str, factors: Sequence[Value], _: Any) -> Value:
    t.expect_float32(*factors)
    return t.node("Einsum", *factors, equation=equation)


def _or_filled(t: Call, given: Value | None, number: int, shape: Sequence[Size]) -> Value:
    return given or t.expand(t.constant(number, torch.float32), shape)


@translates("layer_norm")
def _layer_norm(
    t: Call, x: Value, shape: Any, weight: Any, bias: Any, eps: float, *_: Any
) -> Value:
    t.expect_float32(x)
    weight = _or_filled(t, weight, 1, shape)
    return t.node("LayerNormalization", x, weight, bias, axis=-len(shape), epsilon=float(eps))


@translates("rms_norm")
def _rms_norm(t: Call, x: Value, shape: Any, weight: Value | None, eps: float | None) -> Value:
    t.expect_float32(x)
    eps = torch.finfo(x.dtype).eps if eps is None else float(eps)
    weight = _or_filled(t, weight, 1, shape)
    return t.node("RMSNormalization", x, weight, axis=-len(shape), epsilon=eps)


def _affine(t: Call, x: Value, weight: Value | None, bias: Value | None) -> list[Value]:
    t.expect_float32(x)
    return [x, _or_filled(t, weight, 1, x.shape[1:2]), _or_filled(t, bias, 0, x.shape[1:2])]


@translates("group_norm")
def _group_norm(
    t: Call, x: Value, groups: int, weight: Any, bias: Any, eps: float, *_: Any
) -> Value:
    inputs = _affine(t, x, weight, bias)
    return t.node("GroupNormalization", *inputs, num_groups=int(groups), epsilon=float(eps))


@translates("batch_norm")
def _batch_norm(t: Call, x: Value, weight: Any, bias: Any, *rest: Any) -> Any:
    mean, variance, is_training, _, eps = rest[:5]
    if is_training:
        raise Unsupported("it takes the statistics of the batch")
    inputs = _affine(t, x, weight, bias)
    if x.ndim == 2:  # as a scale and a shift, which a linear layer takes in
        spread = t.node("Sqrt", t.node("Add", variance, t.constant(eps, torch.float32)))
        scale = t.node("Div", inputs[1], spread)
        shift = t.node("Sub", inputs[2], t.node("Mul", mean, scale))
        return t.node("Add", t.node("Mul", x, scale), shift)
    return t.node("BatchNormalization", *inputs, mean, variance, epsilon=float(eps))


@translates("instance_norm")
def _instance_norm(t: Call, x: Value, weight: Any, bias: Any, *rest: Any) -> Any:
    _, _, takes_own_statistics, _, eps, _ = rest
    if not takes_own_statistics:
        return _batch_norm(t, x, weight, bias, *rest)
    return t.node("InstanceNormalization", *_affine(t, x, weight, bias), epsilon=float(eps))


@translates("native_layer_norm")
def _native_layer_norm(t: Call, *arguments: Any) -> list[Value | None]:
    return [_layer_norm(t, *arguments), None, None]


@translates("_native_batch_norm_legit_no_training")
def _native_batch_norm(t: Call, *arguments: Any) -> list[Value | None]:
    return [_batch_norm(t, *arguments[:5], False, *arguments[5:]), None, None]


@translates("scaled_dot_product_attention")
def _attention(t: Call, q: Value, k: Value, v: Value, mask: Value | None, *rest: Any) -> Any:
    dropout, is_causal, scale, _ = rest
    t.expect_float32(q, k, v)
    if dropout != 0:
        raise Unsupported("it is random")
    ndim = t.result.ndim
    if ndim > 4 or any(x.ndim != ndim for x in (q, k, v)):
        return NotImplemented
    # Only heads are compared: a cache's keys and values each have a symbol for their one length.
    if not same(k.shape[-3:-2], v.shape[-3:-2]):
        return NotImplemented
    if mask is not None and not same(mask.shape[-1:], k.shape[-2:-1]):
        mask = t.expand(mask, k.shape[-2:-1])  # a short mask would hide the other keys
    if not same(q.shape[:-2], t.result.shape[:-2]):
        q = t.expand(q, [*t.result.shape[:-2], 1, 1])
    if ndim == 4:
        batch = t.result.shape[0]
        k, v = (x if same(x.shape[0], batch) else t.expand(x, [batch, 1, 1, 1]) for x in (k, v))
    added = range(4 - ndim)
    attributes = {"is_causal": bool(is_causal)} | ({} if scale is None else {"scale": float(scale)})
    attended = t.node("Attention", *(t.unsqueeze(x, *added) for x in (q, k, v)), mask, **attributes)
    return t.squeeze(attended, *added)


@decomposes("_native_multi_head_attention")
def _multi_head_attention(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    """The fast path of nn.MultiheadAttention, whose mask is true or not zero where it hides."""
    *inputs, _, heads, weight, bias, out_weight, out_bias = arguments[:9]
    mask, gives_weights, averages, mask_type = arguments[9:]
    projected = map(functional.linear, inputs, weight.chunk(3), bias.chunk(3))
    q, k, v = (torch.unflatten(x, -1, (heads, -1)).transpose(1, 2) for x in projected)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _KEY_PADDING else mask) == 0
    weights = None
    if gives_weights:
        scores = q @ k.transpose(2, 3) * int(q.shape[3]) ** -0.5
        weights = (scores if mask is None else scores.where(mask, -math.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if averages else weights
    else:
        mixed = aten.scaled_dot_product_attention(q, k, v, mask)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@decomposes("_transformer_encoder_layer_fwd")
def _encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    attention, (uses_gelu, norms_first, eps) = arguments[:6], arguments[6:9]
    norms, up, down = (arguments[9:11], arguments[11:13]), arguments[13:15], arguments[15:17]
    mask, mask_type = arguments[17:]

    def attend(y: Tensor) -> Tensor:
        return _multi_head_attention(y, y, y, *attention, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        activate: Any = functional.gelu if uses_gelu else functional.relu
        return functional.linear(activate(functional.linear(y, *up)), *down)

    for block, (weight, bias) in zip((attend, feed_forward), norms, strict=True):
        norm = partial(
            torch.layer_norm, normalized_shape=weight.shape, weight=weight, bias=bias, eps=eps
        )
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x


@decomposes("bilinear")
def _bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    halves = torch.unflatten(functional.linear(b, weight.flatten(0, 1)), -1, weight.shape[:2])
    products = (halves * a.unsqueeze(-2)).sum(-1)
    return products if bias is None else products + bias


def _recurrent(
    kind: str,
    gates: Sequence[int],
    attributes: dict[str, Any],
    t: Call,
    x: Value,
    states: Any,
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    is_training: bool,
    is_bidirectional: bool,
    is_batch_first: bool,
) -> list[Value]:
    """``gates`` has torch's index of each of ONNX's."""
    t.expect_float32(x)
    if is_training and dropout != 0:
        raise Unsupported("it is random")
    directions, each = 1 + is_bidirectional, 2 + 2 * has_biases
    if len(parameters) != layers * directions * each:
        raise Unsupported("it has projections")
    states = states if isinstance(states, Sequence) else [states]
    size = int(states[0].shape[-1])
    rows = t.ints([gate * size + row for gate in gates for row in range(size)])
    if "activations" in attributes:
        attributes = {"activations": " ".join([attributes["activations"]] * directions)}
    x = t.permute(x, [1, 0, 2]) if is_batch_first else x
    finals = []
    for first in range(0, layers * directions, directions):
        own = parameters[first * each : (first + directions) * each]
        ordered = [t.unsqueeze(t.node("Gather", p, rows, axis=0), 0) for p in own]
        w, r, *biases = (t.node("Concat", *ordered[i::each], axis=0) for i in range(each))
        x, *final = t.nodes(
            1 + len(states),
            kind,
            *(x, w, r, t.node("Concat", *biases, axis=1) if biases else None, None),
            *(t.slice(state, 0, first, first + directions) for state in states),
            direction="bidirectional" if is_bidirectional else "forward",
            hidden_size=size,
            **attributes,
        )
        x = t.node("Reshape", t.permute(x, [0, 2, 1, 3]), t.ints([0, 0, directions * size]))
        finals.append(final)
    x = t.permute(x, [1, 0, 2]) if is_batch_first else x
    return [x, *(t.node("Concat", *state, axis=0) for state in zip(*finals, strict=True))]


translates("aten.lstm.input")(partial(_recurrent, "LSTM", [0, 3, 1, 2], {}))
translates("aten.gru.input")(partial(_recurrent, "GRU", [1, 0, 2], {"linear_before_reset": 1}))
translates("aten.rnn_tanh.input")(partial(_recurrent, "RNN", [0], {}))
translates("aten.rnn_relu.input")(partial(_recurrent, "RNN", [0], {"activations": "Relu"}))
