"""The translations of operators. They spell patterns as ONNX's exporters do, for the passes."""

from bevel.torch._aten.rules import (
    custom,
    elementwise,
    images,
    indexing,
    jagged,
    layers,
    reductions,
    views,
)

__all__ = ["custom", "elementwise", "images", "indexing", "jagged", "layers", "reductions", "views"]
