"""A network's life, from opening to int8: with failures, at ten times the size, and on threads.

tests/fuzz/network_life.c lives it.
"""

import os
import resource
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from deep_networks import FAMILIES
from onnx_support import load, run
from processes import output_of

import bevel

STACK_BYTES = 128 << 10  # what musl gives a thread
TIGHT, LOOSE = 0.004, 10  # for max_error: conversion has to search, or need not


@pytest.fixture
def live(root, tmp_path):
    def live(mode, name, max_error, depth, batch, length):
        """The lines that it prints, in words."""
        folder = tmp_path / f"{depth}-{batch}-{length}"
        folder.mkdir()
        onnx.save(FAMILIES[name].model(depth), folder / "model.onnx", save_as_external_data=True)
        for seed in range(2):
            bevel.io.save(folder / str(seed), FAMILIES[name].inputs(batch, length, seed))
        program = root / "build/tests/fuzz/network_life"
        text = output_of(
            *[program, mode, str(max_error), "model.onnx", "0", "1"],
            cwd=folder,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_STACK, (STACK_BYTES,) * 2),
        )
        return [line.split() for line in text.splitlines()]

    return live


@pytest.mark.parametrize(
    ("mode", "name", "max_error"),
    [
        ("places", "control", LOOSE),
        *(pytest.param("allocations", name, TIGHT, marks=pytest.mark.large) for name in FAMILIES),
    ],
)
def test_a_call_that_fails_can_be_made_again(live, mode, name, max_error):
    chapters = live(mode, name, max_error, depth=1, batch=2, length=6)
    assert len(chapters) == 4
    assert all(int(failures) > 20 for failures, *_ in chapters)


@pytest.mark.parametrize("size", ["depth", "batch", "length"])
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.large] * (x != "control")) for x in FAMILIES]
)
def test_ten_times_the_size_takes_memory_in_proportion(live, name, size):
    """Its work is the bytes that it fills in all, which shows a table of edges for each layer."""
    usual = {"depth": 2, "batch": 2, "length": 8}
    usual[size] = {"depth": 24, "batch": 32, "length": 128}[size]
    before = live("costs", name, LOOSE, **usual)
    after = live("costs", name, LOOSE, **usual | {size: 10 * usual[size]})
    assert len(before) > 30
    for (call, *costs), (_, *more) in zip(before, after, strict=True):
        assert np.all(np.int64(more) < 12 * np.int64(costs)), (call, costs, more)


def bits(net, inputs):
    return [output.tobytes() for output in run(net, inputs)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_threads_meet_a_new_network_while_another_forks(name, tmp_path):
    """They all miss its packed weights at once, and each child inherits calls that never end."""
    bevel.set_num_threads(2)
    family, threads = FAMILIES[name], 12
    samples = [family.inputs(1 + seed % 3, 6 + seed, seed) for seed in range(4)]
    load(family.model(3)).quantize(samples, LOOSE).save(tmp_path / "int8")
    expected = [bits(bevel.Network(tmp_path / "int8"), inputs) for inputs in samples]
    net, barrier, done = bevel.Network(tmp_path / "int8"), threading.Barrier(threads + 1), []

    def check(turn):
        assert bits(net, samples[turn % 4]) == expected[turn % 4]

    def keep_running(turn):
        barrier.wait()
        check(turn)
        while not done:
            check(turn := turn + 1)

    def fork():
        if child := os.fork():
            return child
        try:
            signal.alarm(120)
            for turn in range(4):
                check(turn)
            os._exit(0)
        finally:
            os._exit(1)

    with ThreadPoolExecutor(threads) as pool:
        runs = pool.map(keep_running, range(threads))
        barrier.wait()
        try:
            children = [fork() for _ in range(2)]
        finally:
            done.append(True)
        list(runs)
    assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]
