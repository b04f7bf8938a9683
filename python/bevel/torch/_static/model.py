"""The module that conversions return."""

from collections.abc import Callable, Mapping
from operator import is_
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from bevel._arguments import expect_dicts
from bevel._tensors import recorder, refuse_in_backward, refuse_tangent
from bevel.network import Network
from bevel.torch._conversion import is_capturing
from bevel.torch._static import export, saving
from bevel.torch._static.program import Part, Step, names_in
from bevel.torch._static.summary import Summary
from bevel.torch._watch import Watch, private


class _Loaded:
    """What is derived from a model's buffers."""

    def __init__(self, buffers: dict[str, Any]) -> None:
        self.model, self.runner = saving.read(buffers)
        self.buffers = list(buffers.values())
        program = self.model.program
        # The constants of torch's operators are read where they lie.
        names = names_in([step.constants for step in program.steps if isinstance(step, Part)])
        self.copied = [
            buffers["graph"],
            *(program.constants[name] for name in dict.fromkeys(names)),
        ]
        self.watch = Watch(self.copied)

    def architecture(self) -> dict[str, Any]:
        program = self.model.program
        arguments = list(program.arguments), program.positional
        return {"arguments": arguments, "sizes of weights": self.model.weight_shapes}


class QuantizedModel(nn.Module):
    """A model that runs in int8 on Bevel, for inference on the CPU. Threads may share one.

    ``quantize_static`` and ``from_quantized`` make one, and ``QuantizedModel(state_dict)`` makes
    one again from what was saved of it, without the float model.
    """

    _loaded: _Loaded
    _stand_ins: dict[str, Tensor]

    def __init__(self, state_dict: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.training = False
        expect_dicts(state_dict=state_dict)
        self._adopt(saving.verified_copy(state_dict))

    def _adopt(self, state: dict[str, Tensor], like: _Loaded | None = None) -> None:
        """Become the model in ``state``, or raise and stay the same."""
        buffers: dict[str, Any] = {n: t for n, t in state.items() if saving.is_buffer(n)}
        loaded = _Loaded(buffers)
        for what, own in like.architecture().items() if like else ():
            if loaded.architecture()[what] != own:
                raise saving.StateError(f"size mismatch: the state has other {what} than the model")
        stand_ins = {name: tensor for name, tensor in state.items() if name not in buffers}
        vars(self).update(_buffers=buffers, _stand_ins=stand_ins, _loaded=loaded)

    def _current(self) -> _Loaded:
        """Pack again if a buffer was replaced or written to."""
        loaded, buffers = self._loaded, self._buffers
        if (
            len(buffers) != len(loaded.buffers)
            or not all(map(is_, buffers.values(), loaded.buffers))
            or not loaded.watch.holds(loaded.copied)
        ):
            loaded = self._loaded = _Loaded(buffers)
        return loaded

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Take the arguments that the first batch had, and return what the float model does."""
        if is_capturing():
            if torch.compiler.is_compiling() and not torch.compiler.is_exporting():
                return torch.compiler.disable(self._run)(args, kwargs)  # type: ignore[no-untyped-call]
            if export.is_active():
                return export.record(self._loaded.runner, args, kwargs)
            if torch.compiler.is_exporting() or recorder():
                raise RuntimeError(
                    "a QuantizedModel cannot be exported or traced, but by bevel.torch.export_onnx"
                )
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        runner = self._current().runner
        inputs = runner.signature.bind(args, kwargs)
        if forward_ad._current_level >= 0:
            for x in inputs.values():
                refuse_tangent(x, "an input of a QuantizedModel")
        for x in inputs.values():
            if x.requires_grad:
                break
        else:
            return runner.run(inputs)
        tracked = [x for x in inputs.values() if x.requires_grad]
        result = runner.run({name: x.detach() for name, x in inputs.items()})
        refuse_in_backward(pytree.tree_leaves(result), tracked, "an input of a QuantizedModel")
        return result

    def summary(self) -> Summary:
        """Each step, whether it runs in int8, and its error on the calibration batches."""
        return self._current().model.summary

    def to_network(self) -> Network:
        """The network that runs the model, which ``save`` writes for C.

        An operator that stayed with torch is refused with a ``ValueError`` that names it.
        """
        runner = self._current().runner
        steps = [step for step in runner.program.steps if isinstance(step, Step)]
        named = list(filter(Step.computes, steps))
        if named or len(runner.networks) != 1:
            uses = (s.op + f" in {s.layer!r}" * bool(s.layer) for s in named or steps)
            raise ValueError(f"the model uses what Bevel lacks: {', '.join(dict.fromkeys(uses))}")
        return runner.networks[0]

    def _as_network(self) -> Network:
        return self.to_network()

    def extra_repr(self) -> str:
        summary = self._loaded.model.summary
        floats = len(summary.float_layers)
        return f"{len(summary) - floats} layers in int8, {floats} in float"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        probe = fn(torch.empty(1, dtype=torch.float32))
        if probe.dtype != torch.float32 or not probe.is_cpu:
            raise TypeError(
                f"a QuantizedModel takes float32 on the CPU, not {probe.dtype} on {probe.device}"
            )
        if probe.untyped_storage().is_shared():
            for buffer in self.buffers():
                buffer.share_memory_()  # type: ignore[no-untyped-call]
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        state: dict[str, Tensor] = {}
        super()._save_to_state_dict(state, "", *args)
        state |= self._stand_ins
        state["checksum"] = saving.checksum(state, are_watched=True)
        destination.update({prefix + name: tensor for name, tensor in state.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """All or nothing, since weights are of no use with another graph's scales."""
        state = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if not state:
            missing_keys += [prefix + name for name in self._buffers]
            return
        if absent := [prefix + name for name in ("format_version", "graph") if name not in state]:
            raise saving.StateError(f"Missing key {absent[0]!r}: this is no QuantizedModel's state")
        self._adopt(saving.verified_copy(state), self._loaded)

    # Packed weights suit one processor, so a pickle holds the plain ones.
    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key != "_loaded"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        tensors = state["_buffers"] | state.get("_stand_ins", {})
        is_old = saving.version_of(tensors) == 1
        self._adopt(
            saving.migrated(tensors) if is_old else {n: private(t) for n, t in tensors.items()}
        )
