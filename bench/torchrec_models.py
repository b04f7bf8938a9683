"""TorchRec's MLPerf DLRM-DCNv2 with its rows capped, in float and quantized, and its batches."""

import ctypes
import functools
import math
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from bench import machine
from bench.embedding import MLPERF_DIM, MLPERF_IDS, MLPERF_ROWS

ROW_CAP = 200_000  # 210 MiB of tables in int8
DENSE_FEATURES, CROSS_LAYERS, CROSS_RANK = 13, 3, 512
BOTTOM_SIZES, TOP_SIZES = [512, 256, MLPERF_DIM], [1024, 1024, 512, 256, 1]
KEYS = [f"cat_{table}" for table in range(len(MLPERF_ROWS))]
IDS_IN_ROTATION = 2 << 20  # so that no batch finds its rows still cached from its last turn


def import_torchrec(threads: int) -> Any:
    """TorchRec at its best on so many threads. Call this before anything imports ``fbgemm_gpu``."""
    # FBGEMM's lookup is serial without these.
    os.environ.update(FBGEMM_TBE_MAX_NUM_THREADS=str(threads), FBGEMM_TBE_MIN_TABLES_PER_THREAD="1")
    machine.limit_torch(threads)
    # Otherwise FBGEMM binds to a second, empty copy of cpuinfo, and runs its reference kernels.
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch.so"), ctypes.RTLD_GLOBAL)
    import torchrec

    return torchrec


def float_model(cap: int = ROW_CAP) -> nn.Module:
    """The same on every call. TorchRec's own initial weights would give all samples one score, so
    these keep their distributions and are scaled to carry a signal."""
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
    from torchrec.models.dlrm import DLRM_DCN

    torch.manual_seed(0)
    tables = [
        EmbeddingBagConfig(
            name=f"t_{key}",
            num_embeddings=min(rows, cap),
            embedding_dim=MLPERF_DIM,
            feature_names=[key],
            init_fn=functools.partial(nn.init.uniform_, a=-(ids**-0.5), b=ids**-0.5),
        )
        for key, rows, ids in zip(KEYS, MLPERF_ROWS, MLPERF_IDS, strict=True)
    ]
    # On the meta device, nn.EmbeddingBag does not first draw rows of its own.
    bags = EmbeddingBagCollection(tables, device=torch.device("meta")).to_empty(device="cpu")
    model: nn.Module = DLRM_DCN(
        bags, DENSE_FEATURES, BOTTOM_SIZES, TOP_SIZES, CROSS_LAYERS, CROSS_RANK
    )
    with torch.no_grad():
        for table in tables:
            table.init_fn(bags.embedding_bags[table.name].weight)
        for layer in model.modules():
            if isinstance(layer, nn.Linear):
                layer.weight *= math.sqrt(6)
    return model.eval().requires_grad_(False)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias is not None, device="meta")
    parameters = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    layer.load_state_dict(parameters, assign=True)
    return layer


class LinearCrossNet(nn.Module):
    """A ``LowRankCrossNet`` made of ``nn.Linear``, which is what quantization looks for."""

    def __init__(self, crossnet: Any) -> None:
        super().__init__()
        parameters = zip(crossnet.V_kernels, crossnet.W_kernels, crossnet.bias, strict=True)
        self.layers = nn.ModuleList(
            nn.Sequential(_linear(down), _linear(up, bias)) for down, up, bias in parameters
        )

    def forward(self, first: torch.Tensor) -> torch.Tensor:
        x = first
        for layer in self.layers:
            x = torch.addcmul(x, first, layer(x))
        return x


def quantize(model: Any) -> nn.Module:
    """Gives a DLRM int8 tables and int8 layers, in place, by TorchRec's and torch's own calls."""
    from torchrec.inference.modules import quantize_inference_model

    if hasattr(model.inter_arch, "crossnet"):
        model.inter_arch.crossnet = LinearCrossNet(model.inter_arch.crossnet)
    quantize_inference_model(model, quantization_dtype=torch.int8)
    quantization: Any = torch.ao.quantization
    layers = {nn.Linear: quantization.per_channel_dynamic_qconfig}
    quantized: nn.Module = quantization.quantize_dynamic(model, layers, inplace=True)
    return quantized.eval()


def batches(samples: int, cap: int = ROW_CAP, most: int = 2000) -> list[tuple[torch.Tensor, Any]]:
    """Dense features and ``KeyedJaggedTensor``s of uniform ids, to be scored in rotation.

    A ``KeyedJaggedTensor`` keeps the offsets that it works out: see ``fresh``.
    """
    from torchrec import KeyedJaggedTensor

    random = torch.Generator().manual_seed(samples)
    lengths = torch.tensor(MLPERF_IDS, dtype=torch.int32).repeat_interleave(samples)
    limits = torch.tensor(MLPERF_ROWS).clamp(max=cap).repeat_interleave(samples)
    limits = limits.repeat_interleave(lengths)
    count = min(math.ceil(IDS_IN_ROTATION / len(limits)), most)
    ids = (torch.randint(2**62, (count, len(limits)), generator=random) % limits).int()
    dense = torch.rand(count, samples, DENSE_FEATURES, generator=random)
    return [
        (features, KeyedJaggedTensor(KEYS, values, lengths=lengths))
        for features, values in zip(dense, ids, strict=True)
    ]


def fresh(batch: Any) -> Any:
    """The batch as a request brings it: its keys, values and lengths, and nothing worked out."""
    return type(batch)(batch.keys(), batch.values(), lengths=batch.lengths())
