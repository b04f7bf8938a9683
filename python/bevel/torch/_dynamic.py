"""Replaces the modules of a float model that multiply by their weights."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torch.nn.utils import parametrize

from bevel.torch._attention import MultiheadAttention
from bevel.torch._conversion import computes_weight, deep_copy, skipped_modules, weight_and_bias
from bevel.torch._linear import FORMAT_VERSION, Int8Weights, Linear, TiedEmbedding
from bevel.torch._linear_probe import linear_layout
from bevel.torch._static import LayerSummary, Summary

AnyModule = TypeVar("AnyModule", bound=nn.Module)
Names = dict[nn.Module, str]
Groups = list[list[nn.Module]]
Layouts = dict[nn.Module, bool]  # whether each linear layer's weight is transposed

_SMALLEST_VOCABULARY = 4096
_LINEAR_TYPES = nn.Linear, NonDynamicallyQuantizableLinear
_KNOWN_TYPES = *_LINEAR_TYPES, nn.Embedding, nn.MultiheadAttention

# ---- Which modules convert ----


def _type_of(module: nn.Module) -> type:
    return parametrize.type_before_parametrizations(module)


def _find_linears(names: Names, skipped: set[int]) -> Layouts:
    layouts = {
        module: False if _type_of(module) in _LINEAR_TYPES else linear_layout(module)
        for module in names
        if id(module) not in skipped
    }
    return {module: layout for module, layout in layouts.items() if layout is not None}


def _obstacle(module: nn.Module, is_linear: bool) -> str:
    """Why it may not compute what a known module does, or nothing."""
    if not is_linear and _type_of(module) not in _KNOWN_TYPES:
        return "a subclass" if isinstance(module, _KNOWN_TYPES) else "no dynamic form"
    if "forward" in vars(module):
        return "its forward is patched"
    hooks = module._forward_pre_hooks.values()
    is_hooked = any(k.endswith("weight") and torch.is_tensor(x) for k, x in vars(module).items())
    if is_hooked and not (is_linear and hooks and all(map(computes_weight, hooks))):
        return "a hook sets its weight"
    return "it has max_norm" if getattr(module, "max_norm", None) is not None else ""


def _weight_key(module: nn.Module, is_transposed: bool) -> object:
    """The same for modules whose weights are tied."""
    weight = module._parameters.get("weight")
    return module if weight is None else (id(weight), is_transposed)


def _choose(names: Names, skipped: set[int], linears: Layouts) -> tuple[Groups, Names]:
    """The modules to convert, grouped by their weights, and why each of the others is not."""
    reasons = {m: "skipped" if id(m) in skipped else _obstacle(m, m in linears) for m in names}
    for module in names:
        if isinstance(module, nn.MultiheadAttention) and reasons[module]:
            reasons[module.out_proj] = reasons[module]  # torch would only read its weight
    tied = defaultdict(list)
    for module in names:
        if not reasons[module]:
            tied[_weight_key(module, linears.get(module, False))].append(module)
    groups = [g for g in tied.values() if not all(isinstance(m, nn.Embedding) for m in g)]

    # A weight that a float module needs too is held twice, which the others must pay for.
    users = Counter(id(p) for m in names for p in m._parameters.values())
    doubled, growth = [], 0
    for group in groups:
        weight = group[0]._parameters.get("weight")
        is_doubled = weight is not None and users[id(weight)] > len(group)
        doubled += [group] * is_doubled
        for p in group[0].parameters(recurse=False):
            growth += p.numel() - (0 if is_doubled else p.nbytes) if p.ndim == 2 else 0
    if growth > 0:
        groups = [group for group in groups if group not in doubled]
        reasons |= {m: "its weight is needed in float" for group in doubled for m in group}
    chosen = {module for group in groups for module in group}
    return groups, {m: reasons[m] or "a table" for m in names if m not in chosen}


# ---- Converting ----


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise type(error)(f"cannot quantize the weight of {name!r}: {error}") from error


def _scores_a_vocabulary(linears: Layouts) -> bool:
    """A language model's top tokens are often close, so all its layers take the finer codes."""
    if not linears:
        return False
    last, is_transposed = list(linears.items())[-1]
    return weight_and_bias(last)[0].shape[is_transposed] >= _SMALLEST_VOCABULARY


def _convert(group: list[nn.Module], linears: Layouts, is_precise: bool) -> list[nn.Module]:
    """The first holds the weights."""
    if isinstance(group[0], nn.MultiheadAttention):
        return [MultiheadAttention._of(group[0], is_precise)]
    made: list[Int8Weights] = []
    for module in group:
        (weight, bias), holder = weight_and_bias(module), made[0] if made else None
        made.append(
            Linear._of(weight, bias, is_precise, holder, linears[module])
            if module in linears
            else TiedEmbedding._of(weight, is_precise, holder)
        )
    layers = [layer for layer in made if isinstance(layer, Linear)]
    for layer in layers:
        layer._shares_packing = len(layers) > 1
    return [*made]


def _carry_over(source: nn.Module, target: nn.Module, memo: dict[int, Any]) -> None:
    """Hooks and other attributes, which then refer to the copy of the model."""
    own = "_parameters", "_buffers", "_non_persistent_buffers_set", "_compiled_call_impl"
    dropped = *own, "weight", "bias", "bias_k", "bias_v"
    state = {k: v for k, v in vars(source).items() if k not in dropped}
    state["_modules"] = {k: v for k, v in source._modules.items() if k != "parametrizations"}
    for name in ("_forward_pre_hooks", "_state_dict_hooks", "_load_state_dict_pre_hooks"):
        state[name] = type(state[name])(x for x in state[name].items() if not computes_weight(x[1]))
    state = deep_copy(state, memo)
    state["_modules"] = target._modules | state["_modules"]
    vars(target).update(state)


def _keep_saved_floats(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Formats 1 and 2 left more modules in float. A version tells those to stay so."""
    keys = [
        f"{name}.format_version"
        for name, module in model.named_modules(prefix=prefix[:-1], remove_duplicate=False)
        if isinstance(module, Int8Weights)
    ]
    if older := [
        state[key] for key in keys if int(state.get(key, FORMAT_VERSION)) < FORMAT_VERSION
    ]:
        for key in keys:
            state.setdefault(key, older[0])


# ---- The summary ----


def _summarize(names: Names, reasons: Names, groups: Groups) -> list[LayerSummary]:
    rows = []
    holders = {module: names[group[0]] for group in groups for module in group[1:]}
    for module, name in names.items():
        has_matrix = any(p.ndim > 1 for p in module.parameters(recurse=False))
        if module not in reasons or (has_matrix and "parametrizations" not in name.split(".")):
            kind = _type_of(module).__name__
            kind += f", tied to {holders[module]}" if module in holders else ""
            reason = reasons.get(module, "")
            rows.append(LayerSummary(name, kind, not reason, reason, None, None))
    return rows


def _refuse(rows: list[LayerSummary]) -> ValueError:
    left = Counter(f"{row.operator} ({row.reason})" for row in rows)
    found = ", ".join(f"{count} {words}" for words, count in left.items()) or "no weight matrix"
    return ValueError(
        f"no layer can be quantized dynamically: the model has {found}. "
        "quantize_static takes convolutions, and products in a model's own code"
    )


def quantize_dynamic(model: AnyModule, *, skip: Collection[str] = ()) -> AnyModule:
    """A copy of ``model`` whose linear layers and attention projections are int8.

    ``skip`` names modules, as ``named_modules()`` does, to leave in float with all they contain.
    The copy's ``summary()`` says what became of each module with a weight matrix. A model without
    any such layer is a ``ValueError``.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a torch.nn.Module")
    names = {module: name for name, module in model.named_modules()}
    skipped = skipped_modules(model, skip)
    linears = _find_linears(names, skipped)
    groups, reasons = _choose(names, skipped, linears)
    done = [module for module in names if isinstance(module, Int8Weights)]
    rows = _summarize(names, {m: x for m, x in reasons.items() if m not in done}, groups)
    if not groups and not done:
        raise _refuse(rows)

    # deepcopy takes these in place of the float modules, whose weights it then never copies.
    memo: dict[int, Any] = {}
    is_precise = _scores_a_vocabulary(linears)
    for group in groups:
        with _blaming(names[group[0]]):
            memo.update(zip(map(id, group), _convert(group, linears, is_precise), strict=True))
    result = deep_copy(model, memo)
    for group in groups:
        for module in group:
            _carry_over(module, memo[id(module)], memo)

    # These have a fused float path that reads the weights and would pass our layers by.
    for module in result.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0
        elif isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
    if not isinstance(result, Int8Weights):
        result.register_load_state_dict_pre_hook(_keep_saved_floats)  # type: ignore[no-untyped-call]
    if getattr(getattr(result, "summary", partial(Summary)), "func", None) is Summary:
        vars(result)["summary"] = partial(Summary, rows)
    return result
