"""Bevel under PyTorch models."""

from bevel.torch._linear import Linear, quantize_dynamic

__all__ = ["Linear", "quantize_dynamic"]
