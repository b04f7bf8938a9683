"""The GPU kernels beside torchvision's, torch's and CUB's, on torch's current GPU.

Run it as ``python -m bench.gpu [SECTION...]``. Times are the device's, with the calls enqueued in
advance; "Host" is what enqueuing one takes. ``--rehearse DEVICE`` only compares the outputs of tiny
cases, with Bevel on that device and the peers on the CPU.
"""

import argparse
import ctypes
import operator
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as functional
from torchvision.ops import deform_conv2d

import bevel
import bevel.torch
from bench import markdown
from bench.deform import LAYERS, OFFSET_DEVIATION, OTHER_LAYERS, Layer
from bench.harness import relative_error
from bench.tables import Row, Table, figure, over

ROUNDS = 7
BLOCK_SECONDS = 0.005
MOST_CALLS = 20  # in a block, whose launches must fit in the driver's queue
MOST_HERTZ = 3e9

Call = Callable[[], Any]
Item = TypeVar("Item")


@dataclass
class Case:
    label: str
    ours: Call
    peers: dict[str, Call]
    expected: Call
    tolerance: float = 1e-4


@dataclass
class Place:
    """Where each side's arrays live, and how much is run."""

    rehearsal: str | None
    is_brief: bool = False
    cub: str | None = None  # gpu_cub.cu as a shared library

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    @property
    def name(self) -> str:
        """The device of Bevel's side, as Bevel names it."""
        vendor = "hip" if torch.version.hip else "cuda"
        return self.rehearsal or f"{vendor}:{torch.cuda.current_device()}"

    def ours(self, tensor: torch.Tensor) -> Any:
        return bevel.gpu.to_device(tensor, self.rehearsal) if self.rehearsal else tensor

    def size(self, full: int) -> int:
        return min(full, 300) if self.rehearsal else full

    def pick(self, headline: Sequence[Item], others: Sequence[Item]) -> list[Item]:
        return [*headline] if self.is_brief else [*headline, *others]


# The type, whether float32 products may be TF32, and the tolerance against float32.
PRECISIONS = {
    "TF32": (torch.float32, True, 4e-3),
    "float16": (torch.float16, False, 4e-3),
    "bfloat16": (torch.bfloat16, False, 3e-2),
    "float32": (torch.float32, False, 1e-4),
}
HEADLINE_LAYERS = [LAYERS[i] for i in (1, 5, 9, 11, 13)]


@contextmanager
def _tf32(allowed: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def _deform_inputs(layer: Layer, batch: int, device: str) -> list[torch.Tensor]:
    taps, image = layer.offset_groups * layer.kernel**2, (layer.height, layer.width)
    weight = (layer.outputs, layer.inputs // layer.groups, layer.kernel, layer.kernel)
    return [
        torch.randn(batch, layer.inputs, *image, device=device),
        torch.randn(batch, 2 * taps, *image, device=device) * OFFSET_DEVIATION,
        torch.randn(weight, device=device) / 16,
        torch.rand(batch, taps, *image, device=device),
    ]


def _convolve(function: Callable[..., Any], padding: int, *arrays: Any) -> Any:
    return function(*arrays[:3], padding=padding, mask=arrays[3])


def _train(function: Callable[..., Any], padding: int, *tensors: torch.Tensor) -> torch.Tensor:
    out = _convolve(function, padding, *tensors)
    return torch.autograd.grad(out, tensors, out.detach())[0]


def _as(dtype: torch.dtype, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [x.detach().to(dtype).requires_grad_(x.requires_grad) for x in tensors]


def _in_float32(run: Callable[..., Any], tensors: Sequence[torch.Tensor]) -> Any:
    with _tf32(False):
        return run(*_as(torch.float32, tensors))


def _deform_cases(place: Place, trains: bool) -> Iterator[Case]:
    others = [layer for layer in LAYERS + OTHER_LAYERS if layer not in HEADLINE_LAYERS]
    layers = [Layer("tiny", 8, 8, 6, 7)] if place.rehearsal else place.pick(HEADLINE_LAYERS, others)
    run = _train if trains else _convolve
    for layer in layers:
        given = [x.requires_grad_(trains) for x in _deform_inputs(layer, 2, place.device)]
        theirs = partial(run, deform_conv2d, layer.kernel // 2)
        for name in place.pick(["TF32", "float16"], ["bfloat16", "float32"]):
            dtype, allows_tf32, tolerance = PRECISIONS[name]
            forward = partial(bevel.deform.conv2d, tf32=allows_tf32)
            ours = bevel.torch.deform_conv2d if trains else forward
            tensors = _as(dtype, given)
            # torchvision has no bfloat16, so its float16 stands in.
            peer_tensors = _as(torch.float16, given) if dtype == torch.bfloat16 else tensors
            with _tf32(allows_tf32):
                yield Case(
                    f"{name}, {layer}, N2",
                    partial(
                        run,
                        ours,
                        layer.kernel // 2,
                        *(tensors if trains else map(place.ours, tensors)),
                    ),
                    {"torchvision": partial(theirs, *peer_tensors)},
                    partial(_in_float32, theirs, tensors),
                    tolerance,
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


def _cub_sums(library: str, values: torch.Tensor, offsets: torch.Tensor) -> Call:
    sums, size = values.new_empty(len(offsets) - 1), ctypes.c_size_t()
    function = ctypes.CDLL(library).segmented_sum
    function.argtypes = [ctypes.c_void_p] * 4 + [ctypes.c_int] + [ctypes.c_void_p] * 2
    stream = torch.cuda.current_stream().cuda_stream

    def run(scratch: torch.Tensor | None) -> None:
        room = None if scratch is None else scratch.data_ptr()
        arrays = values.data_ptr(), offsets.data_ptr(), len(sums), sums.data_ptr()
        if code := function(room, ctypes.byref(size), *arrays, stream):
            raise RuntimeError(f"CUB failed with error {code}")

    run(None)
    return partial(run, values.new_empty(size.value + 1, dtype=torch.uint8))


def _segment_case(place: Place, label: str, values: torch.Tensor, lengths: Any) -> Case:
    offsets = torch.from_numpy(np.pad(lengths, (1, 0)).cumsum(dtype=np.int32)).to(place.device)
    source = values[: (len(values) + 2 * len(lengths)) // 2]
    peers: dict[str, Call] = {
        "torch": partial(torch.segment_reduce, values, "sum", offsets=offsets, unsafe=True),
        "copy": partial(torch.empty_like(source).copy_, source),
    }
    if place.cub:
        peers["CUB"] = _cub_sums(place.cub, values, offsets)
    ours = partial(bevel.jagged.segment_sum, place.ours(values), place.ours(offsets))
    return Case(label, ours, peers, partial(_exact_sums, values, offsets))


def segment_sums(place: Place) -> Iterator[Case]:
    """The copy reads and writes as many bytes as the sum must."""
    values = torch.randn(place.size(1 << 27), device=place.device)
    for label, lengths in _segment_lengths(len(values)):
        yield _segment_case(place, label, values, lengths)
    yield _segment_case(place, "a small call", values[:100], np.full(10, 10))


def embedding_bags(place: Place) -> Iterator[Case]:
    many = place.size(16384)
    for dtype, tolerance in ((torch.float32, 1e-5), (torch.float16, 2e-3)):
        for width in place.pick([128], [32, 256]):
            weights = torch.randn(place.size(1 << 22), width, device=place.device, dtype=dtype)
            for bags, length in ((many, 1), (many, 20), (64, place.size(5000))):
                ids = torch.randint(len(weights), (bags * length,), device=place.device)
                starts = torch.arange(0, len(ids), length, device=place.device)
                yield Case(
                    f"{dtype}, width {width}, {bags} bags of {length}".removeprefix("torch."),
                    partial(bevel.embedding.bag, *map(place.ours, (weights, ids, starts))),
                    {"torch": partial(functional.embedding_bag, ids, weights, starts, mode="sum")},
                    partial(_exact_bags, ids, weights, starts),
                    tolerance,
                )


def _exact_bags(ids: torch.Tensor, weights: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    return weights[ids.view(len(starts), -1)].double().sum(1)


def _step_case(place: Place, kind: str, is_skewed: bool) -> Case:
    rows, width, bags, length = place.size(1 << 20), 128, place.size(16384), 20
    lr, eps = 0.1, 1e-2  # with a tiny eps, a first step is only the sign of a rounded sum
    chance = torch.rand(bags * length, device=place.device)
    ids = (rows**chance - 1 if is_skewed else rows * chance).long().clamp(0, rows - 1)
    grad = torch.randn(bags, width, device=place.device)
    bag = torch.nn.EmbeddingBag(rows, width, mode="sum", sparse=True, device=place.device)
    adagrad = torch.optim.Adagrad(bag.parameters(), lr, eps=eps)

    table = bevel.embedding.Table(bag.weight.detach().cpu().numpy().copy())
    table = table.to(place.name) if kind == "device" else table.to(place.name, kind)
    collection = bevel.embedding.Collection({"table": table}, {"key": "table"})
    lengths = torch.full((bags,), length, device=place.device)
    batch = bevel.jagged.KeyedJagged(["key"], place.ours(ids), place.ours(lengths))
    optimizer, our_grad = bevel.embedding.Adagrad(lr, eps), place.ours(grad)

    def ours() -> Any:
        collection.step(batch, our_grad, optimizer)
        return collection(batch)

    def theirs() -> None:
        adagrad.zero_grad()
        bag(ids.view(bags, length)).backward(grad)
        adagrad.step()

    def expected() -> Any:
        theirs()
        return bag(ids.view(bags, length))

    return Case(
        f"{kind}, {'Zipf' if is_skewed else 'uniform'} ids", ours, {"torch": theirs}, expected
    )


def training_steps(place: Place) -> Iterator[Case]:
    """torch's table is always on the device."""
    info = bevel.gpu.describe(place.name)
    yield _step_case(place, "device", False)
    yield _step_case(place, "device", True)
    for kind, is_there in (("managed", info.has_managed), ("host_mapped", info.has_host_mapped)):
        if is_there:
            yield _step_case(place, kind, False)


def _first_draw(count: int, like: tuple[int, int], place: Place) -> Any:
    if place.rehearsal or torch.version.hip:  # rocRAND makes floats by another formula
        return bevel.random.Generator(5, like=like).rand(count)
    return torch.rand(count, device="cuda", generator=torch.Generator("cuda").manual_seed(5))


def uniform_draws(place: Place) -> Iterator[Case]:
    for count in sorted({place.size(count) for count in (1000, 1_000_003, 1 << 26)}):
        generator = bevel.random.Generator(5, device=place.name)
        out = torch.empty(count, device=place.device)
        yield Case(
            f"{count:,} values",
            partial(generator.rand, out=place.ours(out)),
            {"torch": partial(torch.rand, count, out=out.clone())},
            partial(_first_draw, count, generator.like, place),
            0,
        )


def _table(title: str, *peers: str, beside: Sequence[str] = ()) -> Table:
    columns = [figure("host", "Host, µs"), figure("error", "Error", "{:.1e}".format)]
    return Table(title, peers=peers, beside=beside, columns=[*map(over, beside), *columns])


SECTIONS: dict[str, tuple[Table, Callable[[Place], Iterator[Case]]]] = {
    "deform": (
        _table("Deformable convolution", "torchvision"),
        partial(_deform_cases, trains=False),
    ),
    "deform_training": (
        _table("Deformable convolution with its backward pass", "torchvision"),
        partial(_deform_cases, trains=True),
    ),
    "segments": (_table("Segment sum", "CUB", "torch", beside=["copy"]), segment_sums),
    "bags": (_table("Embedding bags", "torch"), embedding_bags),
    "steps": (_table("A lookup and a step of Adagrad", "torch"), training_steps),
    "draws": (_table("Uniform draws, equal to torch.rand on CUDA", "torch"), uniform_draws),
}


def _on_host(array: Any) -> Any:
    if isinstance(array, torch.Tensor):
        return array.detach().double().cpu().numpy()
    return bevel.gpu.to_device(array, "cpu").astype(np.float64)


def _time_block(run: Call, calls: int, head_start: float) -> tuple[float, float]:
    """A call's seconds on the device and on the host. The device idles through the head start."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
    torch.cuda.synchronize()
    torch.cuda._sleep(int(head_start * MOST_HERTZ))  # type: ignore[no-untyped-call]
    start.record()
    began = time.perf_counter()
    for _ in range(calls):
        run()
    on_host = time.perf_counter() - began
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / calls, on_host / calls


def _race(case: Case, row: Row) -> None:
    """Medians of alternating blocks."""
    sides = {}
    for name, run in {"Bevel": case.ours, **case.peers}.items():
        on_device, on_host = _time_block(run, 2, 0)
        calls = min(1 + int(BLOCK_SECONDS / on_device), MOST_CALLS)
        sides[name] = partial(_time_block, run, calls, min(2 * calls * on_host, 2 * BLOCK_SECONDS))
    rounds = [{name: block() for name, block in sides.items()} for _ in range(ROUNDS)]
    seconds = {name: [times[name][0] for times in rounds] for name in sides}
    row.seconds = {name: statistics.median(times) for name, times in seconds.items()}
    row.figures["host"] = 1e6 * statistics.median(times["Bevel"][1] for times in rounds)
    for name in case.peers:
        ratios = map(operator.truediv, seconds[name], seconds["Bevel"])
        row.speedups[name] = statistics.median(ratios)


def _run_section(table: Table, cases: Iterator[Case], timed: bool) -> bool:
    print(f"\n### {table.title}\n\n{markdown.grid(markdown.case_titles(table))}", flush=True)
    all_right, rows = True, []
    for case in cases:
        error = relative_error(_on_host(case.ours()), _on_host(case.expected()))
        bevel.gpu.synchronize()
        is_right = error <= case.tolerance
        all_right &= is_right
        row = Row(table.title, case.label + " WRONG" * (not is_right), figures={"error": error})
        for peer in case.peers.values():
            peer()
        if is_right and timed:
            _race(case, row)
        print(markdown.line(markdown.case_cells(table, row)), flush=True)
        rows.append(row)
    print("\n" + markdown.summary([table.speedup], {"Geometric mean and range": rows}))
    return all_right


def run(place: Place, names: Sequence[str] = ()) -> bool:
    """Whether every output was right. A section that raises does not cost the others."""
    torch.manual_seed(0)
    all_right = True
    for table, cases in (SECTIONS[name] for name in names or SECTIONS):
        try:
            all_right &= _run_section(table, cases(place), not place.rehearsal)
        except Exception:
            traceback.print_exc()
            all_right = False
    return all_right


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--brief", action="store_true", help="only the headline cases")
    parser.add_argument("--cub", metavar="LIBRARY", help="gpu_cub.cu, built with nvcc -shared")
    parser.add_argument("--rehearse", metavar="DEVICE")
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)}")
    if not arguments.rehearse:
        if not torch.cuda.is_available():
            sys.exit("torch has no GPU here, so there is no peer to measure against.")
        print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    sys.exit(not run(Place(arguments.rehearse, arguments.brief, arguments.cub), arguments.sections))


if __name__ == "__main__":
    main()
