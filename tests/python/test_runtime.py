"""Settings, threads and forks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from processes import run_python

import bevel
from bevel.quantized import Linear, QTensor


def test_import_does_not_bring_torch():
    assert run_python("import bevel, sys; print('torch' in sys.modules)").stdout == "False\n"


def test_the_environment_sets_tier_and_threads():
    source = "import bevel; info = bevel.info(); print(info['available_isas'], info['threads'])"
    assert run_python(source, BEVEL_ISA="SCALAR", BEVEL_NUM_THREADS="3").stdout == "['scalar'] 3\n"
    message = run_python(source, BEVEL_ISA="avx3").stderr
    assert "ValueError: BEVEL_ISA names the unknown tier 'avx3'; the tiers are scalar," in message


def test_a_bad_setting_changes_nothing():
    before = bevel.info()
    with pytest.raises(ValueError, match="threads is 0"):
        bevel.set_num_threads(0)
    with pytest.raises(ValueError, match="unknown tier"):
        bevel.set_isa("z80")
    bevel.trim()
    assert bevel.info() == before


def test_many_threads_share_a_layer_while_settings_change():
    random = np.random.default_rng(0)
    layer = Linear(QTensor(random.integers(-128, 128, (200, 300), np.int8), 0.01, 0))
    batches = [random.standard_normal((m, 300), np.float32) for m in range(1, 200)]

    def call(x):
        bevel.set_num_threads(1 + len(x) % 3)
        return layer(x)

    with ThreadPoolExecutor(8) as pool:
        for x, y in zip(batches, pool.map(call, batches), strict=True):
            assert_array_equal(y, layer(x))


def test_threads_end_with_their_caller_and_torch_calls_start_none():
    source = """
import os, threading, time, numpy as np, torch, bevel
def threads(): return len(os.listdir('/proc/self/task'))
torch.set_num_threads(2)
bevel.set_num_threads(2)
x = torch.ones(10**6) + 1
before = threads()
bevel.quantized.quantize(x, 1.0, 0)
assert threads() == before
caller = threading.Thread(target=bevel.quantized.quantize, args=(x.numpy(), 1.0, 0))
caller.start(); caller.join()
while threads() > before: time.sleep(0.01)
bevel.quantized.quantize(x.numpy(), 1.0, 0)
assert threads() == before + 1
"""
    result = run_python(source)
    assert result.returncode == 0, result.stderr


def test_calls_work_in_a_forked_child():
    source = """
import os, signal, numpy as np, torch, bevel
torch.set_num_threads(2)
bevel.set_num_threads(2)
layer = bevel.quantized.Linear(bevel.quantized.QTensor(np.ones((256, 256), np.int8), 1.0, 0))
x = np.full((256, 256), 255, np.float32)
def works(): return all((np.asarray(layer(a)) == 255 * 256).all() for a in (x, torch.from_numpy(x)))
assert works()
if os.fork() == 0:
    signal.alarm(60)
    torch.set_num_threads(1)
    before = os.listdir('/proc/self/task')
    layer(torch.from_numpy(x))
    alone = os.listdir('/proc/self/task') == before
    torch.set_num_threads(2)
    os._exit(0 if alone and works() else 1)
assert os.wait()[1] == 0 and works()
"""
    result = run_python(source)
    assert result.returncode == 0, result.stderr


def test_every_worker_follows_the_callers_flush_to_zero():
    import torch

    bevel.set_num_threads(4)
    x, weight = (
        np.full((1, 64, 64, 64), 1e-20, np.float32),
        np.full((64, 64, 1, 1), 1e-20, np.float32),
    )
    offset = np.zeros((1, 2, 64, 64), np.float32)
    assert bevel.deform.conv2d(x, offset, weight).all()  # starts the workers without it
    torch.set_flush_denormal(True)
    try:
        flushed = [bevel.deform.conv2d(x, offset, weight) for _ in range(10)]
    finally:
        torch.set_flush_denormal(False)
    assert not np.any(flushed)
    assert bevel.deform.conv2d(x, offset, weight).all()
