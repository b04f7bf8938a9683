"""For the tests on a device, which may run where none of the peers is installed."""

from bevel.gpu import DeviceArray


def assert_same(actual, expected):
    assert isinstance(actual, DeviceArray)
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.to_host().tobytes() == expected.tobytes()
