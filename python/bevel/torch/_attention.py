"""torch's MultiheadAttention, with its four projections as int8 layers."""

import math
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from bevel.torch._conversion import evaluating
from bevel.torch._linear import Linear

_PROJECTIONS = "q_proj", "k_proj", "v_proj"


class MultiheadAttention(nn.Module):
    """What ``quantize_dynamic`` makes of an ``nn.MultiheadAttention``.

    ``q_proj``, ``k_proj``, ``v_proj`` and ``out_proj`` are its layers. The attention is in float.
    """

    q_proj: Linear
    k_proj: Linear
    v_proj: Linear
    out_proj: nn.Module
    bias_k: Tensor | None
    bias_v: Tensor | None
    num_heads: int
    dropout: float
    batch_first: bool
    add_zero_attn: bool

    @classmethod
    def _of(cls, source: nn.MultiheadAttention, is_precise: bool) -> Self:
        """The caller gives it ``out_proj`` and the settings."""
        attention = cls()
        with evaluating(source):
            weights = [getattr(source, f"{name}_weight") for name in _PROJECTIONS]
            if source.in_proj_weight is not None:
                weights = list(source.in_proj_weight.chunk(3))
            biases = [None] * 3 if source.in_proj_bias is None else source.in_proj_bias.chunk(3)
        for name, weight, bias in zip(_PROJECTIONS, weights, biases, strict=True):
            layer = Linear._of(weight.detach(), bias, is_precise)
            attention.add_module(name, layer.train(source.training))
        for name in "bias_k", "bias_v":
            extra = getattr(source, name)
            attention.register_buffer(name, None if extra is None else extra.detach().clone())
        return attention

    @property
    def in_proj_bias(self) -> Tensor | None:
        """A copy of the three biases, which torch's transformer layers ask for."""
        biases = [getattr(self, name).bias for name in _PROJECTIONS]
        return None if biases[0] is None else torch.cat(biases)

    def _heads(self, x: Tensor, extra: Tensor | None = None, zeros: bool = False) -> Tensor:
        if extra is not None:
            x = torch.cat([x, extra.expand(x.shape[0], 1, -1)], 1)
        if zeros:
            x = functional.pad(x, (0, 0, 0, 1))
        return torch.unflatten(x, 2, (self.num_heads, -1)).transpose(1, 2)

    def _bias(self, padding: Tensor | None, mask: Tensor | None, like: Tensor) -> Tensor | None:
        """Both masks, as what they add to the scores ``[batch, heads, queries, keys]``."""
        parts = [] if padding is None else [padding[:, None, None]]
        if mask is not None:
            parts.append(torch.unflatten(mask, 0, (-1, self.num_heads)) if mask.ndim == 3 else mask)
        total = None
        for part in parts:
            if part.dtype != torch.bool and not part.is_floating_point():
                raise TypeError(f"a mask is {part.dtype}, expected booleans or floats")
            added = torch.where(part, -math.inf, 0.0) if part.dtype == torch.bool else part
            total = added if total is None else total + added
        extra = (self.bias_k is not None) + self.add_zero_attn
        if total is not None and extra:
            total = functional.pad(total, (0, extra))
        return None if total is None else total.to(like.dtype)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """As ``nn.MultiheadAttention``."""
        if is_causal and attn_mask is None:
            raise RuntimeError("is_causal is only a hint, so attn_mask must be given too")
        q, k, v = self.q_proj(query), self.k_proj(key), self.v_proj(value)
        is_single = query.ndim == 2
        if is_single:
            q, k, v = q[None], k[None], v[None]
            key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
        elif not self.batch_first:
            q, k, v = q.transpose(0, 1), k.transpose(0, 1), v.transpose(0, 1)
        q = self._heads(q)
        k = self._heads(k, self.bias_k, self.add_zero_attn)
        v = self._heads(v, self.bias_v, self.add_zero_attn)
        bias = self._bias(key_padding_mask, attn_mask, q)
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = q * q.shape[-1] ** -0.5 @ k.transpose(2, 3)
            weights = (scores if bias is None else scores + bias).softmax(-1)
            weights = functional.dropout(weights, dropout, self.training)
            y = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights[0] if is_single else weights
        else:
            y = functional.scaled_dot_product_attention(q, k, v, bias, dropout)
        y = y.transpose(1, 2).flatten(2)
        y = y[0] if is_single else y if self.batch_first else y.transpose(0, 1)
        return self.out_proj(y), weights

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """The float module has other names for the projections."""
        for kind in "weight", "bias":
            joined = state_dict.pop(f"{prefix}in_proj_{kind}", None)
            for i, name in enumerate(_PROJECTIONS):
                own = state_dict.pop(f"{prefix}{name}_{kind}", None)
                if joined is not None or own is not None:
                    state_dict[f"{prefix}{name}.{kind}"] = (
                        own if joined is None else joined.chunk(3)[i]
                    )
        super()._load_from_state_dict(state_dict, prefix, *args)
