"""Rank the lines of a text file against a query, with a sentence encoder in int8.

python examples/rank_lines.py README.md "how do I run the tests?"
"""

import argparse
import codecs
import statistics
import sys
import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import bevel
import bevel.torch

BATCH = 32
MOST_TOKENS = 256  # what the default model was trained for
COMPARED_LINES = 256  # the float models see only this many, so that a long file stays quick
ROUNDS = 7

Batches = Sequence[Mapping[str, Tensor]]


def read_lines(path: Path, encoding: str | None) -> dict[int, str]:
    """The lines that hold text, by their number."""
    data = path.read_bytes()
    if encoding is None:
        is_utf32 = data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE))
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        encoding = "utf-32" if is_utf32 else "utf-16" if is_utf16 else "utf-8-sig"
    advice = "if it is text, name its encoding, as in --encoding cp1252"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        raise ValueError(f"byte {error.start} is not {error.encoding}: {advice}") from None
    if "\0" in text:
        raise ValueError(f"it holds NUL bytes: {advice}")
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    numbered = {number: line.strip() for number, line in enumerate(lines, 1) if line.strip()}
    if not numbered:
        raise ValueError("it has no text")
    return numbered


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


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank the lines of a text file against a query.")
    parser.add_argument("file", type=Path)
    parser.add_argument("query")
    parser.add_argument("--top", type=int, default=5, help="how many lines to print")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--encoding", help="by default UTF-8, or what a byte order mark says")
    arguments = parser.parse_args()
    if arguments.top < 1 or not arguments.query.strip():
        parser.error("--top must be at least 1" if arguments.top < 1 else "the query is empty")
    try:
        lines = read_lines(arguments.file, arguments.encoding)
    except (OSError, ValueError, LookupError) as error:
        sys.exit(f"cannot read {arguments.file}: {error}")

    import transformers  # slow, so only once the arguments are known to be good

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        model = transformers.AutoModel.from_pretrained(arguments.model, dtype=torch.float32).eval()
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {arguments.model}: {error}")

    int8_model = bevel.torch.quantize_dynamic(model)

    numbers = sorted(lines, key=lambda number: len(lines[number]))  # batches with little padding
    texts = [lines[number] for number in numbers]
    query = embed(int8_model, tokenize(tokenizer, [arguments.query]))[0]
    best = (embed(int8_model, tokenize(tokenizer, texts)) @ query).topk(
        min(arguments.top, len(texts))
    )
    for score, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
        # Control characters in the file must not reach the terminal.
        shown = "".join(letter if letter.isprintable() else " " for letter in texts[index])
        shown = shown.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)
        print(f"{score:.3f}  line {numbers[index]}: {shown}")

    sample = texts[:: -(-len(texts) // COMPARED_LINES)]
    models = {"float32": model, **torch_int8(model), "Bevel int8": int8_model}
    compare(models, tokenize(tokenizer, sample))


if __name__ == "__main__":
    main()
