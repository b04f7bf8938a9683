"""Embedding tables that are spread over the ranks of torch.distributed."""

from bevel.torch._sharded.checkpoint import map_checkpoint
from bevel.torch._sharded.module import ShardedEmbeddingBagCollection
from bevel.torch._sharded.plan import ShardingPlan

__all__ = ["ShardedEmbeddingBagCollection", "ShardingPlan", "map_checkpoint"]
