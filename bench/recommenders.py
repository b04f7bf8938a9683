"""Weights are generated, and each table has 50,000 rows. DeepFM and the mixture of four experts
read 13 dense features and one row of 16 values from each of 26 tables. SASRec has two layers of
width 64, and histories of 1 to 50 items, which the peers pad to 50. Requests rotate.

Bevel's model is what `export_recommender` writes by default, and is timed through `bevel.Model`.
TorchRec has int8 tables and layers. ONNX Runtime gets its ids in matrices, and runs both the
float32 model and its own dynamic int8 form of the layers.
"""

import functools
import itertools
import logging
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import bevel
from bench.harness import Prepared, in_new_process
from bench.plan import Dice, Family, Plan
from bench.tables import Row, Table, figure
from bevel.jagged import KeyedJagged

NAMES = ["DeepFM", "Mixture of experts", "SASRec"]
PEERS = ["TorchRec", "ONNX Runtime", "ONNX Runtime, int8"]
REQUESTS = Table(
    "Other recommenders from C",
    "An error is the norm of the scores' difference from float32's, over their spread.",
    peers=PEERS,
    unit="ms",
    columns=[figure(name, f"{name}'s error") for name in ("Bevel", PEERS[0])],
    headline="Serving recommenders",
    on_page=True,
)


@dataclass(frozen=True)
class Case:
    group: str
    samples: int

    def __str__(self) -> str:
        return f"batch {self.samples:,}"


def write_files(folder: Path, names: list[str]) -> None:
    """Each model for Bevel and ONNX Runtime."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import torch
    from onnxruntime.quantization import quantize_dynamic

    import bevel.torch
    from bench import recommender_models as models
    from bench import torchrec_models

    kind = torchrec_models.import_torchrec(2).KeyedJaggedTensor
    for name in names:
        model, request = models.float_model(name), models.requests(name, 512, seed=1)[0]
        batch = kind(models.keys_of(name), request.ids, lengths=request.lengths)
        bevel.torch.export_recommender(
            model, (request.dense, batch), folder / f"{name}.safetensors"
        )
        inputs, path = models.onnx_inputs(name, request), folder / f"{name} {PEERS[1]}.onnx"
        torch.onnx.export(
            models.onnx_twin(model),
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            dynamic_axes={port: {int(port == "ids"): "batch"} for port in inputs},
            dynamo=False,
        )
        quantized = folder / f"{name} {PEERS[2]}.onnx"
        quantize_dynamic(path, quantized, op_types_to_quantize=["MatMul"], per_channel=True)


@functools.lru_cache(1)
def _open(contender: str, folder: Path, name: str, threads: int) -> Any:
    from bench import recommender_models as models
    from bench import torchrec_models

    if contender == "Bevel":
        bevel.set_num_threads(threads)
        return bevel.Model(folder / f"{name}.safetensors").score
    if contender in PEERS[1:]:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        session = onnxruntime.InferenceSession(folder / f"{name} {contender}.onnx", options)
        outputs = [session.get_outputs()[0].name]
        return lambda inputs: session._sess.run(outputs, inputs, None)[0]
    kind, keys = torchrec_models.import_torchrec(threads).KeyedJaggedTensor, models.keys_of(name)
    model = models.float_model(name)
    model = models.quantize(model) if contender == PEERS[0] else model
    return lambda dense, ids, lengths: model(dense, kind(keys, ids, lengths=lengths))


def _prepare(contender: str, folder: Path, case: Case, threads: int) -> Prepared:
    from bench import recommender_models as models

    score = _open(contender, folder, case.group, threads)
    requests: list[Any] = models.requests(case.group, case.samples)
    if contender == "Bevel":
        keys, arrays = models.keys_of(case.group), ([x.numpy() for x in r] for r in requests)
        requests = [(dense, KeyedJagged(keys, ids, lengths)) for dense, ids, lengths in arrays]
    elif contender in PEERS[1:]:
        named = (models.onnx_inputs(case.group, request) for request in requests)
        requests = [({port: x.numpy() for port, x in inputs.items()},) for inputs in named]
    turns = itertools.cycle(requests)
    return Prepared(lambda: score(*next(turns)), lambda out: np.ravel(np.asarray(out)))


def _exact_scores(folder: Path, cases: list[Case]) -> dict[Case, tuple[Any, float]]:
    """Those of each case's first request, and the spread of its model's."""
    warnings.simplefilter("ignore")
    from bench import recommender_models as models

    def scores(name: str, samples: int) -> Any:
        return _open("float32", folder, name, 2)(*models.requests(name, samples)[0])

    return {
        case: (
            scores(case.group, case.samples).numpy().ravel(),
            float(scores(case.group, 256).std(0).mean()),
        )
        for case in cases
    }


def _draw(dice: Dice) -> list[Case]:
    return [Case(name, dice.odd(*sizes)) for name in NAMES for sizes in [(2, 31), (32, 700)]]


def run(plan: Plan) -> Iterator[Row]:
    folder = plan.scratch / "recommenders"
    folder.mkdir(exist_ok=True)
    listed = [Case(name, samples) for name in NAMES for samples in (1, 16, 512)]
    if not (cases := plan.cases(REQUESTS, listed, _draw, sample=listed[::4])):
        return
    names = dict.fromkeys(case.group for case in cases)
    if missing := [name for name in names if not (folder / f"{name} {PEERS[2]}.onnx").exists()]:
        in_new_process(write_files, folder, missing)
    exact = in_new_process(_exact_scores, folder, cases)
    contenders = {name: functools.partial(_prepare, name, folder) for name in REQUESTS.contenders}
    with plan.race(contenders, rounds=9, block=0.05, seconds_a_case=3) as race:
        for case in cases:
            result, (scores, spread) = race.run(case), exact[case]
            errors = {
                name: float(np.sqrt(np.mean((y - scores) ** 2))) / spread
                for name, y in result.outputs.items()
            }
            if not all(error < 0.5 for error in errors.values()):
                result.failures["Bevel"] = f"the scores are off by {errors}"
            yield result.row(REQUESTS, case, **errors)


FAMILY = Family(
    "Any recommender from C",
    __doc__,
    [REQUESTS],
    run,
    ["torch", "torchrec", "fbgemm-gpu-cpu", "onnxruntime"],
)
