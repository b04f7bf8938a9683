"""Language models in int8 without samples, against their float32 selves under torch. The text is
the prose of Python's language reference, in pieces of 256 tokens. `Network.quantize()` converts an
ONNX export, and `quantize_dynamic` the torch model.
"""

import pydoc_data.topics
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from bench import networks
from bench.harness import Values, in_new_process
from bench.networks import Case
from bench.plan import Family, Plan
from bench.tables import Row, Table, figure

CONVERSIONS = ["Network.quantize()", "quantize_dynamic"]
MASKED = Table(
    "Masked tokens in int8, without samples",
    "How often the top token is float32's, with every seventh token masked.",
    columns=[
        figure("masks", "Masks", "{:,.0f}".format),
        *(figure(name, name, "{:.1%}".format) for name in CONVERSIONS),
    ],
    on_page=True,
)
CAUSAL = Table(
    "Perplexity in int8, without samples",
    columns=[
        figure("float32", "float32"),
        *(figure(name, name, "{:+.1%}".format) for name in CONVERSIONS),
    ],
    on_page=True,
)
MASKED_CASES = [Case("RoBERTa-base", "roberta"), Case("BERT-base", "bert")]
CAUSAL_CASES = [Case("GPT-2", "gpt2"), Case("SmolLM2-135M", "smollm2")]
TOKENS, MASKED_PIECES, CAUSAL_PIECES, MASK_EVERY = 256, 32, 8, 7

Logits = Callable[[Values], Values]  # from the ids of one piece


def _prose() -> str:
    """Without code, tables and the paragraphs that several topics share."""
    paragraphs = "\n\n".join(pydoc_data.topics.topics.values()).split("\n\n")
    plain = [" ".join(p.split()) for p in paragraphs if p[:1].isalpha() and p.endswith(".")]
    return " ".join(dict.fromkeys(plain))


def _pieces(tokenizer: Any, count: int, length: int) -> Values:
    ids = tokenizer(_prose(), add_special_tokens=False, verbose=False).input_ids
    starts = np.linspace(0, len(ids) - length, count).astype(int)
    return np.array([ids[start : start + length] for start in starts])


def _on_torch(model: Any) -> Logits:
    import torch

    @torch.inference_mode()
    def logits(ids: Values) -> Any:
        batch = torch.from_numpy(ids[None])
        return model(batch, torch.ones_like(batch))[0][0].numpy()

    return logits


def _on_network(network: Any) -> Logits:
    def logits(ids: Values) -> Any:
        inputs = {"input_ids": ids[None], "attention_mask": np.ones_like(ids[None])}
        return next(iter(network.run(inputs).values()))[0]

    return logits


def _load(case: Case) -> tuple[Any, Logits, dict[str, Logits]]:
    """The tokenizer, the float model, and its conversions."""
    import transformers

    import bevel.torch
    from bench import zoo

    if not case.path.with_suffix(".npz").exists():
        networks.make(case)
    network = bevel.Network(case.path).quantize()
    model: Any = zoo.TRAINED[case.name]().model
    converted = [_on_network(network), _on_torch(bevel.torch.quantize_dynamic(model))]
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.model.name_or_path)
    return tokenizer, _on_torch(model), dict(zip(CONVERSIONS, converted, strict=True))


def _agreement(case: Case) -> dict[str, float]:
    tokenizer, exact, converted = _load(case)
    pieces = np.pad(_pieces(tokenizer, MASKED_PIECES, TOKENS - 2), [(0, 0), (1, 1)])
    pieces[:, 0], pieces[:, -1] = tokenizer.cls_token_id, tokenizer.sep_token_id
    masked = np.s_[MASK_EVERY // 2 : -1 : MASK_EVERY]
    pieces[:, masked] = tokenizer.mask_token_id

    def top_tokens(logits: Logits) -> Values:
        return np.concatenate([logits(ids)[masked].argmax(-1) for ids in pieces])

    expected = top_tokens(exact)
    shares = {name: float(np.mean(top_tokens(f) == expected)) for name, f in converted.items()}
    return {"masks": len(expected), **shares}


def _perplexity(case: Case) -> dict[str, float]:
    import torch

    tokenizer, exact, converted = _load(case)
    pieces = _pieces(tokenizer, CAUSAL_PIECES, TOKENS)

    def perplexity(logits: Logits) -> float:
        pairs = ((torch.from_numpy(logits(ids)[:-1]), torch.from_numpy(ids[1:])) for ids in pieces)
        return float(np.exp(np.mean([torch.nn.functional.cross_entropy(*p).item() for p in pairs])))

    before = perplexity(exact)
    return {"float32": before} | {name: perplexity(f) / before - 1 for name, f in converted.items()}


def run(plan: Plan) -> Iterator[Row]:
    for table, cases, measure in [
        (MASKED, MASKED_CASES, _agreement),
        (CAUSAL, CAUSAL_CASES, _perplexity),
    ]:
        for case in plan.cases(table, cases, sample=[]):
            yield Row(table.title, case.label, figures=in_new_process(measure, case))


FAMILY = Family(
    "Language models in int8", __doc__, [MASKED, CAUSAL], run, ["transformers"], passes=["listed"]
)
