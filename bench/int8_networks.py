"""Whole networks in int8, each engine with its own default conversion of the same ONNX file from
the same 32 samples: crops of five photographs, or sentences of Python's documentation. ONNX Runtime
has weights per channel, and is static for convolutional networks and dynamic for transformers.
OpenVINO has NNCF's conversion. CTranslate2 is int8 and llama.cpp Q8_0, and both are given texts
without padding. ncnn runs in float32, because its wheel lacks the int8 tools.

An error is the norm of the first output's difference from float32, over the norm of that output
less its mean. It is measured on ten other photographs, or on other sentences.
"""

import pydoc_data.topics
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

from bench import int8_peers, networks
from bench.harness import Contender, Prepared, Values, in_new_process
from bench.int8_peers import ENGINES, Inputs, Run
from bench.networks import PEERS, Case
from bench.plan import Family, Plan
from bench.tables import Row, Table, figure

OTHERS = [name for name in ENGINES if name not in PEERS]
_ERRORS = [figure(name, name, "{:.3f}".format) for name in ["Bevel", *ENGINES]]
_table = partial(Table, peers=PEERS, beside=OTHERS, unit="ms", errors=_ERRORS, on_page=True)
SPEED = _table("Whole networks in int8", headline="Networks in int8", charted=True)
SKIPPING = _table("A padded batch in int8 with skip_padding")
MORE = _table("More networks in int8", headline=SPEED.headline, charted=True)
_SECONDS = [figure("seconds", "Seconds")]
CONVERTING = Table("Converting to int8", columns=_SECONDS, key_figures=_SECONDS)

MORE_CASES = [
    Case("ResNet-18", "resnet18"),
    Case("MobileNetV2", "mobilenetv2"),
    Case("EfficientNet-B0", "efficientnet_b0"),
    Case("ConvNeXt-tiny", "convnext_tiny"),
    Case("ViT-B/16", "vit_b"),
    Case("DETR-ResNet-50, 384x384", "detr"),
]
CALIBRATION_SAMPLES, HELD_OUT_SAMPLES = 32, 10
ON_NCNN = {"resnet18", "resnet50", "mobilenetv2", "mobilenetv3", "efficientnet_b0"}


def _file(case: Case, suffix: str) -> Path:
    """The two shapes of MiniLM share their samples and conversions."""
    return case.path.with_name(case.name.removesuffix("_padded") + suffix)


def _is_text(case: Case) -> bool:
    return case.name.startswith("minilm")


def _engines(case: Case) -> list[str]:
    others = ["CTranslate2", "llama.cpp"] if _is_text(case) else []
    return PEERS + others + ["ncnn, float32"] * (case.name in ON_NCNN)


def _sentences() -> dict[str, Values]:
    import transformers

    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = [sentence for sentence in text.split(". ") if len(sentence) > 30][::30]
    tokenizer = transformers.AutoTokenizer.from_pretrained(int8_peers.MINILM)
    chosen = sentences[: CALIBRATION_SAMPLES + HELD_OUT_SAMPLES]
    return dict(tokenizer(chosen, padding=True, truncation=True, return_tensors="np"))


def _photographs(case: Case) -> dict[str, Values]:
    import torch

    from bench import photographs

    ((name, example),) = case.inputs().items()
    height, width = example.shape[2:]
    crops = partial(photographs.crops, size=max(height, width))
    seen = (
        torch.unflatten(crops(photographs.CALIBRATION, 7), 0, (-1, 7)).transpose(0, 1).flatten(0, 1)
    )
    images = np.concatenate([seen[:CALIBRATION_SAMPLES], crops(photographs.HELD_OUT, 1)])
    return {name: images[..., :height, :width]}


def _samples(case: Case) -> list[Inputs]:
    """Those for calibration, and then those held out. A text has no padding."""
    stacked, samples = dict(np.load(_file(case, ".samples.npz"))), []
    for index in range(CALIBRATION_SAMPLES + HELD_OUT_SAMPLES):
        end = stacked["attention_mask"][index].sum() if _is_text(case) else None
        samples.append({name: rows[None, index, :end].copy() for name, rows in stacked.items()})
    return list(samples)


def _held_out_outputs(case: Case, run: Run) -> Values:
    return np.concatenate([run(x).flatten() for x in _samples(case)[CALIBRATION_SAMPLES:]])


def _prepare_peers(case: Case) -> None:
    if not case.path.with_suffix(".npz").exists():
        networks.make(case)
    if not _file(case, ".float.npy").exists():
        samples = _sentences() if _is_text(case) else _photographs(case)
        np.savez(_file(case, ".samples.npz"), allow_pickle=False, **samples)
        in_float = int8_peers.open_onnxruntime(case.path, 2)
        np.save(_file(case, ".float.npy"), _held_out_outputs(case, in_float))
    for engine in map(ENGINES.__getitem__, _engines(case)):
        if not engine.why_absent() and not (target := _file(case, engine.suffix)).exists():
            engine.convert(case.path, _samples(case)[:CALIBRATION_SAMPLES], target)


def _convert(case: Case, target: Path) -> float:
    import bevel

    network, samples = bevel.Network(case.path), _samples(case)[:CALIBRATION_SAMPLES]
    start = time.perf_counter()
    network.quantize(samples).save(target)
    return time.perf_counter() - start


def _prepared(case: Case, run: Run) -> Prepared:
    return Prepared(partial(run, case.inputs()), lambda _: _held_out_outputs(case, run))


def _on_bevel(path: Path, case: Case, threads: int) -> Prepared:
    import bevel

    bevel.set_num_threads(threads)
    network = bevel.Network(path, case.skip_padding)
    return _prepared(case, lambda inputs: next(iter(network.run(inputs).values())))


def _on_peer(name: str, case: Case, threads: int) -> Prepared:
    engine = ENGINES[name]
    if reason := engine.why_absent():  # the race reports it, and goes on
        raise ModuleNotFoundError(reason)
    return _prepared(case, engine.open(_file(case, engine.suffix), threads))


def _error(values: Values, exact: Values) -> float:
    return float(np.linalg.norm(values - exact) / np.linalg.norm(exact - exact.mean()))


def run(plan: Plan) -> Iterator[Row]:
    six = networks.CASES[:6]
    races = [(SPEED, case) for case in plan.cases(SPEED, six, sample=six)]
    races += [(SKIPPING, case) for case in plan.cases(SKIPPING, [networks.PADDED])]
    races += [(MORE, case) for case in plan.cases(MORE, MORE_CASES, sample=[])]
    conversions = []
    for table, case in races:
        in_new_process(_prepare_peers, case)
        own = plan.scratch / _file(case, ".int8.safetensors").name
        if not own.exists():
            seconds = in_new_process(_convert, case, own)
            conversions.append(Row(CONVERTING.title, case.label, figures={"seconds": seconds}))
        contenders: dict[str, Contender] = {"Bevel": partial(_on_bevel, own)}
        contenders |= {name: partial(_on_peer, name) for name in _engines(case)}
        with plan.race(contenders, rounds=9, block=0.1, seconds_a_case=4) as race:
            result = race.run(case)
        exact = np.load(_file(case, ".float.npy"))
        yield result.row(table, case, **{n: _error(y, exact) for n, y in result.outputs.items()})
    yield from conversions


FAMILY = Family(
    "Whole networks in int8",
    __doc__,
    [SPEED, SKIPPING, MORE, CONVERTING],
    run,
    ["onnxruntime", "openvino", "nncf", "ctranslate2", "llama-cpp-python", "ncnn"],
    preload=["numpy"],
    passes=["listed", "serial"],
)
