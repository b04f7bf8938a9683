"""Models written from arrays, against NumPy, and the command that scores them."""

import json
import pickle
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy
from support import LAYOUTS

import bevel
from bevel.embedding import Table
from bevel.jagged import KeyedJagged
from bevel.model import IdMap, save, save_batch

DENSE, DIM = 5, 12
ROWS = {"users": 40, "items": 23}
FEATURES = {"user": "users", "item": "items", "history": "items"}
MODES = {"history": "mean"}


def draw_parts(kind, outputs=1):
    random = np.random.default_rng(0)

    def draw(*shape):
        return (random.standard_normal(shape) / shape[-1] ** 0.5).astype(np.float32)

    width = (1 + len(FEATURES)) * DIM
    return {
        "tables": {name: 2 * draw(rows, DIM) for name, rows in ROWS.items()},
        "features": FEATURES,
        "mode": MODES,
        "bottom": [(draw(17, DENSE), draw(17)), (draw(DIM, 17), None)],
        "cross": None
        if kind == "dot"
        else [(draw(7, width), draw(width, 7), draw(width)) for _ in range(kind)],
        "top": [
            (draw(33, DIM + 6 if kind == "dot" else width), draw(33)),
            (draw(outputs, 33), draw(outputs)),
        ],
    }


def draw_request(samples, seed=1):
    random = np.random.default_rng(seed)
    bags = {
        key: [
            random.integers(ROWS[table], size=n).tolist() for n in random.integers(5, size=samples)
        ]
        for key, table in FEATURES.items()
    }
    return random.standard_normal((samples, DENSE)).astype(np.float32), bags


def oracle(parts, dense, bags, weights=None):
    """The float64 network. An id of None adds nothing, but counts in a mean."""

    def layer(x, weight, bias):
        return x @ weight.T.astype(np.float64) + (0 if bias is None else bias)

    x = dense
    for weight, bias in parts["bottom"]:
        x = np.maximum(layer(x, weight, bias), 0)
    rows = [x]
    for key, table in FEATURES.items():
        rows.append(np.zeros_like(x))
        for sample, bag in enumerate(bags[key]):
            for position, row in enumerate(bag):
                weight = weights[key][sample][position] if weights else 1
                if row is not None:
                    rows[-1][sample] += parts["tables"][table][row] * weight
            rows[-1][sample] /= max(len(bag), 1) if key in MODES else 1
    if parts["cross"] is None:
        pairs = [(a * b).sum(1) for i, a in enumerate(rows) for b in rows[i + 1 :]]
        y = np.column_stack([x, *pairs])
    else:
        y = x = np.hstack(rows)
        for down, up, bias in parts["cross"]:
            y = x * layer(layer(y, down, None), up, bias) + y
    y = layer(np.maximum(layer(y, *parts["top"][0]), 0), *parts["top"][1])
    return y[:, 0] if y.shape[1] == 1 else y


def assert_near(scores, expected):
    """Each layer rounds its inputs and its weights to 8 bits, at about 1% of the spread."""
    assert scores.shape == expected.shape
    assert np.sqrt(np.mean((scores - expected) ** 2)) < 0.04 * expected.std()


def assert_same(scores, expected):
    np.testing.assert_array_equal(scores, expected, strict=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.fixture
def model(path):
    save(path, **draw_parts(2))
    return bevel.Model(path)


# ---- Scores ----


@pytest.mark.parametrize(("kind", "outputs"), [("dot", 1), ("dot", 3), (0, 1), (1, 2), (3, 1)])
def test_scores_follow_the_float_network(path, tier, kind, outputs):
    parts, (dense, bags) = draw_parts(kind, outputs), draw_request(60)
    save(path, **parts)
    model = bevel.Model(path)
    assert (model.keys, model.dense_width, model.outputs) == (tuple(FEATURES), DENSE, outputs)
    assert_near(model.score(dense, KeyedJagged.from_lists(bags)), oracle(parts, dense, bags))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int4", "int2"])
def test_tables_keep_their_type(path, dtype):
    parts, (dense, bags) = draw_parts("dot"), draw_request(60)
    users = Table(parts["tables"]["users"], "int4", layout="fbgemm")
    save(path, **parts | {"tables": parts["tables"] | {"users": users}}, dtype={"items": dtype})
    tables = bevel.embedding.load(path)
    assert (tables["users"].layout, tables["items"].dtype) == ("fbgemm", dtype)
    parts["tables"] = {name: table.dequantize() for name, table in tables.items()}
    scores = bevel.Model(path).score(dense, KeyedJagged.from_lists(bags))
    assert_near(scores, oracle(parts, dense, bags))


@pytest.mark.parametrize("kind", ["dot", 2])
def test_a_score_depends_on_its_sample_alone(path, kind):
    save(path, **draw_parts(kind))
    dense, bags = draw_request(700)
    dense[::7] *= 1000
    dense[3, 0], dense[4, 1] = np.nan, np.inf
    bags["history"][5] = [*range(20)] * 2000
    batch = KeyedJagged.from_lists(bags)
    whole = bevel.Model(path).score(dense, batch)
    assert np.flatnonzero(np.isnan(whole)).tolist() == [3, 4]
    for isa, threads, tables in (None, 1, "map"), (None, 3, "prefault"), ("scalar", 2, "copy"):
        bevel.set_isa(isa)
        bevel.set_num_threads(threads)
        model = bevel.Model(path, tables)
        for chosen in [5], [699, 2], np.arange(700)[::-1], np.zeros(0, int):
            assert_same(model.score(dense[chosen], batch.select(chosen)), whole[chosen])


@pytest.mark.parametrize("folded_into", ["bottom", "top"])
def test_inputs_of_unlike_sizes_are_not_rounded_together(path, folded_into):
    parts, (dense, bags) = draw_parts(0), draw_request(60)
    expected = oracle(parts, dense, bags)
    if folded_into == "bottom":
        sizes = np.array([1, 1e4, 0.01, 30, 1e3], np.float32)
        dense = dense * sizes
        parts["bottom"][0][0][...] /= sizes
    else:
        parts["tables"]["users"] *= 1e3
        parts["top"][0][0][:, DIM : 2 * DIM] /= 1e3
    save(path, **parts)
    assert_near(bevel.Model(path).score(dense, KeyedJagged.from_lists(bags)), expected)
    arrays = bevel.io.load(path).arrays
    floats = {name for name in arrays if name.endswith("weight") and arrays[name].dtype != np.int8}
    assert floats == {"bottom.0.weight", f"{folded_into}.0.weight"}


def test_a_relu_does_not_hide_an_infinity(path):
    parts, (dense, bags) = draw_parts("dot"), draw_request(3)
    parts["bottom"][0][0][:, 2] = -1
    dense[1, 2] = np.inf
    save(path, **parts)
    scores = bevel.Model(path).score(dense, KeyedJagged.from_lists(bags))
    assert np.isnan(scores).tolist() == [False, True, False]


@pytest.mark.parametrize("weights", ["light", "bell-shaped", "uniform"])
def test_every_packing_of_deep_layers_is_exact(path, weights):
    """Weights choose their packing, and the number of samples the kernel's way through it."""
    random, (dense, bags) = np.random.default_rng(5), draw_request(22)
    shape = 45, 1500
    deep = {
        "light": random.laplace(size=shape) ** 3,
        "bell-shaped": np.clip(random.standard_normal(shape), -3, 3),
        "uniform": random.uniform(-1, 1, shape),
    }
    top = [(random.standard_normal((1500, DIM + 6)), None), (deep[weights], None)]
    save(path, **draw_parts("dot") | {"top": top})
    batch, model = KeyedJagged.from_lists(bags), bevel.Model(path)
    bevel.set_isa("scalar")
    expected = bevel.Model(path).score(dense, batch)
    bevel.set_isa(None)
    for samples in range(1, 23):
        scores = model.score(dense[:samples], batch.select(np.arange(samples)))
        assert_same(scores, expected[:samples])


def test_keys_are_matched_by_name(model):
    dense, bags = draw_request(9)
    expected = model.score(dense, KeyedJagged.from_lists(bags))
    shuffled = {"history": bags["history"], "other": [[10**9]] * 4} | bags
    assert_same(model.score(dense, KeyedJagged.from_lists(shuffled, dtype="int32")), expected)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arrays_may_lie_anywhere(model, path, layout):
    change, (dense, bags) = LAYOUTS[layout], draw_request(9)
    batch = KeyedJagged.from_lists(bags)
    expected = model.score(dense, batch)
    parts = draw_parts(2)
    for stage in "bottom", "cross", "top":
        parts[stage] = [[x if x is None else change(x) for x in layer] for layer in parts[stage]]
    save(path, **parts)
    batch = KeyedJagged(batch.keys, change(batch.values), change(batch.lengths))
    assert_same(bevel.Model(path).score(change(dense.astype(np.float64)), batch), expected)


def test_out_may_overlap_the_input(model):
    dense, bags = draw_request(500)
    batch = KeyedJagged.from_lists(bags)
    expected, out = model.score(dense, batch), dense[::-1, 2]
    assert model.score(dense, batch, out=out) is out
    assert_same(out, expected)


def test_weights_count_only_in_a_weighted_model(model, path):
    (dense, bags), random = draw_request(60), np.random.default_rng(2)
    weights = {key: [random.uniform(-1, 2, len(bag)) for bag in bags[key]] for key in bags}
    plain, weighted = KeyedJagged.from_lists(bags), KeyedJagged.from_lists(bags, weights)
    assert model.weighted is None
    with pytest.raises(ValueError, match=r"the batch has weights.*weighted=True"):
        model.score(dense, weighted)
    save(path, **draw_parts(2), weighted=False)
    model = bevel.Model(path)
    assert model.weighted is False
    assert_same(model.score(dense, weighted), model.score(dense, plain))
    save(path, **draw_parts(2), weighted=True)
    model = bevel.Model(path)
    assert_near(model.score(dense, weighted), oracle(draw_parts(2), dense, bags, weights))
    with pytest.raises(ValueError, match="the batch has no weights"):
        model.score(dense, plain)


def shared_batch(samples):
    """One with inverse indices, and the same samples written out."""
    random, (dense, bags) = np.random.default_rng(3), draw_request(samples)
    bags = {"history": bags["history"][:3], "item": bags["item"], "user": bags["user"][:50]}
    inverse = np.array([random.integers(len(column), size=samples) for column in bags.values()])
    few = KeyedJagged.from_lists(bags)
    batch = KeyedJagged(few.keys, few.values, few.lengths, None, few.stride_per_key, inverse)
    whole = {key: [bags[key][i] for i in row] for key, row in zip(bags, inverse, strict=True)}
    return dense, batch, KeyedJagged.from_lists(whole)


def test_samples_may_share_bags(model):
    dense, batch, whole = shared_batch(1000)
    assert_same(model.score(dense, batch), model.score(dense, whole))
    with pytest.raises(ValueError, match="dense has 9 samples, but inverse_indices has 1000"):
        model.score(dense[:9], batch)


def test_python_threads_share_a_model(model):
    requests = [draw_request(30, seed) for seed in range(8)]
    requests = [(dense, KeyedJagged.from_lists(bags)) for dense, bags in requests]
    with ThreadPoolExecutor(4) as pool:
        for scores, request in zip(
            pool.map(lambda r: model.score(*r), requests), requests, strict=True
        ):
            assert_same(scores, model.score(*request))
    with pytest.raises(TypeError, match="open its file in each process"):
        pickle.dumps(model)


# ---- Ids ----


@pytest.mark.parametrize("unknown", [7, -1])
def test_raw_ids_get_their_rows(path, unknown):
    random, parts, (dense, bags) = np.random.default_rng(4), draw_parts("dot"), draw_request(900)
    raw = np.append(random.integers(-(2**63), 2**63, 20), [-(2**63), 2**63 - 1, -1])
    rows = random.integers(-1, 23, 20)
    maps = {
        "items": IdMap(raw[3:], rows, unknown),
        "users": np.arange(40, dtype=np.int32)[::-1] * 5,
    }
    save(path, **parts, id_maps=maps)
    given = {key: [raw[bag].tolist() for bag in bags[key]] for key in ("item", "history")}
    given["user"] = [[(39 - user) * 5 for user in bag] for bag in bags["user"]]
    row_of = [None if row < 0 else row for row in [unknown] * 3 + rows.tolist()]
    for key in "item", "history":
        bags[key] = [[row_of[i] for i in bag] for bag in bags[key]]
    for tables in "copy", "map":
        scores = bevel.Model(path, tables).score(dense, KeyedJagged.from_lists(given))
        assert_near(scores, oracle(parts, dense, bags))


@pytest.mark.parametrize(
    ("maps", "cause"), [(None, "23 rows"), ({"items": range(23)}, "no such raw id")]
)
@pytest.mark.parametrize("bad", [-1, -2, 23, 2**40])
def test_bad_ids_follow_the_policy(path, maps, cause, bad):
    save(path, **draw_parts("dot"), id_maps=maps)
    dense, bags = draw_request(3)

    def score(model, history):
        return model.score(
            dense,
            KeyedJagged.from_lists(
                {"history": [[1], [], history]} | {k: bags[k] for k in ("user", "item")}
            ),
        )

    strict = bevel.Model(path)
    words = f"position 2 of feature 'history' is {bad}, but table 'items' has {cause}"
    with pytest.raises(IndexError, match=words):
        score(strict, [4, bad])
    for policy, stand_in in ("skip", [4]), ("row0", [4, 0]):
        lenient = bevel.Model(path, on_bad_id=policy)
        assert_same(score(lenient, [4, bad]), score(strict, stand_in))
        assert lenient.bad_ids == 1


def test_a_request_that_does_not_fit_is_named(model):
    dense, bags = draw_request(4)
    batch = KeyedJagged.from_lists(bags)
    for arguments, words in [
        ((dense[:, :4], batch), r"dense has shape \[4, 4\], expected \[4, 5\]"),
        ((dense[0], batch), r"dense has shape \[5\]"),
        ((dense[:3], batch), "dense has 3 samples, but the key 'user' has 4 bags"),
        ((dense, batch.permute([0, 2])), "lacks the key 'item'"),
        ((dense, batch.permute([0, 1, 2, 1])), "has the key 'item' twice"),
        ((dense.astype(int), batch), "dense has type int64"),
        ((dense, bags), "expected a KeyedJagged"),
    ]:
        with pytest.raises((ValueError, TypeError), match=words):
            model.score(*arguments)


# ---- Files ----


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            {"top": [(np.ones((1, 47)), None)]},
            r"top.0.weight has shape \[1, 47\], expected \[1, 48\]",
        ),
        ({"top": [(np.ones((1, 48)), np.ones(2))]}, "top.0.bias has shape"),
        ({"top": [(np.full((1, 48), np.nan), None)]}, "top.0.weight.*nan"),
        ({"top": [(np.ones((1, 48)), [np.inf])]}, r"top.0.bias\[0\] is inf"),
        ({"top": [np.ones((2, 48))]}, r"top\[0\] is not \(weight, bias\)"),
        ({"top": []}, "no top layer"),
        ({"bottom": [(np.ones((11, 5)), None)]}, "table 'users' has width 12, but bottom.0.weight"),
        ({"cross": [(np.ones((2, 48)), np.ones((47, 2)), None)]}, "cross.0.up.weight has shape"),
        ({"features": {"history": "shops"}}, "feature 'history': there is no table 'shops'"),
        ({"tables": {"users": np.full((2, 12), np.nan)}}, "table 'users'"),
        ({"mode": "max"}, "mode is 'max'"),
        ({"id_maps": {"items": [5, 9, 5]}}, "'items': map.0.raw_ids has 5 twice"),
        ({"id_maps": {"items": range(24)}}, "gives the id 23 row 23, but there are 23 rows"),
        ({"id_maps": {"items": IdMap([1], unknown=23)}}, "unknown ids get row 23"),
        ({"id_maps": {"items": [1.5]}}, "an id is 1.5, expected an integer or text"),
        ({"id_maps": {"items": {5: 1}}}, "'items' is a dict, expected an array or IdMap"),
        ({"id_maps": {"item": [1]}}, "there is no table 'item'"),
    ],
)
def test_parts_that_do_not_fit_leave_the_old_file(model, path, change, words):
    before = path.read_bytes()
    with pytest.raises((ValueError, TypeError), match=words):
        save(path, **draw_parts(2) | change)
    assert path.read_bytes() == before


def rewrite(path, changes):
    """With the safetensors package. A text is metadata, and None removes either kind."""
    arrays, metadata = bevel.io.load(path, "copy")
    entries = {name: x for name, x in (arrays | metadata | changes).items() if x is not None}
    texts = {name: x for name, x in entries.items() if isinstance(x, str)}
    arrays = {name: x for name, x in entries.items() if name not in texts}
    safetensors.numpy.save_file(arrays, path, texts)


def test_the_safetensors_package_reads_and_rewrites_a_model(model, path):
    arrays, weight = safetensors.numpy.load_file(path), draw_parts(2)["cross"][1][1]
    codes, scales = arrays["cross.1.up.weight"], arrays["cross.1.up.scales"][:, None]
    assert codes.dtype == np.int8
    assert np.all(np.abs(codes * scales - weight) <= 0.501 * scales)
    rewrite(path, {"note": "from elsewhere"})
    dense, bags = draw_request(5)
    batch = KeyedJagged.from_lists(bags)
    assert_same(bevel.Model(path).score(dense, batch), model.score(dense, batch))
    path.write_bytes(b"")  # a copy needs its file no more
    assert np.isfinite(model.score(dense, batch)).all()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"top.1.bias": None}, "tensor 'top.1.bias' is missing"),
        ({"items": None}, "table 'items'"),
        ({"items": np.zeros((23, 19), np.uint8)}, "table 'items'"),
        ({"top.1.weight": np.zeros((1, 32), np.int8)}, r"top.1.weight has shape \[1, 32\]"),
        ({"top.1.weight": np.zeros((1, 33), np.float32)}, "top.1.weight has type float32"),
        ({"top.1.scales": np.zeros(1, np.float32)}, "top.1.weight.*scale"),
        ({"map.0.raw_ids": np.array([2, 1])}, "map.0.raw_ids has 1 out of order"),
        ({"map.0.rows": np.array([0, 99])}, "map.0.rows gives the id 2 row 99"),
        ({"bevel.model.top": "1"}, "'top.1.weight', which its metadata does not count"),
        ({"bevel.model.features": "99999999999"}, "'bevel.model.features' is '99999999999'"),
        ({"bevel.model": "3"}, "format 3: load it with a later Bevel"),
        ({"bevel.model": None}, "not saved as a model"),
    ],
)
def test_a_mismatched_file_is_named(path, changes, words):
    save(path, **draw_parts(2), id_maps={"items": [1, 2]})
    rewrite(path, changes)
    with pytest.raises((ValueError, TypeError), match=f"model.safetensors.*{words}"):
        bevel.Model(path)


def enlarge(path, name, rows):
    """Makes a tensor so many rows of zeros, which take no room on the disk."""
    data = path.read_bytes()
    start = 8 + struct.unpack_from("<Q", data)[0]
    header, body = json.loads(data[8:start]), b""
    for key, entry in header.items():
        if key not in ("__metadata__", name):
            first, end = entry["data_offsets"]
            entry["data_offsets"] = [len(body), len(body) + end - first]
            body += data[start + first : start + end]
    entry = header[name]
    size = (entry["data_offsets"][1] - entry["data_offsets"][0]) // entry["shape"][0] * rows
    entry["shape"][0], entry["data_offsets"] = rows, [len(body), len(body) + size]
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text + body)
        file.truncate(file.tell() + size)


def test_truncated_and_oversized_files_are_named(model, path):
    data = path.read_bytes()
    path.write_bytes(data[:-100])
    with pytest.raises(ValueError, match=r"tensor '[\w.]+': .*truncated"):
        bevel.Model(path)
    path.write_bytes(data)
    enlarge(path, "top.1.weight", 2**21)
    with pytest.raises(ValueError, match=r"top.1.weight .* expected sizes of 1 to 1048576"):
        bevel.Model(path)
    path.write_bytes(data)
    enlarge(path, "users", 2**38)
    for tables in "copy", "prefault":
        with pytest.raises(MemoryError, match=r"tensor 'users'.*map the tables instead"):
            bevel.Model(path, tables)
    far, near = ({"user": [[user]], "item": [[1]], "history": [[]]} for user in (2**38 - 1, 0))
    mapped, dense = bevel.Model(path, "map"), np.ones((1, DENSE))
    assert_same(*(mapped.score(dense, KeyedJagged.from_lists(bags)) for bags in (far, near)))


# ---- The command ----


@pytest.fixture
def command(root, path):
    usual_batch = path.with_name("batch")

    def run(*options, model=path, batch=usual_batch):
        words = [root / "build/bevel", "score", model, batch, *options]
        return subprocess.run(words, capture_output=True, text=True, check=False)

    return run


def printed(result):
    assert result.returncode == 0, result.stderr
    return np.loadtxt(result.stdout.splitlines(), np.float32)


@pytest.mark.parametrize(
    "options",
    [[], ["--streams", "3", "--request-size=7"], ["--tables", "map", "--threads", "3"]],
)
def test_the_command_prints_scores_and_figures(command, path, options):
    save(path, **draw_parts("dot", outputs=2), weighted=True)
    dense, bags = draw_request(20)
    batch = KeyedJagged.from_lists(bags, {k: [np.add(b, 1.0) for b in bags[k]] for k in bags})
    save_batch(path.with_name("batch"), dense, batch)
    result = command("--seconds", "0.02", *options)
    assert_same(printed(result), bevel.Model(path).score(dense, batch))
    assert re.search(r"(?s)load: .* s\n.*throughput: +[1-9]\d* samples/s", result.stderr)
    assert f"in {3 if '--streams' in options else 1} stream(s)" in result.stderr
    median, tail = re.search(r"median (\S+) ms, 99th percentile (\S+) ms", result.stderr).groups()
    assert 0 < float(median) <= float(tail)


def test_the_command_takes_shared_bags_and_empty_batches(command, model, path):
    dense, batch, whole = shared_batch(60)
    save_batch(path.with_name("batch"), dense, batch)
    assert_same(printed(command("--seconds", "0")), model.score(dense, whole))
    assert "--request-size needs" in command("--request-size", "2").stderr
    save_batch(path.with_name("batch"), dense[:0], whole.select(np.zeros(0, int)))
    assert (command().returncode, command().stdout) == (0, "")


def test_a_long_load_shows_progress_and_a_longer_one_tries_the_batch_first(command, model, path):
    dense, bags = draw_request(2)
    save_batch(path.with_name("batch"), dense, KeyedJagged.from_lists(bags))
    data = path.read_bytes()
    enlarge(path, "users", 14_000_000)
    shares = re.findall(r"loading: +(\d+)% of 267 MiB\n", command("--seconds", "0").stderr)
    assert [shares[0], shares[-1]] == ["0", "100"]
    assert 2 < len(shares) < 12
    path.write_bytes(data)
    enlarge(path, "users", 2**38)
    assert "too large, above all tensor 'users'" in command().stderr
    save_batch(path.with_name("batch"), dense, KeyedJagged.from_lists(bags).permute([0, 1]))
    assert "lacks the key 'history'" in command().stderr


def test_the_command_names_what_is_wrong(command, path):
    save(
        path, **draw_parts(0) | {"features": {"history": "items", "a": "users", "\x1b[2J": "users"}}
    )
    batch = path.with_name("batch")
    save_batch(batch, np.ones((1, DENSE)), KeyedJagged.from_lists({"history": [[1]], "a": [[2]]}))
    results = {
        "lacks the key '\\x1b[2J'": command(),
        "not saved as a batch": command(model=batch, batch=path),
        "not saved as a model": command(model=batch),
        "No such file": command(model="absent"),
        "--streams takes 1 to 1024": command("--streams", "0"),
        "--tables takes copy, prefault or map": command("--tables"),
        "--seconds takes 0 to": command("--seconds=", "1"),
        "-s is not an option": command("-s", "2"),
        "one file too many": command("third"),
    }
    rewrite(batch, {"lengths": np.array([1, 2])})
    results["the 2 rows of ids"] = command()
    enlarge(batch, "ids", 2**39)
    results["too large, above all tensor 'ids'"] = command()
    for words, result in results.items():
        assert (result.returncode in (1, 2), result.stdout) == (True, "")
        assert words in result.stderr
