"""Rank the lines of a text file against a query, with a sentence encoder's ONNX file.

pip install huggingface_hub tokenizers
python examples/rank_lines.py README.md "how do I run the tests?"
"""

import argparse
import codecs
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import bevel

BATCH = 32
MOST_TOKENS = 256  # what the default model was trained for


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


class Encoder:
    """A repository of the Hugging Face Hub, or a folder, with a tokenizer and an ONNX file."""

    def __init__(self, name: str) -> None:
        def fetch(file: str) -> str:
            return str(Path(name, file)) if Path(name).is_dir() else hf_hub_download(name, file)

        self.tokenizer = Tokenizer.from_str(Path(fetch("tokenizer.json")).read_text("utf-8"))
        self.tokenizer.enable_truncation(MOST_TOKENS)
        self.tokenizer.enable_padding()  # to the longest in each batch
        self.network = bevel.Network(fetch("onnx/model.onnx"), skip_padding=True)

    def embed(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """Unit vectors, each the mean over a text's tokens."""
        encoded = self.tokenizer.encode_batch(texts)
        fields = {
            "input_ids": np.array([text.ids for text in encoded]),
            "token_type_ids": np.array([text.type_ids for text in encoded]),
            "attention_mask": np.array([text.attention_mask for text in encoded]),
        }
        outputs = self.network.run({port.name: fields[port.name] for port in self.network.inputs})
        states = outputs[self.network.outputs[0].name]
        sums: NDArray[np.float32] = states.sum(1, where=fields["attention_mask"][..., None] == 1)
        sums /= np.linalg.norm(sums, axis=1, keepdims=True)
        return sums


def main() -> None:
    parser = argparse.ArgumentParser(description="Rank the lines of a text file against a query.")
    parser.add_argument("file", type=Path)
    parser.add_argument("query")
    parser.add_argument("--top", type=int, default=5, help="how many lines to print")
    parser.add_argument("--model", default="Xenova/all-MiniLM-L6-v2")
    parser.add_argument("--encoding", help="by default UTF-8, or what a byte order mark says")
    arguments = parser.parse_args()
    if arguments.top < 1 or not arguments.query.strip():
        parser.error("--top must be at least 1" if arguments.top < 1 else "the query is empty")
    try:
        lines = read_lines(arguments.file, arguments.encoding)
    except (OSError, ValueError, LookupError) as error:
        sys.exit(f"cannot read {arguments.file}: {error}")

    try:
        encoder = Encoder(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {arguments.model}: {error}")

    start = time.perf_counter()
    numbers = sorted(lines, key=lambda number: len(lines[number]))  # batches with little padding
    texts = [lines[number] for number in numbers]
    query = encoder.embed([arguments.query])[0]
    scores = np.concatenate(
        [encoder.embed(texts[at : at + BATCH]) @ query for at in range(0, len(texts), BATCH)]
    )
    seconds = time.perf_counter() - start
    for index in np.argsort(-scores, kind="stable")[: arguments.top]:
        # Control characters in the file must not reach the terminal.
        shown = "".join(letter if letter.isprintable() else " " for letter in texts[index])
        shown = shown.encode(sys.stdout.encoding, "replace").decode(sys.stdout.encoding)
        print(f"{scores[index]:.3f}  line {numbers[index]}: {shown}")
    print(f"{len(texts)} line(s) in {seconds:.2f} s, on {bevel.info()['isa']}", file=sys.stderr)


if __name__ == "__main__":
    main()
