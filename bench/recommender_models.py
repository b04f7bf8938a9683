"""Three recommenders on TorchRec's collections, their batches, and their twins for ONNX."""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

KEYS, ROWS, DENSE_FEATURES = [f"cat_{table}" for table in range(26)], 50_000, 13
SEQUENCE_KEYS, LENGTH, WIDTH = ["history", "item"], 50, 64


class Request(NamedTuple):
    dense: Tensor
    """Without columns for SASRec."""
    ids: Tensor
    lengths: Tensor


def _bags(dim: int) -> Any:
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig

    configs = [EmbeddingBagConfig(ROWS, dim, f"t_{key}", feature_names=[key]) for key in KEYS]
    bags = EmbeddingBagCollection(configs, device=torch.device("meta")).to_empty(device="cpu")
    for table in bags.parameters():
        nn.init.uniform_(table, -0.1, 0.1)
    return bags


def _mlp(*widths: int) -> nn.Sequential:
    layers = map(nn.Linear, widths, widths[1:])
    return nn.Sequential(*(step for layer in layers for step in (layer, nn.ReLU())))


class DeepFM(nn.Module):
    """As in its paper: factorization machines, beside three hidden layers of 400."""

    def __init__(self, dim: int = 16) -> None:
        super().__init__()
        self.bags, self.dim = _bags(dim), dim
        width = DENSE_FEATURES + len(KEYS) * dim
        self.linear = nn.Linear(width, 1)
        self.deep = nn.Sequential(*_mlp(width, 400, 400, 400), nn.Linear(400, 1))

    def forward(self, dense: Tensor, batch: Any) -> Tensor:
        pooled = self.bags(batch).values()
        x, rows = torch.cat([dense, pooled], 1), pooled.view(-1, len(KEYS), self.dim)
        pairs = 0.5 * (rows.sum(1) ** 2 - (rows * rows).sum(1)).sum(1, keepdim=True)
        logits: Tensor = self.linear(x) + pairs + self.deep(x)
        return logits


class Experts(nn.Module):
    """A multi-gate mixture of experts for two tasks."""

    def __init__(self, dim: int = 16, experts: int = 4) -> None:
        super().__init__()
        self.bags = _bags(dim)
        width = DENSE_FEATURES + len(KEYS) * dim
        self.experts = nn.ModuleList(_mlp(width, 256, 128) for _ in range(experts))
        self.gates = nn.ModuleList(nn.Linear(width, experts) for _ in range(2))
        self.towers = nn.ModuleList(nn.Sequential(_mlp(128, 64), nn.Linear(64, 1)) for _ in "ab")

    def forward(self, dense: Tensor, batch: Any) -> Tensor:
        x = torch.cat([dense, self.bags(batch).values()], 1)
        experts = torch.stack([expert(x) for expert in self.experts], 1)
        mixed = [(gate(x).softmax(1).unsqueeze(2) * experts).sum(1) for gate in self.gates]
        return torch.cat([tower(y) for tower, y in zip(self.towers, mixed, strict=True)], 1)


class _Block(nn.Module):
    def __init__(self, heads: int = 2) -> None:
        super().__init__()
        self.heads, self.first, self.second = heads, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.project, self.join = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.feed = nn.Sequential(*_mlp(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        heads = self.project(self.first(x)).view(-1, LENGTH, 3, self.heads, WIDTH // self.heads)
        q, k, v = heads.permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.join(attended.transpose(1, 2).flatten(2))
        y: Tensor = x + self.feed(self.second(x))
        return y


class SASRec(nn.Module):
    """Scores an item by the state of the last token of a history."""

    def __init__(self) -> None:
        from torchrec import EmbeddingCollection, EmbeddingConfig

        super().__init__()
        config = EmbeddingConfig(ROWS, WIDTH, "products", feature_names=SEQUENCE_KEYS)
        self.rows = EmbeddingCollection([config])
        nn.init.uniform_(self.rows.embeddings["products"].weight, -1, 1)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH) / 4)
        self.blocks, self.norm = nn.Sequential(_Block(), _Block()), nn.LayerNorm(WIDTH)

    def score(self, history: Tensor, lengths: Tensor, item: Tensor) -> Tensor:
        x = self.blocks(history + self.positions)
        last = x[torch.arange(x.shape[0]), lengths.long() - 1]
        scores: Tensor = (self.norm(last) * item).sum(1, keepdim=True)
        return scores

    def forward(self, dense: Tensor, batch: Any) -> Tensor:
        rows = self.rows(batch)
        history = rows["history"]
        return self.score(history.to_padded_dense(LENGTH), history.lengths(), rows["item"].values())


MODELS: dict[str, Any] = {"DeepFM": DeepFM, "Mixture of experts": Experts, "SASRec": SASRec}


def float_model(name: str) -> Any:
    """The same on every call."""
    torch.manual_seed(0)
    return MODELS[name]().eval().requires_grad_(False)


def keys_of(name: str) -> list[str]:
    return SEQUENCE_KEYS if name == "SASRec" else KEYS


def requests(name: str, samples: int, seed: int = 0) -> list[Request]:
    """To be scored in rotation. Histories have 1 to 50 items, and other features one."""
    random = torch.Generator().manual_seed(samples + seed)

    def draw() -> Request:
        lengths = torch.ones(len(keys_of(name)) * samples, dtype=torch.int32)
        if name == "SASRec":
            lengths[:samples] = torch.randint(1, LENGTH + 1, (samples,), generator=random)
        ids = torch.randint(ROWS, (int(lengths.sum()),), generator=random, dtype=torch.int32)
        dense = torch.rand(samples, DENSE_FEATURES * (name != "SASRec"), generator=random)
        return Request(dense, ids, lengths)

    return [draw() for _ in range(min(math.ceil(8192 / samples), 256))]


def quantize(model: Any) -> Any:
    """int8 tables and layers, in place, by TorchRec's and torch's own calls."""
    from torchrec.inference.modules import quantize_inference_model

    quantize_inference_model(model, quantization_dtype=torch.int8)
    quantization: Any = torch.ao.quantization
    layers = {nn.Linear: quantization.per_channel_dynamic_qconfig}
    return quantization.quantize_dynamic(model, layers, inplace=True).eval()


# ---- ONNX has no jagged tensors, so these take ids in matrices ----


class _Gathers(nn.Module):
    def __init__(self, bags: Any) -> None:
        super().__init__()
        self.tables = nn.ParameterList(bag.weight for bag in bags.embedding_bags.values())

    def forward(self, ids: Tensor) -> Any:
        from torchrec import KeyedTensor

        pooled = [table[own] for table, own in zip(self.tables, ids.unbind(), strict=True)]
        return KeyedTensor(KEYS, [], torch.cat(pooled, 1))


class _Padded(nn.Module):
    def __init__(self, model: SASRec) -> None:
        super().__init__()
        self.model = model

    def forward(self, history: Tensor, lengths: Tensor, item: Tensor) -> Tensor:
        table = self.model.rows.embeddings["products"]
        return self.model.score(table(history), lengths, table(item))


def onnx_twin(model: Any) -> Any:
    if isinstance(model, SASRec):
        return _Padded(model)
    twin = copy.copy(model)
    twin._modules = {**model._modules, "bags": _Gathers(model.bags)}
    return twin


def onnx_inputs(name: str, request: Request) -> dict[str, Tensor]:
    samples, ids = len(request.dense), request.ids.long()
    if name != "SASRec":
        return {"dense": request.dense, "ids": ids.view(len(KEYS), samples)}
    lengths = request.lengths[:samples].long()
    history = torch.zeros(samples, LENGTH, dtype=torch.int64)
    history[torch.arange(LENGTH) < lengths[:, None]] = ids[:-samples]
    return {"history": history, "lengths": lengths, "item": ids[-samples:]}
