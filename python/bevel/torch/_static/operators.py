"""The operators that may stay with torch, and so that a file may name.

None of them writes to an argument, reaches outside its tensors, or returns memory that it has not
filled. Where torch's kernel trusts its caller for that, a precondition here does the checking.
"""

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bevel.torch._static.program import Step
from bevel.torch._static.signature import bounded, power


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _ranks(*stems: str) -> str:
    return " ".join(f"{stem}{rank}d" for stem in stems for rank in (1, 2, 3))


# Beside these, any of ATen's that is tagged as pointwise or is a special function.
_ELEMENTWISE = _names("""
    absolute angle arccos arcsin arctan arctan2 clip complex conj copy divide fix float_power imag
    ldexp masked_fill max min multiply negative polar real resolve_conj resolve_neg subtract where
    true_divide heaviside greater greater_equal less less_equal not_equal isclose isfinite
    __and__ __or__ __xor__ __lshift__ __rshift__ broadcast_tensors
    cosine_similarity pairwise_distance dist cross linalg_cross linalg_vecdot mse_loss l1_loss
    smooth_l1_loss huber_loss kl_div binary_cross_entropy_with_logits
""")
_FACTORIES = _names("""
    arange eye full linspace logspace ones zeros new_full new_ones new_zeros scalar_tensor
    hann_window hamming_window blackman_window bartlett_window rand randn randint randperm
    tril_indices triu_indices fft_fftfreq fft_rfftfreq
""")
_MOVES = _names("""
    reshape flatten unflatten squeeze unsqueeze expand permute transpose t flip roll pixel_shuffle
    pixel_unshuffle slice select narrow chunk split split_with_sizes unbind
""")
# The sizes of these results depend on the values of their inputs.
SIZED_BY_VALUES = _names("""
    _local_scalar_dense item nonzero nonzero_numpy argwhere masked_select one_hot bincount
    repeat_interleave _unique2 unique_consecutive unique_dim
""")
# These may fail for the values, and not the sizes, of their inputs.
CHECK_VALUES = _names("""
    _assert_async _assert_scalar sym_constrain_range sym_constrain_range_for_size masked_scatter
    embedding embedding_bag gather index index_add index_copy index_fill index_put index_select
    scatter scatter_add scatter_reduce take take_along_dim multinomial bernoulli normal
    cross_entropy_loss nll_loss nll_loss_nd binary_cross_entropy inverse linalg_inv linalg_solve
    linalg_cholesky max_unpool2d max_unpool3d floor_divide fmod remainder
""")
_OTHERS = _names(f"""
    celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu log_sigmoid mish prelu
    _prelu_kernel relu relu6 rrelu selu sigmoid silu softplus softshrink threshold softmax _softmax
    _safe_softmax log_softmax _log_softmax
    batch_norm group_norm instance_norm layer_norm native_group_norm native_layer_norm rms_norm
    addmm baddbmm bmm cdist matmul mm scaled_dot_product_attention
    linear bilinear addmv mv dot inner outer ger einsum tensordot kron convolution
    {_ranks("conv", "conv_transpose", "avg_pool", "max_pool", "adaptive_avg_pool")}
    {_ranks("adaptive_max_pool", "reflection_pad", "replication_pad", "upsample_nearest")}
    {_ranks("_upsample_nearest_exact")} _adaptive_avg_pool2d _adaptive_avg_pool3d
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d upsample_trilinear3d _upsample_bilinear2d_aa
    _upsample_bicubic2d_aa grid_sampler affine_grid_generator im2col col2im pad constant_pad_nd
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    all any amax amin aminmax argmax argmin argsort count_nonzero cummax cummin cumprod cumsum diff
    kthvalue logcumsumexp logsumexp mean median mode nanmean nansum norm prod quantile sort std
    std_mean sum topk trace var var_mean bucketize searchsorted isin histc equal allclose renorm
    frobenius_norm linalg_norm linalg_vector_norm linalg_matrix_norm det linalg_det logdet
    linalg_slogdet linalg_eigh linalg_qr linalg_svd linalg_pinv linalg_matrix_exp
    fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_ifftn fft_rfft fft_rfft2 fft_rfftn fft_irfft
    fft_irfft2 fft_irfftn fft_fftshift fft_ifftshift stft istft view_as_complex view_as_real
    atleast_1d atleast_2d atleast_3d broadcast_to cat concat concatenate stack hstack vstack dstack
    column_stack channel_shuffle diag diag_embed diagonal diagonal_scatter expand_as fliplr flipud
    mH mT matrix_H numpy_T meshgrid moveaxis movedim ravel repeat reshape_as rot90 select_scatter
    slice_scatter swapaxes swapdims tensor_split tile tril triu unfold view view_as
    to _to_copy type_as alias clone contiguous detach fill zero full_like ones_like zeros_like
    rand_like randn_like normal_functional uniform exponential
    dropout feature_dropout alpha_dropout feature_alpha_dropout sym_size sym_numel
    fake_quantize_per_tensor_affine fake_quantize_per_channel_affine
""")
_LISTED = {
    "aten": {*_ELEMENTWISE, *_FACTORIES, *_MOVES, *SIZED_BY_VALUES, *CHECK_VALUES, *_OTHERS},
    "bevel": {
        *("deform_conv2d", "deform_attention", "dcn", "fake_quantize", "linear_dynamic"),
        *("int8_rows", "round_to_codes", "dequantize_weight"),
    },
    "torchvision": {"nms", "roi_align"},
    "quantized_decomposed": {
        *(f"{d}quantize_per_{unit}" for d in ("", "de") for unit in ("tensor", "channel", "token")),
        *("choose_qparams", "choose_qparams_symmetric", "choose_qparams_per_token_asymmetric"),
    },
}
_ARITHMETIC = "add sub mul truediv floordiv mod neg pos eq ne lt le gt ge and_ or_"
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{f"operator.{name}": getattr(operator, name) for name in _names(_ARITHMETIC)},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{f"torch.sym_{n}": getattr(torch, f"sym_{n}") for n in _names("float int ite max min not")},
    "torch.sym_sum": lambda *terms: sum(terms),
    "operator.pow": power,
    "builtins.round": lambda x, digits=None: round(x, digits and max(digits, -19)),
}
# Models fill ``torch.empty`` piece by piece. Zeros show nothing where they do not.
_ZEROED = {
    "aten.empty.memory_format": "aten.zeros.default",
    "aten.empty_like.default": "aten.zeros_like.default",
    "aten.new_empty.default": "aten.new_zeros.default",
}
_ENUMERATIONS: dict[str, Any] = {
    **dict.fromkeys(["dtype", "out_dtype", "output_dtype"], torch.dtype),
    **{"layout": torch.layout, "memory_format": torch.memory_format, "device": torch.device},
}


def _is_stateless_norm(_: Tensor, **given: Any) -> bool:
    updates = given.get("training") or given.get("use_input_stats")
    return not updates or (given["running_mean"] is None and given["running_var"] is None)


def _are_bags(weight: Tensor, indices: Tensor, offsets: Tensor, **given: Any) -> bool:
    """Without a bag, or with offsets out of order, the kernel leaves its buffers."""
    closed = bool(given.get("include_last_offset"))
    if given.get("mode", 0) not in (0, 1, 2) or weight.dim() != 2 or len(offsets) <= closed:
        return False
    steps = offsets.diff(append=offsets.new_tensor([len(indices)]))
    in_table = bool(((indices >= 0) & (indices < len(weight))).all())
    return in_table and bool(offsets[0] == 0 and (steps >= 0).all() and not (closed and steps[-1]))


def _is_lstm(x: Tensor, hx: list[Tensor], params: list[Tensor], **given: Any) -> bool:
    """oneDNN takes the sizes of the weights from those of the input and the state."""
    directions, layers = 1 + bool(given["bidirectional"]), given["num_layers"]
    outer, hidden = hx[0].shape[2], hx[1].shape[2]
    if "batch_first" not in given or x.dim() != 3 or not 0 < layers <= len(params):
        return False
    shapes: list[tuple[int, ...]] = []
    for width in [x.shape[2], *[outer * directions] * (layers - 1)]:
        biases = [(4 * hidden,)] * 2 if given["has_biases"] else []
        projection = [(outer, hidden)] if outer != hidden else []
        shapes += [(4 * hidden, width), (4 * hidden, outer), *biases, *projection] * directions
    states = [(layers * directions, x.shape[0 if given["batch_first"] else 1])] * 2
    return [p.shape for p in params] == shapes and [h.shape[:-1] for h in hx] == states


def _is_attention(query: Tensor, key: Tensor, value: Tensor, **given: Any) -> bool:
    return key.shape[-2] == value.shape[-2] and query.shape[-1] == key.shape[-1]


def _are_regions(x: Tensor, rois: Tensor, **given: Any) -> bool:
    if x.dim() != 4 or x.numel() == 0 or given["sampling_ratio"] > 64:
        return False
    is_near = (rois[:, 1:] * given["spatial_scale"]).abs() <= 4 * max(x.shape[2:])
    return bool(is_near.all() and ((rois[:, 0] >= 0) & (rois[:, 0] < len(x))).all())


_PRECONDITIONS: dict[str, Callable[..., bool]] = {
    "batch_norm": _is_stateless_norm,
    "instance_norm": _is_stateless_norm,
    "embedding_bag": _are_bags,
    "lstm": _is_lstm,
    "scaled_dot_product_attention": _is_attention,
    "grid_sampler": lambda _, **g: {g["interpolation_mode"], g["padding_mode"]} <= {0, 1, 2},
    "roi_align": _are_regions,
}


def name_of(target: Any) -> str:
    """Of what an fx node calls."""
    if isinstance(target, torch._ops.OpOverload):
        return str(target)
    return f"{getattr(target, '__module__', '')}.{getattr(target, '__name__', '')}".lstrip("_")


def target_of(op: str) -> Any:
    """The reverse, for a name that is listed."""
    module, _, name = op.partition(".")
    return overload(op) if "." in name else getattr(sys.modules[module], name)


def torch_operator(op: str) -> Callable[..., Any]:
    """Any operator of the dispatcher, or a function that graphs apply to sizes."""
    if op == "operator.getitem":
        return lambda parts, index: parts[operator.index(index)]
    if op == "torch.sym_sum":
        return lambda terms: bounded(_ON_SIZES[op], *terms)
    if op in _ON_SIZES:
        return lambda *numbers: bounded(_ON_SIZES[op], *numbers)
    found = overload(op)
    if (precondition := _PRECONDITIONS.get(op.split(".")[1])) is None:
        return found.op  # type: ignore[no-any-return]

    def checked(*args: Any, **kwargs: Any) -> Any:
        if not precondition(*args, **kwargs):
            raise ValueError(f"the arguments of {op} do not fit together")
        return found.op(*args, **kwargs)

    return checked


def overload(op: str) -> Any:
    match op.split("."):
        case [namespace, name, form]:
            found = getattr(getattr(getattr(torch.ops, namespace), name, None), form, None)
            if isinstance(found, torch._ops.OpOverload):
                return found
    raise LookupError(f"there is no operator {op}: import the package that defines it")


def _is_listed(op: str) -> bool:
    match op.split("."):
        case [namespace, name, _] if namespace in _LISTED:
            found = overload(op)  # not its out= form, nor TorchScript's on lists and strings
            is_function = torch.Tag.pointwise in found.tags or name.startswith("special_")
            if name in _LISTED[namespace] or (is_function and namespace == "aten"):
                return not found._schema.is_mutable and torch._C._dispatch_has_kernel(found.name())
    return op in _ON_SIZES or op == "operator.getitem"


def fill_with_zeros(step: Step) -> None:
    if step.op in _ZEROED:
        step.op = _ZEROED[step.op]
        step.kwargs.pop("memory_format", None)


def check_operator(step: Step) -> None:
    """Refuse a step that is not on the list, or that passes what no conversion does."""
    if not _is_listed(step.op):
        raise ValueError(
            f"there is no operator {step.op} among those that a QuantizedModel may run"
            + (f", and {step.layer!r} uses it" if step.layer else "")
        )
    fits = not step.kwargs
    if step.op.count(".") == 2:
        names = {formal.name for formal in overload(step.op)._schema.arguments[len(step.args) :]}
        fits = len(step.args) <= 1 and step.kwargs.keys() <= names
        fits &= not step.kwargs.get("pin_memory")
        for key, kind in _ENUMERATIONS.items():  # the dispatcher takes any number or string
            fits &= isinstance(step.kwargs.get(key), kind | None)
    if not fits:
        where = f"{step.op} in {step.layer!r}" if step.layer else step.op
        raise ValueError(f"{where} has arguments that a QuantizedModel may not pass")
