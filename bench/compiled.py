"""torch models in float32 under `torch.compile`, with generated weights. Inductor has its best
settings for inference: frozen weights, and channels-last images. `Network.run` is the same model
from `to_network`, without Dynamo's guards.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.harness import Contender, Prepared, relative_error
from bench.plan import Family, Plan
from bench.tables import Row, Table, over

PEERS = ["Inductor", "Eager torch"]
SPEED = Table(
    "Under torch.compile",
    peers=PEERS,
    beside=["Network.run"],
    unit="ms",
    columns=[*map(over, PEERS), over("Network.run")],
    on_page=True,
)


@dataclass(frozen=True)
class Case:
    label: str
    name: str  # timm's, or "minilm"
    shape: tuple[int, ...]

    def __str__(self) -> str:
        return self.label

    def make(self) -> tuple[nn.Module, tuple[Tensor, ...]]:
        torch.manual_seed(0)
        if self.name != "minilm":
            import timm

            return timm.create_model(self.name).eval(), (torch.randn(self.shape),)
        from transformers import BertConfig, BertModel

        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
        ids = torch.randint(1000, 20000, self.shape)
        return BertModel(BertConfig(**sizes)).eval(), (ids, torch.ones_like(ids))


CASES = [
    Case("MiniLM, 1 x 16 tokens", "minilm", (1, 16)),
    Case("MiniLM, 8 x 128 tokens", "minilm", (8, 128)),
    Case("ResNet-50", "resnet50", (1, 3, 224, 224)),
    Case("MobileNetV3-large", "mobilenetv3_large_100", (1, 3, 224, 224)),
]


def _first(result: Any) -> Any:
    return (result if isinstance(result, Tensor) else next(iter(result.values()))).numpy()


def _prepared(run: Callable[[], Any], threads: int) -> Prepared:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    return Prepared(run, _first)


def _compiled(backend: str, case: Case, threads: int) -> Prepared:
    model, inputs = case.make()
    if backend == "inductor":
        from torch._inductor import config

        config.freezing = True
        if inputs[0].ndim == 4:
            inputs = (inputs[0].contiguous(memory_format=torch.channels_last),)
    else:
        import bevel

        bevel.set_num_threads(threads)
    return _prepared(partial(torch.compile(model, backend=backend), *inputs), threads)


def _eager(case: Case, threads: int) -> Prepared:
    model, inputs = case.make()
    return _prepared(partial(model, *inputs), threads)


def _as_network(case: Case, threads: int) -> Prepared:
    import bevel.torch

    bevel.set_num_threads(threads)
    model, inputs = case.make()
    network = bevel.torch.to_network(model, inputs)
    named = {port.name: x.numpy() for port, x in zip(network.inputs, inputs, strict=True)}
    return Prepared(partial(network.run, named), lambda outputs: next(iter(outputs.values())))


CONTENDERS: dict[str, Contender] = {
    "Bevel": partial(_compiled, "bevel"),
    "Inductor": partial(_compiled, "inductor"),
    "Eager torch": _eager,
    "Network.run": _as_network,
}


def run(plan: Plan) -> Iterator[Row]:
    for case in plan.cases(SPEED, CASES):
        with plan.race(CONTENDERS, rounds=9, block=0.1, seconds_a_case=6) as race:
            result = race.run(case)
        result.compare(PEERS, relative_error, 1e-3)
        yield result.row(SPEED, case)


FAMILY = Family("torch.compile", __doc__, [SPEED], run, ["torch"], passes=["listed"])
