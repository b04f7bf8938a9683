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
from bevel.torch._conversion import is_capturing
from bevel.torch._static import saving
from bevel.torch._static.runner import packed_constants
from bevel.torch._static.summary import Summary
from bevel.torch._watch import Watch, private


class _StateMismatchError(ValueError, RuntimeError):
    """Damage is a ValueError, and torch's modules raise RuntimeError for keys that do not fit."""


class _Loaded:
    """What is derived from a model's buffers."""

    def __init__(self, buffers: dict[str, Any], needs_trial: bool = False) -> None:
        self.runner, self.summary = saving.read(buffers, needs_trial)
        self.buffers = list(buffers.values())
        # The other constants are read where they lie.
        self.copied = [buffers["graph"], *packed_constants(self.runner.program)]
        self.watch = Watch(self.copied)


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
        buffers["format_version"] = torch.tensor(saving.FORMAT_VERSION, device="cpu")
        is_unchecked = saving.version_of(state) == 1
        loaded = _Loaded(buffers, needs_trial=is_unchecked)
        if is_unchecked and like is not None:  # damage here would pass the trial
            new, old = loaded.runner.program, like.runner.program
            if (list(new.arguments), new.positional) != (list(old.arguments), old.positional):
                raise ValueError("the saved graph takes other arguments than this model does")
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
            if torch.compiler.is_exporting() or recorder():
                raise RuntimeError(
                    "a QuantizedModel cannot be exported or traced: save its state_dict"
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
        """Each layer, whether it runs in int8, and its error on the first calibration batch."""
        return self._current().summary

    def extra_repr(self) -> str:
        summary = self._loaded.summary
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
        own: dict[str, Any] = self._buffers
        if not state:
            missing_keys += [prefix + name for name in own]
            return
        if {"format_version", "graph"} <= state.keys():
            saving.version_of(state)
        faults = [f"Missing key {prefix + name!r}" for name in own if name not in state]
        for name in filter(saving.is_buffer, state):
            if name not in own:
                faults.append(f"Unexpected key {prefix + name!r}")
            elif name != "graph" and getattr(state[name], "shape", None) != own[name].shape:
                faults.append(f"size mismatch for {prefix + name!r}, not {list(own[name].shape)}")
        if faults:
            raise _StateMismatchError(
                f"a QuantizedModel loads all of a state that fits it: {'; '.join(faults[:8])}"
            )
        self._adopt(saving.verified_copy(state), self._loaded)

    # Packed weights suit one processor, so a pickle holds the plain ones.
    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        return {key: value for key, value in state.items() if key != "_loaded"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        tensors = state["_buffers"] | state.get("_stand_ins", {})
        self._adopt({name: private(tensor) for name, tensor in tensors.items()})
