"""onnx's own node tests, with its tolerances."""

import numpy as np
import pytest
from onnx_cases import OPERATORS, TESTED, UNLISTED, as_array, cases_of, inputs_of
from onnx_mutants import mutants
from onnx_support import assert_same_bits, load, run


def check_case(case):
    ((_, outputs),) = case.data_sets
    results = load(case.model).run(inputs_of(case))
    for got, expected in zip(results.values(), map(as_array, outputs), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        if got.dtype.kind in "iub":
            np.testing.assert_array_equal(got, expected)
        else:  # onnx's runner allows a bfloat16 two units in the last place
            rtol = max(case.rtol, 2**-6) if got.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(got.astype("d"), expected.astype("d"), rtol, case.atol)


def test_no_operator_or_case_goes_missing():
    assert set(TESTED) == OPERATORS - UNLISTED
    assert len(OPERATORS) >= 167
    assert sum(len(cases_of(operator)) for operator in TESTED) >= 1422


@pytest.mark.parametrize("operator", TESTED)
def test_passes_the_node_tests(operator):
    failures = []
    for case in cases_of(operator):
        try:
            check_case(case)
        except Exception as error:
            failures.append(f"{case.name}: {' '.join(str(error).split())[:300]}")
    assert cases_of(operator)
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("operator", TESTED)
def test_mutants_run_or_are_refused(operator):
    """Those that run give the same bits again, from their plan."""
    for contents, inputs in mutants(operator, 10 + len(cases_of(operator)) // 2):
        try:
            net = load(contents, memory_limit=2 << 20)
            outputs = run(net, inputs)
        except (ValueError, TypeError, IndexError, OverflowError, MemoryError):
            continue
        assert_same_bits(run(net, inputs), outputs)
