"""Has Dynamo compile again when a module gets a hook, which by default it would never call."""

from functools import partial
from typing import Any

import torch
from torch._dynamo import guards
from torch._dynamo.source import GlobalStateSource
from torch._guards import Guard, TracingContext
from torch.utils.hooks import RemovableHandle


def _expect_empty(builder: guards.GuardBuilder, _: Guard, *, names: tuple[str, ...]) -> None:
    """One Python function, since a guard for each dictionary takes several times as long.

    Every hook takes an id, so a process that never registers one is spared even that.
    """
    helpers = guards._get_closure_vars()
    source = guards.build_guard_function([f"not {name}" for name in names], ", ".join(helpers))[1]
    scope: dict[str, Any] = {"G": builder.scope["G"]}
    exec(source, scope)
    builder.add_python_lambda_leaf_guard_to_root(
        ["handles.next_id == 0 or are_empty(L)"],
        ["a module has a new hook"],
        {"handles": RemovableHandle, "are_empty": scope["___make_guard_fn"](*helpers.values())},
    )


def guard_against_new_hooks() -> None:
    """Of the frame that is being compiled. Dynamo lists these guards, and then skips them."""
    names = sorted(
        guard.name
        for guard in TracingContext.get().guards_context.dynamo_guards
        if guard.create_fn is guards.GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT
        and (torch.is_grad_enabled() or "._backward_" not in guard.name)
    )
    if names:
        guard = GlobalStateSource().make_guard(partial(_expect_empty, names=tuple(names)))
        guards.install_guard(guard)
