"""Whole deformable networks: latency, peak memory and agreement."""

import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from bench import machine, onnx_peers
from bench.harness import (
    Contender,
    Prepared,
    Race,
    print_header,
    print_row,
    relative_error,
    three_digits,
)

PACKAGES = ["torch", "torchvision", "onnxruntime", "openvino"]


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
    "torch with Bevel": partial(_in_torch, True),
    "stock torch": partial(_in_torch, False),
    "ONNX Runtime": partial(_in_onnx, onnx_peers.on_onnxruntime),
    "OpenVINO": partial(_in_onnx, onnx_peers.on_openvino),
}


def _save(name: str, folder: Path) -> None:
    import torch

    import bevel.torch
    from bench.deform_networks import build

    bevel.torch.enable()
    model, x = build(name)
    torch.save(model, folder / "model.pt")
    np.save(folder / "x.npy", x.numpy())
    bevel.torch.export_onnx(
        model, (x,), folder / "model.onnx", input_names=["x"], external_data=False, verbose=False
    )


def run(thread_counts: Sequence[int], only: str) -> None:
    from bench.deform_networks import NETWORKS

    print("\nMemory is the growth of the peak resident size during the first run, after loading.")
    print_header(
        "Network", "Threads", "Runtime", "ms", "Time / Bevel's", "Peak MB", "Error against stock"
    )
    for name in (name for name in NETWORKS if only in name):
        with tempfile.TemporaryDirectory() as folder:
            _save(name, Path(folder))
            for threads in thread_counts:
                with Race(
                    CONTENDERS, threads, rounds=3, seconds_a_case=10
                ) as race:  # new processes, for the memory
                    result = race.run(Path(folder))
                for runtime, output in result.outputs.items():
                    print_row(
                        name,
                        str(threads),
                        runtime,
                        three_digits(result.seconds(runtime) * 1e3),
                        f"{result.speedup('torch with Bevel', [runtime]):.2f}",
                        f"{result.peak_bytes[runtime] / 1e6:,.0f}",
                        f"{relative_error(output, result.outputs['stock torch']):.0e}",
                    )
