"""Spells a finished network, with its fused and int8 nodes, in standard ONNX."""

from bevel.torch._static.spelling import float_kinds, int8_kinds
from bevel.torch._static.spelling.writer import spelled_out

__all__ = ["float_kinds", "int8_kinds", "spelled_out"]
