"""Quantized operators on plain uint8 and int8 arrays.

A code ``q`` stands for ``(q - zero_point) * scale``. Results are the same, bit for bit, on every
processor and with any number of threads.
"""

# ruff: noqa: F403
from bevel.quantized._grids import *
from bevel.quantized._images import *
from bevel.quantized._layers import *
from bevel.quantized._operators import *
from bevel.quantized._statistics import *
from bevel.quantized._tensor import *

# A pickle names the module of its class, and must outlive the private ones.
for _public in [value for name, value in globals().items() if not name.startswith("_")]:
    _public.__module__ = __name__
del _public
