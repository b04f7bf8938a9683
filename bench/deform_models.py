"""Networks with generated weights. ONNX Runtime and OpenVINO optimise the whole graph, while Bevel
replaces one operator in eager torch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

from bench import machine, onnx_peers
from bench.harness import Contender, Prepared, relative_error, side_by_side
from bench.plan import Family, Plan
from bench.tables import Row, Table, figure, over

PEERS = ["stock torch", "ONNX Runtime", "OpenVINO"]
SPEED = Table(
    "Deformable networks in eager torch",
    peers=PEERS,
    unit="ms",
    columns=[over("stock torch")],
)
MEMORY = Table(
    "Memory and agreement",
    """Memory is the growth of the peak resident size in the first run, after loading. The error is
    the largest difference from stock torch, as a share of the largest output.""",
    columns=[figure("peak", "Peak MB"), figure("error", "Error", "{:.0e}".format)],
)


def _in_torch(enabled: bool, folder: Path, threads: int) -> Prepared:
    import torch

    import bevel.torch

    machine.limit_torch(threads)
    bevel.set_num_threads(threads)
    if enabled:
        bevel.torch.enable()
    model = torch.load(folder / "model.pt", weights_only=False)
    return Prepared(partial(model, torch.from_numpy(np.load(folder / "x.npy"))))


def _in_onnx(runner: Callable[..., Prepared], folder: Path, threads: int) -> Prepared:
    return runner((folder / "model.onnx").read_bytes(), {"x": np.load(folder / "x.npy")}, threads)


CONTENDERS: dict[str, Contender] = {
    "Bevel": partial(_in_torch, True),
    "stock torch": partial(_in_torch, False),
    "ONNX Runtime": partial(_in_onnx, onnx_peers.on_onnxruntime),
    "OpenVINO": partial(_in_onnx, onnx_peers.on_openvino),
}


def _save(name: str, folder: Path) -> None:
    import torch

    import bevel.torch
    from bench.deform_networks import build

    folder.mkdir()
    machine.limit_torch(1)
    bevel.torch.enable()
    model, x = build(name)
    torch.save(model, folder / "model.pt")
    np.save(folder / "x.npy", x.numpy())
    bevel.torch.export_onnx(
        model, (x,), folder / "model.onnx", input_names=["x"], external_data=False, verbose=False
    )


def run(plan: Plan) -> Iterator[Row]:
    from bench.deform_networks import NETWORKS

    folders = {name: plan.scratch / name for name in plan.cases(SPEED, list(NETWORKS))}
    side_by_side(partial(_save, name, at) for name, at in folders.items() if not at.exists())
    details = []
    for name, folder in folders.items():
        # New processes for each network, for the memory.
        with plan.race(CONTENDERS, rounds=2, slow=["stock torch"]) as race:
            result = race.run(folder)
        result.compare(PEERS, relative_error, 1e-3)
        yield result.row(SPEED, name)
        for runtime, output in result.outputs.items():
            error = relative_error(output, result.outputs.get("stock torch", output))
            figures = {"peak": result.peak_bytes[runtime] / 1e6, "error": error}
            details.append(Row(MEMORY.title, runtime, name, figures=figures))
    yield from details


FAMILY = Family(
    "Whole deformable networks",
    __doc__,
    [SPEED, MEMORY],
    run,
    ["torch", "torchvision", "onnxruntime", "openvino"],
    preload=["torchvision"],
    passes=["listed"],
)
