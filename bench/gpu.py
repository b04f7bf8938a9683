"""The GPU kernels beside torchvision's and torch's, on torch's current GPU.

Run it as ``python -m bench.gpu``. ``--rehearse DEVICE`` only compares the outputs of tiny cases,
with Bevel on that device and the peers on the CPU.
"""

import argparse
import operator
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as functional
from torchvision.ops import deform_conv2d

import bevel
import bevel.torch
from bench import markdown
from bench.deform import LAYERS, OFFSET_DEVIATION, OTHER_LAYERS, Layer
from bench.harness import relative_error
from bench.tables import Row, Table, figure

ROUNDS = 7
BLOCK_SECONDS = 0.02


@dataclass
class Case:
    label: str
    ours: Callable[[], Any]
    peer: Callable[[], Any]
    expected: Callable[[], Any] | None = None  # if the peer does another job
    tolerance: float = 1e-4


@dataclass
class Place:
    """Where each side's arrays live."""

    rehearsal: str | None

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    def ours(self, tensor: torch.Tensor) -> Any:
        return bevel.gpu.to_device(tensor, self.rehearsal) if self.rehearsal else tensor

    def size(self, full: int) -> int:
        return min(full, 300) if self.rehearsal else full


def _deform_inputs(layer: Layer, batch: int, device: str) -> list[torch.Tensor]:
    taps, image = layer.offset_groups * layer.kernel**2, (layer.height, layer.width)
    weight = (layer.outputs, layer.inputs // layer.groups, layer.kernel, layer.kernel)
    return [
        torch.randn(batch, layer.inputs, *image, device=device),
        torch.randn(batch, 2 * taps, *image, device=device) * OFFSET_DEVIATION,
        torch.randn(weight, device=device),
        torch.rand(batch, taps, *image, device=device),
    ]


def _convolve(function: Callable[..., Any], padding: int, *arrays: Any) -> Any:
    return function(*arrays[:3], padding=padding, mask=arrays[3])


def _train(function: Callable[..., Any], padding: int, *tensors: torch.Tensor) -> torch.Tensor:
    out = _convolve(function, padding, *tensors)
    return torch.autograd.grad(out, tensors, out.detach())[0]


def deform_forward(place: Place) -> Iterator[Case]:
    for layer in [Layer("tiny", 8, 8, 6, 7)] if place.rehearsal else LAYERS + OTHER_LAYERS:
        for batch in (1, 4):
            tensors, padding = _deform_inputs(layer, batch, place.device), layer.kernel // 2
            yield Case(
                f"{layer}, batch {batch}",
                partial(_convolve, bevel.deform.conv2d, padding, *map(place.ours, tensors)),
                partial(_convolve, deform_conv2d, padding, *tensors),
            )


def deform_training(place: Place) -> Iterator[Case]:
    for layer in [Layer("tiny", 8, 8, 6, 7)] if place.rehearsal else LAYERS:
        tensors = [tensor.requires_grad_() for tensor in _deform_inputs(layer, 2, place.device)]
        yield Case(
            f"{layer}, batch 2",
            partial(_train, bevel.torch.deform_conv2d, layer.kernel // 2, *tensors),
            partial(_train, deform_conv2d, layer.kernel // 2, *tensors),
        )


def _segment_lengths(total: int) -> Iterator[tuple[str, Any]]:
    random = np.random.default_rng(0)
    yield "one segment", np.array([total])
    for mean in (4, 64, 4096):
        cuts = np.sort(random.integers(0, total, max(total // mean, 1)))
        yield f"about {mean} each", np.diff(cuts, prepend=0, append=total)
    shares = 1 / random.permutation(np.arange(1, total // 64 + 2))
    yield "Zipf", random.multinomial(total, shares / shares.sum())
    yield "a giant among empties", np.insert(np.zeros(total // 64, np.int64), total // 128, total)


def _exact_sums(values: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    return functional.pad(values.double().cumsum(0), (1, 0))[offsets].diff()


def segment_sums(place: Place) -> Iterator[Case]:
    """The peer copies as many bytes, read and written, as the sum must move."""
    values = torch.randn(place.size(1 << 27), device=place.device)
    for label, lengths in _segment_lengths(len(values)):
        offsets = torch.from_numpy(np.pad(lengths, (1, 0)).cumsum(dtype=np.int32)).to(place.device)
        source = values[: (len(values) + 2 * len(lengths)) // 2]
        yield Case(
            label,
            partial(bevel.jagged.segment_sum, place.ours(values), place.ours(offsets)),
            partial(torch.empty_like(source).copy_, source),
            partial(_exact_sums, values, offsets),
        )


def embedding_bags(place: Place) -> Iterator[Case]:
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float16, 2e-3)):
        for width in (32, 128, 256):
            weights = torch.randn(place.size(1 << 22), width, device=place.device, dtype=dtype)
            for bags, length in (
                (place.size(16384), 1),
                (place.size(16384), 20),
                (64, place.size(5000)),
            ):
                ids = torch.randint(len(weights), (bags * length,), device=place.device)
                starts = torch.arange(0, len(ids), length, device=place.device)
                yield Case(
                    f"{dtype}, width {width}, {bags} bags of {length}".removeprefix("torch."),
                    partial(bevel.embedding.bag, *map(place.ours, (weights, ids, starts))),
                    partial(functional.embedding_bag, ids, weights, starts, mode="sum"),
                    tolerance=tolerance,
                )


def _draw(generator: bevel.random.Generator, out: Any) -> Any:
    generator.offset = 0
    return generator.rand(out.shape, out=out)


def _torch_draw(count: int, place: Place) -> Any:
    if place.rehearsal:
        return bevel.random.Generator(5).rand(count)
    return torch.rand(count, device="cuda", generator=torch.Generator("cuda").manual_seed(5))


def uniform_draws(place: Place) -> Iterator[Case]:
    name = place.rehearsal or torch.device("cuda", torch.cuda.current_device())
    generator = bevel.random.Generator(5, like="A100" if place.rehearsal else None, device=name)
    for count in sorted({place.size(count) for count in (1000, 1_000_003, 1 << 26)}):
        out = torch.empty(count, device=place.device)
        ours, peer = (
            partial(_draw, generator, place.ours(out)),
            partial(torch.rand, count, out=out.clone()),
        )
        yield Case(f"{count:,} values", ours, peer, partial(_torch_draw, count, place), 0)


SECTIONS = {
    "Deformable convolution, against torchvision": deform_forward,
    "The same with its backward pass": deform_training,
    "Segment sum, against a copy of as many bytes": segment_sums,
    "Embedding bags, against torch": embedding_bags,
    "Uniform draws, equal to torch.rand": uniform_draws,
}


def _on_host(array: Any) -> Any:
    return bevel.gpu.to_device(array, "cpu")


def _seconds(run: Callable[[], Any], calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        run()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def _race(case: Case) -> tuple[float, float, float]:
    """Both sides' seconds a call, and the median ratio of alternating blocks."""
    sides = [(run, 1 + int(BLOCK_SECONDS / _seconds(run, 3))) for run in (case.ours, case.peer)]
    ours, peer = zip(*([_seconds(*side) for side in sides] for _ in range(ROUNDS)), strict=True)
    ratio = statistics.median(map(operator.truediv, peer, ours))
    return statistics.median(ours), statistics.median(peer), ratio


def _run_section(title: str, cases: Iterator[Case], timed: bool) -> bool:
    table = Table(title, peers=["Peer"], columns=[figure("error", "Error", "{:.1e}".format)])
    print(f"\n### {title}\n\n{markdown.grid(markdown.case_titles(table))}")
    all_right, rows = True, []
    for case in cases:
        error = relative_error(_on_host(case.ours()), _on_host((case.expected or case.peer)()))
        is_right = error <= case.tolerance
        all_right &= is_right
        row = Row(title, case.label + " WRONG" * (not is_right), figures={"error": error})
        if is_right and timed:
            row.seconds["Bevel"], row.seconds["Peer"], row.speedups["Peer"] = _race(case)
        print(markdown.line(markdown.case_cells(table, row)), flush=True)
        rows.append(row)
    print("\n" + markdown.summary([table.speedup], {"Geometric mean and range": rows}))
    return all_right


def run(place: Place) -> bool:
    """Whether every output was right. A section that raises does not cost the others."""
    torch.manual_seed(0)
    all_right = True
    for title, cases in SECTIONS.items():
        try:
            all_right &= _run_section(title, cases(place), not place.rehearsal)
        except Exception:
            traceback.print_exc()
            all_right = False
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("--rehearse", metavar="DEVICE")
    place = Place(parser.parse_args().rehearse)
    if not place.rehearsal:
        if not torch.cuda.is_available():
            print("torch has no GPU here, so there is no peer to measure against.")
            return
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    sys.exit(not run(place))


if __name__ == "__main__":
    main()
