"""embedding.search, against float64 scores and a stable sort."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import bevel
from bevel.embedding import Table, search

FORMS = [(dtype, "torch") for dtype in ("float32", "float16", "bfloat16", "int8", "int4", "int2")]
FORMS += [("int8", "fbgemm"), ("int4", "fbgemm"), ("int8", "sbhalf")]


@pytest.fixture(params=[1, 3])
def threads(request):
    bevel.set_num_threads(request.param)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def whole(seed, *shape):
    """Small integers, whose products are exact and often tie."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


def units(x):
    x = x.astype(np.float64)
    norms = np.linalg.norm(x, axis=1, keepdims=True)
    return x / np.where(norms == 0, 1, norms)


def best(scores, k):
    rows = np.argsort(-scores, axis=1, kind="stable")[:, :k]
    return np.take_along_axis(scores, rows, 1), rows


def assert_same(found, expected):
    assert_array_equal(found[1], expected[1])
    assert_array_equal(found[0], expected[0])


@pytest.mark.parametrize("metric", ["inner_product", "cosine"])
@pytest.mark.parametrize(("dtype", "layout"), FORMS)
def test_the_best_rows_of_every_type(tier, dtype, layout, metric):
    for dim in 1, 7, 33, 64, 150, 300:
        table, queries = Table(normal(dim, 211, dim), dtype, layout=layout), normal(1, 15, dim)
        values = table.dequantize()
        prepare = units if metric == "cosine" else np.float64
        exact = prepare(queries) @ prepare(values).T
        scores, rows = search(table, queries, 9, metric)
        assert (scores.dtype, rows.dtype) == (np.float32, np.int64)
        tolerance = 2e-6 * np.abs(exact).max()
        assert np.abs(scores - best(exact, 9)[0]).max() <= tolerance
        assert np.abs(scores - np.take_along_axis(exact, rows, 1)).max() <= tolerance
        assert all(len(set(found)) == 9 for found in rows.tolist())
        assert_same((scores, rows), search(values, queries, 9, metric))


@pytest.mark.parametrize("k", [1, 10, 3000, 30_011])
def test_ties_go_to_the_lower_row_with_any_threads(threads, k):
    values, queries = whole(0, 30_011, 24), whole(1, 7, 24)
    queries[3] = 0
    assert_same(search(values, queries, k), best(queries @ values.T, k))


@pytest.mark.parametrize("metric", ["inner_product", "cosine"])
def test_a_query_has_the_same_bits_in_any_batch(tier, metric):
    table, queries = Table(normal(0, 301, 520), "int8"), normal(1, 79, 520)
    scores, rows = search(table, queries, 5, metric)
    for i in 0, 37, 78:
        assert_same(search(table, queries[i], 5, metric), (scores[i], rows[i]))
    assert_same(search(table, queries[6:13], 5, metric), (scores[6:13], rows[6:13]))


@pytest.mark.parametrize("metric", ["inner_product", "cosine"])
@pytest.mark.parametrize(("dtype", "layout"), FORMS)
def test_a_lone_query_skips_no_row_that_rounding_could_favour(tier, dtype, layout, metric):
    """It screens rows with sums in another order. These rows are permutations of one,
    so that their scores for the first query differ by rounding alone."""
    random = np.random.default_rng(0)
    for dim in 16, 44, 128:
        values = random.permuted(np.tile(normal(dim, dim), (700, 1)), axis=1)
        table, queries = Table(values, dtype, layout=layout), normal(1, 3, dim)
        queries[0] = 0.3
        scores, rows = search(table, queries, 2, metric)
        for i, query in enumerate(queries):
            assert_same(search(table, query, 2, metric), (scores[i], rows[i]))


@pytest.mark.parametrize("metric", ["inner_product", "cosine"])
@pytest.mark.parametrize("size", [1e-42, 1e-25, 1e-10, 1e17, 1e20, 1e37])
def test_a_lone_query_where_sums_underflow_or_overflow(tier, size, metric):
    values, queries = normal(0, 500, 40), normal(1, 3, 40) * np.float32([[1e-20], [1], [3e20]])
    for table in values * np.float32(size), np.vstack([values, values[:48] * 2 * np.float32(size)]):
        scores, rows = search(table, queries, 3, metric)
        for i, query in enumerate(queries):
            assert_same(search(table, query, 3, metric), (scores[i], rows[i]))


def test_nan_comes_after_every_number(tier):
    column = np.float32([np.nan, -np.inf, 3, np.inf, np.nan, -0.0, 0, np.inf] * 9)[:, None]
    queries = np.float32([[1], [-1], [np.nan]])
    for k in 1, 20, 60, 72:
        assert_same(search(column, queries, k), best(queries * column.T, k))


def test_cosine_ignores_the_size_of_rows_and_queries(tier):
    values, queries = normal(0, 60, 19), normal(1, 3, 19)
    values[5] = 0
    sizes = np.float32([1, 1e-36, 1e-22, 1e-10, 1e18, 1e36] * 10)[:, None]
    scores, rows = search(values * sizes, queries * sizes[[1, 0, 5]], 60, "cosine")
    expected = best(units(queries) @ units(values).T, 60)
    assert_array_equal(rows, expected[1])
    assert np.abs(scores - expected[0]).max() < 3e-7
    assert_same(search(values, np.zeros(19), 2, "cosine"), ([0, 0], [0, 1]))


def test_excluded_rows_are_left_out(threads):
    values, queries = whole(0, 20_000, 16), whole(1, 4, 16)
    exact = queries @ values.T
    top = best(exact, 30)[1]
    ragged = [top[0, ::-1], [], top[2, :3].tolist() * 2, {int(top[3, 1]), -1}]
    for given, lists in (ragged, ragged), (top, top), (top[1], [top[1]] * 4), ([], [[]] * 4):
        left = exact.copy()
        for scores, rows in zip(left, lists, strict=True):
            scores[[row for row in rows if row >= 0]] = -np.inf
        assert_same(search(values, queries, 8, exclude=given), best(left, 8))


def test_too_few_rows_are_left():
    found = search([[1], [-np.inf], [3], [np.nan]], [1], 4, exclude=[2])
    assert_same(found, ([1, -np.inf, np.nan, -np.inf], [0, 1, 3, -1]))


def test_any_matrix_and_any_queries(tier):
    values, queries = whole(0, 90, 40), whole(1, 6, 40)
    expected = best(queries @ values.T, 4)
    for table in values.astype(np.float64), np.asfortranarray(values), values.repeat(2, 0)[::2]:
        assert_same(search(table, np.asfortranarray(queries, np.float16), 4), expected)
    assert search(values, queries[:0], 4)[1].shape == (0, 4)
    assert search(values, queries, 0)[1].shape == (6, 0)


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    values, queries = torch.from_numpy(whole(0, 50, 8)), torch.from_numpy(whole(1, 2, 8))
    scores, rows = search(values, queries, 3, exclude=[torch.tensor([1]), torch.tensor([2, 3])])
    assert torch.equal(scores, (queries @ values.T).gather(1, rows))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"k": 11}, ValueError, "k is 11, but the table has 10 rows"),
        ({"k": 2**60}, ValueError, "but the table has 10 rows"),
        ({"k": -1}, ValueError, "k is -1"),
        ({"queries": np.ones((2, 5))}, ValueError, r"queries has shape \[2, 5\].*width"),
        ({"queries": np.ones((2, 1, 4))}, ValueError, "queries has"),
        ({"queries": np.ones((2, 4), int)}, TypeError, "queries has"),
        ({"metric": "l2"}, ValueError, "metric is 'l2'"),
        ({"exclude": [3, 10]}, IndexError, "exclude has 10 at position 1"),
        ({"exclude": [[-2], []]}, IndexError, "exclude has -2"),
        ({"exclude": [[1]]}, ValueError, "exclude has 1 lists, but there are 2 queries"),
        ({"exclude": np.ones(10, bool)}, TypeError, "exclude has"),
        ({"exclude": [np.ones(10, bool), [1]]}, TypeError, "exclude has"),
    ],
)
def test_impossible_searches_are_refused(change, error, words):
    arguments = {"table": np.ones((10, 4)), "queries": np.ones((2, 4)), "k": 3} | change
    with pytest.raises(error, match=words):
        bevel.embedding.search(**arguments)
