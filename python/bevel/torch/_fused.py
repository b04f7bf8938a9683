"""What modules check before they update their rows in the backward pass.

Such an update gives torch no gradient, so the wrappers that work through one cannot follow it.
"""

import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel


class Surroundings:
    """What a module has seen of the wrappers around it. Its forward pass calls ``enter``."""

    def __init__(self) -> None:
        self._wrapper: weakref.ref[Any] | None = None
        self.has_stepped = False
        """Since the last forward pass that was not a recomputation."""

    def enter(self) -> None:
        # It is remembered since checkpointing runs a module again outside the wrapper's forward.
        if (wrapper := DistributedDataParallel._active_ddp_module) is not None:
            self._wrapper = weakref.ref(wrapper)
        if torch._C._current_graph_task_id() < 0:
            self.has_stepped = False
        elif self.has_stepped:
            raise RuntimeError(
                "activation checkpointing repeats a lookup after its rows were updated: look up "
                "once for each backward pass, or outside the checkpointed part"
            )

    def replicas(self, parameter: Tensor) -> set[int]:
        """The ranks on which DistributedDataParallel means to keep it equal, if several."""
        wrapper = self._wrapper() if self._wrapper else None
        if wrapper is None or wrapper.process_group.size() == 1:
            return set()
        if not any(parameter is each for each in wrapper._module_parameters):
            return set()
        return set(dist.get_process_group_ranks(wrapper.process_group))


def is_under_fsdp(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in module.__dict__


def will_accumulate(node: Any) -> bool:
    """Whether the running backward pass is meant for the parameter that has this node.

    That of ``torch.autograd.grad``, or one with ``inputs=``, may only pass by it.
    """
    if node is None or not node.variable.requires_grad:
        return False
    try:
        return bool(torch._C._will_engine_execute_node(node))
    except RuntimeError as error:
        raise RuntimeError(
            "rows that are trained by optimizer= have no gradient to return: call backward()"
        ) from error
