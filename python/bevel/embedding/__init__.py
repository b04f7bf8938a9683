"""Embedding tables from float32 to 2 bits: lookups, search, fused training and files.

Results are the same, bit for bit, on every processor and with any number of threads.
"""

from bevel._formats import publish
from bevel.embedding._bag import bag, lookup
from bevel.embedding._collection import Collection, Gradients
from bevel.embedding._files import Checkpoint, load, save
from bevel.embedding._optimizers import SGD, Adagrad, Adam, Optimizer, RowwiseAdagrad, RowwiseAdam
from bevel.embedding._search import search
from bevel.embedding._table import Table

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "Checkpoint",
    "Collection",
    "Gradients",
    "Optimizer",
    "RowwiseAdagrad",
    "RowwiseAdam",
    "Table",
    "bag",
    "load",
    "lookup",
    "save",
    "search",
]

publish(__name__)
