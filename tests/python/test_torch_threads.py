"""Forks, and switches of kernels, while other threads are at work."""

import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import python_output
from torch.nn import functional as F

import bevel.torch
from bevel._locks import LOCK

pytestmark = pytest.mark.filterwarnings("ignore:.*(fork|quantiz|deprecated)")

IDS, OFFSETS = torch.tensor([1, 2, 0]), torch.tensor([0, 2])


def quantized_bag():
    module = torch.nn.EmbeddingBag.from_pretrained(torch.arange(32.0).view(4, 8), mode="sum")
    module.qconfig = torch.ao.quantization.float_qparams_weight_only_qconfig
    return torch.ao.nn.quantized.EmbeddingBag.from_float(module)


def test_the_package_has_no_other_lock(root):
    locks = re.compile(r"\b(R?Lock|Condition|Semaphore|Queue)\(|functools.*cached_property")
    sources = (root / "python/bevel").rglob("*.py")
    assert [path.name for path in sources if locks.search(path.read_text())] == ["_locks.py"]


def test_a_fork_waits_for_the_thread_that_has_the_lock():
    bag, entered, forking = quantized_bag(), threading.Event(), threading.Event()
    expected = bag(IDS, OFFSETS)
    bevel.torch.enable()

    def hold():
        with LOCK:
            entered.set()
            forking.wait()
            sum(range(10**6))

    thread = threading.Thread(target=hold)
    thread.start()
    entered.wait()
    forking.set()
    if not (child := os.fork()):
        signal.alarm(30)
        torch.set_num_threads(1)
        with ThreadPoolExecutor() as pool:
            os._exit(not torch.allclose(pool.submit(bag, IDS, OFFSETS).result(), expected))
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.skipif(torch.__version__ < "2.13", reason="needs torch 2.13")
def test_enable_and_disable_leave_the_calls_of_other_threads_whole():
    bag, weight, done = quantized_bag(), torch.arange(32.0).view(4, 8), threading.Event()

    def calls():
        return bag(IDS, OFFSETS), F.embedding_bag(IDS, weight, OFFSETS)

    def work():
        while not done.is_set():
            torch.testing.assert_close(calls(), expected)

    expected = calls()
    with ThreadPoolExecutor() as pool:
        workers = [pool.submit(work) for _ in range(2)]
        for _ in range(50):
            for switch in bevel.torch.enable, bevel.torch.disable:
                switch()
                calls()
        done.set()
        for worker in workers:
            worker.result()

        # The pool's threads live on, so the kernels are still registered.
        bevel.torch.stats(reset=True)
        torch.testing.assert_close(calls(), expected)
        assert not any(any(counts.values()) for counts in bevel.torch.stats().values())
        bevel.torch.enable()
        calls()
        assert sum(counts["served"] for counts in bevel.torch.stats().values()) == 2


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_binding_torchs_threads_leaves_bevel_every_core():
    source = """
import os
cores = len(os.sched_getaffinity(0))
import bevel, numpy as np, torch
assert len(os.sched_getaffinity(0)) < cores == bevel.info()["threads"]
torch.set_num_threads(2)
before = set(os.listdir("/proc/self/task"))
bevel.embedding.Table(np.ones((1 << 16, 64), np.float32), "int8")
masks = [os.sched_getaffinity(int(task)) for task in set(os.listdir("/proc/self/task")) - before]
print(len(masks), os.sched_getaffinity(0) in masks)
"""
    settings = {"OMP_PROC_BIND": "spread", "OMP_PLACES": "threads", "BEVEL_NUM_THREADS": ""}
    assert python_output(source, **settings).split() == ["1", "False"]
