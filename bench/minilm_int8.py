"""all-MiniLM-L6-v2 under torch, on the lines of a text file: float32, torch's int8 and Bevel's.

python -m bench.minilm_int8 README.md
"""

import statistics
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

import bevel
import bevel.torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
BATCH = 32
MOST_TOKENS = 256  # what the model was trained for
COMPARED_LINES = 256  # so that a long file stays quick
ROUNDS = 7

Batches = Sequence[Mapping[str, Tensor]]


def tokenize(tokenizer: Any, texts: Sequence[str]) -> Batches:
    options = {
        "padding": True,
        "truncation": True,
        "max_length": MOST_TOKENS,
        "return_tensors": "pt",
    }
    return [tokenizer(texts[at : at + BATCH], **options) for at in range(0, len(texts), BATCH)]


@torch.inference_mode()
def embed(model: nn.Module, batches: Batches) -> Tensor:
    """Unit vectors, each the mean over a text's tokens."""
    sums = [
        (model(**batch).last_hidden_state * batch["attention_mask"].unsqueeze(-1)).sum(1)
        for batch in batches
    ]
    return nn.functional.normalize(torch.cat(sums))


def compare(models: Mapping[str, nn.Module], batches: Batches) -> None:
    """Times the models in turns, on the same cores, and prints their agreement with float32."""
    vectors = {name: embed(model, batches) for name, model in models.items()}
    times: dict[str, list[float]] = {name: [0.0] * ROUNDS for name in models}
    for round_index in range(ROUNDS):
        for batch in batches:
            for name, model in models.items():
                start = time.perf_counter()
                embed(model, [batch])
                times[name][round_index] += time.perf_counter() - start
    seconds = {name: statistics.median(rounds) for name, rounds in times.items()}

    count = len(vectors["float32"])
    print(f"\nTier {bevel.info()['isa']}, {torch.get_num_threads()} thread(s), {count} line(s)")
    print(f"{'':12} {'ms':>9} {'speed':>7} {'mean cosine':>12} {'least':>7}")
    for name in models:
        cosines = (vectors[name] * vectors["float32"]).sum(1)
        print(
            f"{name:12} {seconds[name] * 1e3:9.1f} {seconds['float32'] / seconds[name]:6.2f}x"
            f" {cosines.mean():12.4f} {cosines.min():7.4f}"
        )


def torch_int8(model: nn.Module) -> dict[str, nn.Module]:
    """torch's own dynamic quantization, where the installed torch still has it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            quantize: Any = torch.ao.quantization.quantize_dynamic
            return {"torch int8": quantize(model, {nn.Linear})}
    except (AttributeError, RuntimeError) as error:
        print(f"torch's own quantization is not available: {error}", file=sys.stderr)
        return {}


def main(path: Path) -> None:
    texts = sorted(filter(None, map(str.strip, path.read_text().split("\n"))), key=len)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32).eval()
    int8_model = bevel.torch.quantize_dynamic(model)
    models = {"float32": model, **torch_int8(model), "Bevel int8": int8_model}
    compare(models, tokenize(tokenizer, texts[:: -(-len(texts) // COMPARED_LINES)]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
