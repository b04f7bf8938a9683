"""From graphs of ATen operators to Bevel's networks.

The graphs are those of ``torch.export`` and of ``make_fx(pre_dispatch=True)``, in which ``linear``,
``layer_norm`` and attention are still whole. ``writes`` removes in-place operators, ``translation``
applies ``rules`` to each node, ``partition`` groups the nodes that had one, and ``part`` builds a
network of such a group. ``capture`` does all that for a whole model.
"""

from bevel.torch._aten import rules as rules
from bevel.torch._aten.capture import Capture, capture, to_network
from bevel.torch._aten.values import Call, Unsupported, Value, decomposes, translates

__all__ = [
    "Call",
    "Capture",
    "Unsupported",
    "Value",
    "capture",
    "decomposes",
    "to_network",
    "translates",
]
