"""Recommenders as models for ``bevel.Model`` and for C.

``tables`` reads the embedding collections, ``stand_ins`` puts tensors in their place, ``tracing``
makes a network of the rest, and ``precision`` measures what may be int8. ``dlrm`` needs only
the first, and no example. ``shards`` makes sharded collections plain, and ``deltas`` follows
training.
"""

from bevel.torch._recommender.deltas import DeltaWriter
from bevel.torch._recommender.dlrm import export_dlrm
from bevel.torch._recommender.export import export_recommender

__all__ = ["DeltaWriter", "export_dlrm", "export_recommender"]
