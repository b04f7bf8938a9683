"""Whole networks in float32, each engine on the same ONNX file, from torch's TorchScript exporter
or, for MiniLM, from Xenova/all-MiniLM-L6-v2. RT-DETR and the deformable networks have generated
weights. The padded batch is 16 x 128 tokens, 56% of them padding.
"""

import json
import statistics
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from bench import machine, onnx_peers
from bench.harness import Contender, Prepared, Values, in_new_process, relative_error
from bench.plan import Family, Plan
from bench.tables import Row, Table, figure

MODELS = machine.ROOT / "build" / "models"
PEERS = ["ONNX Runtime", "OpenVINO"]
SPEED = Table(
    "Whole networks",
    peers=PEERS,
    unit="ms",
    headline="Networks in float32",
    on_page=True,
    charted=True,
)
SKIPPING = Table(
    "A padded batch with skip_padding",
    "The peers compute the padded tokens, and outputs are compared at the others.",
    peers=PEERS,
    unit="ms",
    on_page=True,
)
ASSORTED = Table(
    "Twenty more architectures",
    """From torchvision, timm and transformers, with generated weights and one sample. Images have
    their models' usual sizes, and texts 128 or 256 tokens. wav2vec2 and ModernBERT have six layers.
    `bench/zoo.py` has each.""",
    peers=PEERS,
    unit="ms",
    headline=SPEED.headline,
    on_page=True,
)
STARTING = Table(
    "The first result",
    """In a new process that has imported NumPy, with the file in the page cache: the time from
    opening the file to the first result, the same with the engine's import, and the peak resident
    size. Each is the median of three.""",
    columns=[
        figure("opened", "From opening, ms"),
        figure("imported", "With the import, ms"),
        figure("peak", "Peak MB"),
    ],
)


@dataclass(frozen=True)
class Case:
    label: str
    name: str  # in the zoo, or MiniLM's
    skip_padding: bool = False

    def __str__(self) -> str:
        return self.label

    @property
    def path(self) -> Path:
        return MODELS / f"{self.name}.onnx"

    def inputs(self) -> dict[str, Values]:
        return dict(np.load(self.path.with_suffix(".npz")))


CASES = [
    Case("all-MiniLM-L6-v2, 1 x 16 tokens", "minilm"),
    Case("all-MiniLM-L6-v2, 16 x 128 tokens", "minilm_padded"),
    Case("ResNet-50", "resnet50"),
    Case("MobileNetV3-large", "mobilenetv3"),
    Case("DINOv2-small, 224x224", "dinov2"),
    Case("ResNet-50-DCN, 384x512", "resnet50_dcn"),
    Case("RT-DETR, 640x640", "rt_detr"),
    Case("ResNet-50-DCN, 800x1344", "resnet50_dcn_large"),
    Case("BiRefNet-style decoder, 32x32 to 256x256", "birefnet_decoder"),
]
PADDED = Case("all-MiniLM-L6-v2, 16 x 128 tokens", "minilm_padded", skip_padding=True)
_LENGTHS = {"minilm": [16], "minilm_padded": [128, *np.linspace(8, 95, 15).round().astype(int)]}


def make(case: Case) -> None:
    """Writes the ONNX file and its inputs."""
    MODELS.mkdir(parents=True, exist_ok=True)
    if case.name not in _LENGTHS:
        from bench import zoo

        return zoo.export(
            (zoo.FULL_SIZE | zoo.TRAINED | zoo.ASSORTED)[case.name], case.path, dynamo=False
        )
    from huggingface_hub import hf_hub_download

    case.path.unlink(missing_ok=True)
    case.path.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    lengths = np.array(_LENGTHS[case.name])
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    ids = np.random.default_rng(0).integers(1000, 20000, mask.shape) * mask
    inputs = case.path.with_suffix(".npz")
    np.savez(inputs, input_ids=ids, attention_mask=mask, token_type_ids=0 * mask)


def _assorted_names() -> list[str]:
    from bench import zoo

    return list(zoo.ASSORTED)


def _on_bevel(case: Case, threads: int) -> Prepared:
    import bevel

    bevel.set_num_threads(threads)
    network, inputs = bevel.Network(case.path, case.skip_padding), case.inputs()
    return Prepared(partial(network.run, inputs), lambda outputs: next(iter(outputs.values())))


def _on_peer(peer: str, case: Case, threads: int) -> Prepared:
    runner = onnx_peers.on_openvino if peer == "OpenVINO" else onnx_peers.on_onnxruntime
    return runner(case.path.read_bytes(), case.inputs(), threads)


CONTENDERS: dict[str, Contender] = {"Bevel": _on_bevel} | {p: partial(_on_peer, p) for p in PEERS}


def _distance(case: Case, ours: Values, theirs: Values) -> float:
    if case.skip_padding:
        theirs = theirs * case.inputs()["attention_mask"][..., None]
    if case.name == "rt_detr":  # rounding may swap queries whose scores nearly tie
        return float(
            np.median(np.abs(np.sort(ours, 1) - np.sort(theirs, 1))) / np.abs(theirs).max()
        )
    return relative_error(ours, theirs)


_START = """
import json, sys, time, numpy
engine, path, inputs, threads = sys.argv[1], sys.argv[2], dict(numpy.load(sys.argv[3])), int(sys.argv[4])
start = time.perf_counter()
module = __import__(engine)
imported = time.perf_counter()
if engine == "bevel":
    module.set_num_threads(threads)
    module.Network(path).run(inputs)
elif engine == "onnxruntime":
    options = module.SessionOptions()
    options.intra_op_num_threads = threads
    module.InferenceSession(path, options).run(None, inputs)
else:
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    module.Core().compile_model(path, "CPU", settings)(inputs)
end = time.perf_counter()
peak = int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024e-6
print(json.dumps({"opened": 1e3 * (end - imported), "imported": 1e3 * (end - start), "peak": peak}))
"""  # noqa: E501


def _convert(source: Path, target: Path) -> None:
    import bevel

    bevel.Network(source).save(target)


def _start(case: Case, plan: Plan) -> Iterator[Row]:
    own = plan.scratch / f"{case.name}.safetensors"
    in_new_process(_convert, case.path, own)
    for title, engine, path in [
        ("Bevel, its own file", "bevel", own),
        ("Bevel", "bevel", case.path),
        ("ONNX Runtime", "onnxruntime", case.path),
        ("OpenVINO", "openvino", case.path),
    ]:
        arguments = engine, path, case.path.with_suffix(".npz"), plan.threads
        command = [sys.executable, "-c", _START, *map(str, arguments)]
        runs = [json.loads(subprocess.check_output(command)) for _ in range(3)]
        figures = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        yield Row(STARTING.title, title, case.label, figures=figures)
    own.unlink()


def run(plan: Plan) -> Iterator[Row]:
    races = [(SPEED, case) for case in plan.cases(SPEED, CASES, sample=CASES)]
    races += [(SKIPPING, case) for case in plan.cases(SKIPPING, [PADDED])]
    assorted = [Case(name, name) for name in in_new_process(_assorted_names)]
    races += [(ASSORTED, case) for case in plan.cases(ASSORTED, assorted, sample=[])]
    starts = plan.cases(STARTING, [CASES[0], *CASES[2:5]], sample=[])
    for case in {*(case for _, case in races), *starts}:
        if not case.path.with_suffix(".npz").exists():
            in_new_process(make, case)
    for table, case in races:
        with plan.race(CONTENDERS, rounds=9, block=0.1, seconds_a_case=6) as race:
            result = race.run(case)
        result.compare(PEERS, partial(_distance, case), 1e-3)
        yield result.row(table, case)
    for case in starts:
        yield from _start(case, plan)


FAMILY = Family(
    "Whole networks",
    __doc__,
    [SPEED, SKIPPING, ASSORTED, STARTING],
    run,
    ["onnxruntime", "openvino"],
    preload=["numpy"],
    passes=["listed", "serial"],
)
