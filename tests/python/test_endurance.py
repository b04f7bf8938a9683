"""Every family in a long run, on many threads, and in forked data loaders."""

import contextlib
import ctypes
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import numpy as np
import pytest
import torch
from deep_networks import FAMILIES
from every_call import contents, every_call

import bevel

ROUNDS = 5
SMALLEST_CHUNK = 32
KEPT_PLANS = 64


class HeapStatistics(ctypes.Structure):
    _fields_ = [("before", ctypes.c_size_t * 7), ("used", ctypes.c_size_t * 3)]


def heap_bytes():
    libc = ctypes.CDLL(None)
    libc.mallinfo2.restype, libc.malloc.restype = HeapStatistics, ctypes.c_size_t
    for size in range(24, 1040, 16):  # glibc counts its cache of free chunks as used, so fill that
        for chunk in [libc.malloc(size) for _ in range(16)]:
            libc.free(ctypes.c_void_p(chunk))
    statistics = libc.mallinfo2()
    return statistics.used[0] + statistics.before[4]  # from the heap, and mapped


def spoiled(call, bad_values):
    """The call with each argument in turn replaced by each bad value."""
    for bad in bad_values:
        for i in range(len(call.args)):
            yield partial(call.func, *call.args[:i], bad, *call.args[i + 1 :], **call.keywords)
        for name in call.keywords:
            yield partial(call, **{name: bad})


def least_changes(levels, spells):
    """Its arrays have one size for any spells, since NumPy keeps a small block of each size."""
    changes = np.diff(levels, axis=0)
    changes[:, :-2] = abs(changes[:, :-2])  # a reference may also be dropped too often
    return changes[:spells].min(axis=0)


def growth(calls):
    """What the calls leave behind: references, Python's blocks, and the C heap's smallest chunks.

    A cache stops growing and a leak never does, so each is the least of up to ten spells.
    """
    arguments = [value for call in calls for value in (*call.args, *call.keywords.values())]
    arguments += [getattr(value, "values", None) for value in arguments]
    watched = list({id(value): value for value in arguments}.values())
    levels = np.zeros((11, len(watched) + 2), np.int64)
    for spell, level in enumerate(levels):
        for call in calls * (ROUNDS if spell else 1):
            with contextlib.suppress(
                TypeError, ValueError, IndexError, OverflowError, RuntimeError
            ):
                call()
        gc.collect()
        sys._clear_type_cache()  # which holds the names of attributes that were looked up
        level[:-2] = [sys.getrefcount(value) for value in watched]
        level[-2:] = sys.getallocatedblocks(), heap_bytes() // SMALLEST_CHUNK
        if spell and (least := least_changes(levels, spell)).max() < ROUNDS:
            break
    names = [*(f"{id(value)}: {value!r:.80}" for value in watched), "blocks", "chunks"]
    return {name: count for name, count in zip(names, least, strict=True) if count >= ROUNDS}


@pytest.fixture
def _few_objects_to_collect():
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("_few_objects_to_collect")
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_calls_and_refusals_leave_nothing_behind(tmp_path, convert):
    calls = every_call(tmp_path, convert)
    for _ in range(KEPT_PLANS):  # a cache that would take more than ten spells to fill
        bevel.Model(tmp_path / "model")
    bad = [object(), convert(np.full((7, 1, 1), -9)), convert(np.ones(3, np.complex64)), -(2**70)]
    assert growth(calls + [wrong for call in calls for wrong in spoiled(call, bad)]) == {}


@pytest.mark.usefixtures("_few_objects_to_collect")
def test_networks_leave_nothing_behind(tmp_path):
    family, path = FAMILIES["control"], tmp_path / "model.onnx"
    path.write_bytes(family.model(1).SerializeToString())
    net, inputs = bevel.Network(path), family.inputs(2, 3, 0)
    calls = [
        partial(lambda x: bevel.Network(x).summary(), path),
        partial(net.run, inputs),
        partial(net.profile, inputs),
        partial(lambda x: net.quantize(x, 10).layers, [inputs]),
    ]
    bad = [object(), inputs | {"flag": np.ones(3)}, [inputs, {"x0": object()}]]
    assert growth(calls + [wrong for call in calls for wrong in spoiled(call, bad)]) == {}


@pytest.mark.usefixtures("_few_objects_to_collect")
def test_a_leak_would_show():
    kept = []
    assert len(growth([partial(lambda x: kept.append((x, np.ones(200))), np.ones(1))])) == 3


def results(calls):
    return [contents(call()) for call in calls]


def test_threads_share_every_handle(tmp_path):
    bevel.set_num_threads(2)
    calls = every_call(tmp_path)
    expected = results(calls)
    with ThreadPoolExecutor(8) as pool:
        assert all(got == expected for got in pool.map(results, [calls] * 16))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("convert", [np.asarray, torch.from_numpy])
def test_a_data_loader_forks_while_another_thread_calls(tmp_path, convert):
    bevel.set_num_threads(2)
    calls = every_call(tmp_path, convert)
    expected, done = results(calls), threading.Event()

    def keep_calling():
        while not done.is_set():
            for call in calls:
                call()

    loader = torch.utils.data.DataLoader(
        range(4),
        num_workers=2,
        collate_fn=lambda _: results(calls) == expected,
        multiprocessing_context="fork",
        timeout=120,
    )
    with ThreadPoolExecutor(1) as pool:
        caller = pool.submit(keep_calling)
        try:
            batches = iter(loader)
        finally:
            done.set()
        assert list(batches) == [True] * 4
        caller.result()


def test_changing_the_tier_breaks_no_call_of_another_thread(tmp_path):
    calls, tiers = every_call(tmp_path), bevel.info()["available_isas"]
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lambda: [results(calls) for _ in range(5)])
        for tier in itertools.cycle(tiers):
            bevel.set_isa(tier)
            if wait([running], timeout=1e-4).done:
                break
        running.result()
