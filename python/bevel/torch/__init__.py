"""Bevel under PyTorch models."""

from bevel._formats import publish
from bevel.torch._aten import to_network
from bevel.torch._attention import MultiheadAttention
from bevel.torch._deform import dcn_v3, dcn_v4, deform_conv2d, multi_scale_attention
from bevel.torch._dropin import disable, enable, stats
from bevel.torch._dynamic import _keep_saved_floats, quantize_dynamic
from bevel.torch._embedding import EmbeddingBag, EmbeddingBagCollection, _refresh_optimizer, _Rows
from bevel.torch._fake_quantize import fake_quantize
from bevel.torch._linear import Linear, TiedEmbedding
from bevel.torch._onnx import export_onnx
from bevel.torch._random import UnmatchedDrawWarning, cuda_generator, cuda_random, dropout
from bevel.torch._recommender import DeltaWriter, export_dlrm, export_recommender
from bevel.torch._scheduling import FusedOptimizer
from bevel.torch._sharded import ShardedEmbeddingBagCollection, ShardingPlan, map_checkpoint
from bevel.torch._static import (
    LayerSummary,
    QuantizedModel,
    Summary,
    from_quantized,
    quantize_static,
)

__all__ = [
    "DeltaWriter",
    "EmbeddingBag",
    "EmbeddingBagCollection",
    "FusedOptimizer",
    "LayerSummary",
    "Linear",
    "MultiheadAttention",
    "QuantizedModel",
    "ShardedEmbeddingBagCollection",
    "ShardingPlan",
    "Summary",
    "TiedEmbedding",
    "UnmatchedDrawWarning",
    "cuda_generator",
    "cuda_random",
    "dcn_v3",
    "dcn_v4",
    "deform_conv2d",
    "disable",
    "dropout",
    "enable",
    "export_dlrm",
    "export_onnx",
    "export_recommender",
    "fake_quantize",
    "from_quantized",
    "map_checkpoint",
    "multi_scale_attention",
    "quantize_dynamic",
    "quantize_static",
    "stats",
    "to_network",
]

publish(__name__, _Rows, _refresh_optimizer, _keep_saved_floats)  # pickles hold these
