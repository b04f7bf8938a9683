import os
import sys
from pathlib import Path

import hypothesis
import numpy as np
import pytest

import bevel

hypothesis.settings.register_profile(
    "bevel",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    # The tier fixture holds for all the examples of a test, which is what we want.
    suppress_health_check=[
        hypothesis.HealthCheck.function_scoped_fixture,
        hypothesis.HealthCheck.too_slow,
    ],
)
hypothesis.settings.load_profile("bevel")

# Tests leave the user's cache of GPU kernels alone.
os.environ.setdefault("BEVEL_CACHE_DIR", "")
# As in tests/gpu/run.sh, whose compiled kernels these tests share.
os.environ.setdefault("POCL_EXTRA_BUILD_FLAGS", "-cl-opt-disable")
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")

# `bevel check` holds every tier to the scalar one. These tests hold that one to their oracles, and
# unless BEVEL_TEST_TIERS names others, also the narrowest vector tier and the best.
_AVAILABLE = bevel.info()["available_isas"]
TIERS = os.environ.get("BEVEL_TEST_TIERS", "").split() or [
    *dict.fromkeys([*_AVAILABLE[:2], _AVAILABLE[-1]])
]
THREADS = bevel.info()["threads"]


def pytest_report_header():
    return f"bevel tiers: {', '.join(TIERS)}; `bevel check` runs the others"


@pytest.fixture(autouse=True)
def _restore_settings():
    yield
    if "bevel.torch" in sys.modules:
        bevel.torch.disable()
    bevel.set_isa(None)
    bevel.set_num_threads(THREADS)


@pytest.fixture(params=TIERS)
def tier(request):
    bevel.set_isa(request.param)
    return request.param


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def data():
    if not os.environ.get("BEVEL_DATA"):
        pytest.skip("BEVEL_DATA does not name the folder of public data")
    return Path(os.environ["BEVEL_DATA"])


@pytest.fixture(scope="session")
def gpu():
    """The device that BEVEL_TEST_DEVICE names, or else the first of OpenCL, which PoCL provides."""
    return os.environ.get("BEVEL_TEST_DEVICE", "opencl:0")


@pytest.fixture
def put(gpu):
    return lambda array: bevel.gpu.to_device(np.asarray(array), gpu)
