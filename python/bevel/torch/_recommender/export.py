"""Any recommender as a model."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from bevel._arguments import by_name, expect_dicts
from bevel._arrays import Array, DType
from bevel._regions import Path
from bevel.embedding import Table
from bevel.model import Feature, IdMap, save_network
from bevel.network import Network
from bevel.torch._conversion import evaluating
from bevel.torch._recommender.example import Example
from bevel.torch._recommender.precision import Chooser, Trial, error_of
from bevel.torch._recommender.shards import Shards, folder_of, unwrapped
from bevel.torch._recommender.tables import Source, collision_maps
from bevel.torch._recommender.tracing import Needs, scores_of, trace
from bevel.torch._sharded import spool

_FLOAT_ERROR = 0.01
"""Room for float32's rounding in an ill-conditioned model, and for tables in 16 bits."""


def _fits(function: Callable[..., Any]) -> Callable[..., bool]:
    def fits(*arguments: Any, **keywords: Any) -> bool:
        try:
            inspect.signature(getattr(function, "forward", function)).bind(*arguments, **keywords)
        except TypeError:
            return False
        return True

    return fits


def _check(network: Network, trial: Trial, exact: Mapping[str, Tensor]) -> None:
    """Requests are cut into chunks, so each sample must also score the same alone."""
    whole = trial.scores(network, {})
    if (error := error_of(whole, exact)) > _FLOAT_ERROR:
        raise ValueError(
            f"on the example the export differs from the model by {error:.2g} of its scores' "
            "spread: does the model draw random numbers, or keep state?"
        )
    samples = torch.arange(trial.request.samples)
    sizes = sum(bags.lengths for bags in trial.request.bags.values())
    order = torch.as_tensor(sizes).argsort()
    for chosen in order[:1], order[-1:], samples.flip(0)[: len(samples) // 2 + 1], order[[0, 0]]:
        try:
            scores = trial.scores(network, {}, chosen)
        except (ValueError, IndexError) as failure:
            raise ValueError(f"the model cannot score {len(chosen)} sample(s): {failure}") from None
        for name, x in scores.items():
            if not torch.allclose(x, whole[name][chosen], 1e-5, 1e-6, equal_nan=True):
                raise ValueError(
                    f"a sample's {name!r} depends on the other samples of its batch, or on how far "
                    "their histories are padded"
                )


def _names(sources: Sequence[Source]) -> dict[Source, str]:
    """Collections that share a table's memory share its name. Others may need a number."""
    names: dict[Source, str] = {}
    shared: dict[Any, str] = {}
    for source in sources:
        rows, name, count = source.rows, source.name, 1
        memory = (
            (rows.data_ptr(), rows.shape, rows.stride()) if isinstance(rows, Tensor) else source
        )
        identity = source if source.id_map else memory
        while identity not in shared and name in shared.values():
            count += 1
            name = f"{source.name}.{count}"
        names[source] = shared.setdefault(identity, name)
    return names


def _id_maps(given: Any, needs: Needs, names: Mapping[Source, str]) -> dict[str, IdMap | Array]:
    own = {name: source.id_map for source, name in names.items() if source.id_map}
    if hasattr(given, "_managed_collision_modules"):
        tables = {key: table for table, keys in given._table_to_features.items() for key in keys}
        tables |= {each.key: names[each.source] for each in needs.lookups}
        given = {k: x for k, x in collision_maps(given, tables).items() if k in names.values()}
    given = {} if given is None else given
    expect_dicts(id_maps=given)
    for each in needs.lookups:
        if (name := names[each.source]) in given and name in own:
            raise ValueError(f"id_maps has {name!r}, whose ids the model maps itself")
        if name in given and ("ids", each.key) in needs.lists:
            raise ValueError(
                f"the model computes with the ids of {each.key!r}, which under id_maps would be raw"
            )
    return {**own, **given}


def _weighted(needs: Needs, example: Example) -> bool | None:
    settings = {each.weighted for each in needs.lookups}
    has_weights = any(bags.weights is not None for bags in example.request.bags.values())
    if has_weights and (settings != {False} or "weights" in dict(needs.lists)):
        return True
    return None if None in settings else False


def export_recommender(
    model: nn.Module | Callable[..., Any],
    example: Any,
    path: Path,
    *,
    max_error: float = 0.04,
    dtype: DType | Mapping[str, DType] | None = None,
    id_maps: Mapping[str, IdMap | Array] | nn.Module | None = None,
    tables: Mapping[str, Table | Array] | None = None,
) -> None:
    """Write a module of embedding collections and any network, for ``bevel.Model`` and for C.

    ``model`` is the module, or one of its methods, such as a tower. The collections are TorchRec's
    or Bevel's, pooled or not. ``example`` is its arguments: ``(dense, batch)``, or
    ``(None, batch)`` without dense features. They may lie in a container, such as TorchRec's
    ``Batch``. A few hundred real samples are best.

    The export is checked against the module on the example. Tables and layers become int8 where
    that keeps each result within ``max_error``: the norm of its difference from the module's, over
    the norm of that less its mean. With 0 all stay float32. ``dtype`` fixes the type of the float
    tables, or as a dict of some. ``id_maps`` is as for ``export_dlrm``. ``tables`` are further
    ones for ``Model.search``, such as an item tower's outputs, and by default stay float32.

    If the collections are sharded, every rank makes this call. Rank 0 writes the file from its own
    arguments, and no rank holds another's rows in memory.
    """
    model, tables = unwrapped(model), {} if tables is None else tables
    owner = getattr(model, "__self__", model)
    if not isinstance(owner, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}, expected a Module or its method")
    if not max_error >= 0:
        raise ValueError(f"max_error is {max_error}, expected 0 or more")
    expect_dicts(tables=tables)

    def write(plain: nn.Module) -> None:
        function = plain if model is owner else model
        _export(plain, function, example, path, max_error, dtype, id_maps, tables)

    with spool.unmapping_pages():
        if shards := Shards.of(owner):
            shards.export(owner, path, write)
        else:
            write(owner)


def _export(
    owner: nn.Module,
    model: Callable[..., Any],
    example: Any,
    path: Path,
    max_error: float,
    dtype: DType | Mapping[str, DType] | None,
    id_maps: Mapping[str, IdMap | Array] | nn.Module | None,
    tables: Mapping[str, Table | Array],
) -> None:
    given = Example(example, _fits(model))
    with evaluating(owner):
        dense = None if given.dense is None else given.dense.clone()
        exact = scores_of(given.call(model, dense, given.batch), given.request.samples)
        network, needs = trace(owner, model, given)
    exact = dict(zip((port.name for port in network.outputs), exact.values(), strict=True))
    trial = Trial(needs, given.request)
    names = _names(trial.sources)
    maps = _id_maps(id_maps, needs, names)
    _check(network, trial, exact)

    if taken := [name for name in tables if name in names.values()]:
        raise ValueError(f"tables has {taken}, which the model has itself")
    asked = by_name(dtype, dict.fromkeys([*names.values(), *tables]), "dtype", None)
    fixed = {s: asked[n] for s, n in names.items() if asked[n] and isinstance(s.rows, Tensor)}
    chooser = Chooser(trial, exact, max_error)
    dtypes = chooser.tables(network, fixed)
    weighted = _weighted(needs, given)
    stored = {
        name: spool.converted(name, s.rows, dtypes[s], folder_of(path)) if s in dtypes else s.rows
        for s, name in names.items()
    }
    save_network(
        path,
        {**stored, **tables},
        [
            Feature(
                x.key,
                names[x.source],
                x.mode,
                x.padding_idx,
                weighted is True and x.weighted is False,
            )
            for x in needs.lookups
        ],
        chooser.layers(network, dtypes),
        dtype={name: asked[name] or "float32" for name in tables},
        weighted=weighted,
        id_maps=maps,
    )
