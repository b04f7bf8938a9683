"""Deltas: a model that has applied them must equal one that is saved with their result."""

import hashlib
import os

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import bevel
from bevel import live
from bevel.embedding import Table, search
from bevel.live import DeltaWriter, raw_id, raw_ids, save_delta
from bevel.model import IdMap

DIM = 8
OPENINGS = [{}, {"tables": "prefault"}, {"tables": "map"}, {"shared": True}]


class Trainer:
    """Table "users" has an id map, and the ids of "items" are its rows."""

    def __init__(self, folder, dtype="int8", unknown=None, seed=0):
        self.folder, self.dtype, self.unknown = folder, dtype, unknown
        self.random = np.random.default_rng(seed)
        self.tables = {"users": self.normal(30, DIM), "items": self.normal(200, DIM)}
        self.users = {f"user {i}": i for i in range(30)}
        self.gone = []
        self.layers = [(self.normal(DIM, 2), None)], [(self.normal(1, DIM + 3), None)]
        self.path = self.save("model")

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def id_maps(self):
        return {"users": IdMap(list(self.users), list(self.users.values()), self.unknown)}

    def save(self, name):
        path, features = self.folder / name, {"user": "users", "seen": "items"}
        options = {"dtype": self.dtype, "id_maps": self.id_maps()}
        bevel.model.save(path, self.tables, features, *self.layers, **options)
        return path

    def train(self):
        """Changes and adds rows, and adds, moves, prunes, drops and brings back users."""
        for name, table in self.tables.items():
            rows = self.random.choice(len(table), self.random.integers(20), replace=False)
            table[rows] = self.normal(len(rows), DIM)
            self.tables[name] = np.concatenate([table, self.normal(self.random.integers(4), DIM)])
        count = len(self.tables["users"])
        moved, pruned, dropped = (list(self.users)[i] for i in self.random.permutation(20)[:3])
        self.users |= {moved: 0, pruned: -1, int(self.random.integers(2**63)) * 2: count - 1}
        self.users |= {name: 3 for name in self.gone[-2:-1]}
        del self.users[dropped]
        self.gone.append(dropped)

    def scores(self, model):
        """Of every id, and of some that are unknown."""
        users, count = [*self.users, *self.gone, "nobody"], len(self.tables["items"])
        seen = [list(range(i, count + 2, len(users))) for i in range(len(users))]
        batch = live.batch_of({"user": [[user] for user in users], "seen": seen})
        model.bad_ids = 0
        return np.append(model.score(np.ones((len(users), 2)), batch), model.bad_ids)

    def assert_serves(self, model, on_bad_id="skip"):
        fresh = bevel.Model(self.save("fresh"), on_bad_id=on_bad_id)
        assert_array_equal(self.scores(model), self.scores(fresh))
        for name, values in self.tables.items():
            arguments = np.eye(2, DIM), len(values), "cosine", [5]
            expected = search(Table(values, self.dtype), *arguments)
            assert_array_equal(model.search(name, *arguments), expected)


@pytest.fixture
def trainer(tmp_path):
    return Trainer(tmp_path)


def follow(trainer, model, on_bad_id="skip"):
    writer = DeltaWriter(trainer.path)
    for version in range(1, 6):
        trainer.train()
        writer.write(trainer.folder / f"delta{version}", trainer.tables, trainer.id_maps())
        model.apply(trainer.folder / f"delta{version}")
        assert model.version == writer.version == version
        trainer.assert_serves(model, on_bad_id)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int8", "int4", "int2"])
def test_deltas_of_every_row_type(tmp_path, dtype):
    trainer = Trainer(tmp_path, dtype, unknown=1)
    follow(trainer, bevel.Model(trainer.path, on_bad_id="skip"))


@pytest.mark.parametrize("on_bad_id", ["skip", "row0"])
@pytest.mark.parametrize("opening", OPENINGS)
def test_deltas_wherever_the_tables_lie(trainer, opening, on_bad_id):
    saved = trainer.path.read_bytes()
    follow(trainer, bevel.Model(trainer.path, on_bad_id=on_bad_id, **opening), on_bad_id)
    assert trainer.path.read_bytes() == saved


def test_a_delta_by_hand(trainer, tmp_path):
    model, values = bevel.Model(trainer.path), trainer.normal(3, DIM)
    request = np.ones((1, 2)), live.batch_of({"user": [["zoë"]], "seen": [[201]]})
    with pytest.raises(IndexError):
        model.score(*request)
    rows = {"items": ([201, 4, 200], values), "users": ([30], Table(values[:1], "int8"))}
    ids = {"users": IdMap(["zoë", 2**64 - 1], [30, -1])}
    save_delta(tmp_path / "1", trainer.path, rows, ids, forget={"users": ["user 3"]})
    model.apply(tmp_path / "1")
    os.remove(tmp_path / "1")

    trainer.tables["items"] = np.concatenate([trainer.tables["items"], values[[2, 0]]])
    trainer.tables["items"][4] = values[1]
    trainer.tables["users"] = np.concatenate([trainer.tables["users"], values[:1]])
    trainer.users |= {"zoë": 30, -1: -1}
    assert model.score(*request) == bevel.Model(trainer.save("fresh")).score(*request)
    with pytest.raises(IndexError, match="no such raw id"):
        model.score(request[0], live.batch_of({"user": [["user 3"]], "seen": [[]]}))
    with pytest.raises(IndexError, match="has 202 rows"):
        model.score(request[0], live.batch_of({"user": [[2**64 - 1]], "seen": [[202]]}))
    with pytest.raises(ValueError, match="no table 'shops'"):
        model.search("shops", values, 1)


def test_a_writer_writes_only_what_a_server_would_notice(trainer, tmp_path):
    writer, items = DeltaWriter(trainer.path), trainer.tables["items"]
    assert writer.write(tmp_path / "1", trainer.tables) == {"users": 0, "items": 0}
    items[[3, 150]] += 1
    middling = np.argsort(items[9])[3]
    items[9, middling] = np.nextafter(items[9, middling], 0)
    assert writer.write(tmp_path / "2", {"items": items}) == {"items": 2}
    assert writer.write(tmp_path / "3", {"items": Table(items, "int8")}) == {"items": 0}
    items[160] += 1
    shard = Table.wrap(items[100:], first_row=100)
    assert writer.write(tmp_path / "4", {"items": shard}) == {"items": 1}
    assert bevel.io.load(tmp_path / "4")[0]["bevel.delta.0.rows"].tolist() == [160]


def test_a_writer_resumes_and_survives_a_refusal(trainer, tmp_path):
    model, paths = bevel.Model(trainer.path, on_bad_id="skip"), []
    for name in "123":
        writer = DeltaWriter(trainer.path, paths)
        trainer.train()
        with pytest.raises(FileNotFoundError):
            writer.write(tmp_path / "missing" / name, trainer.tables, trainer.id_maps())
        paths.append(tmp_path / name)
        writer.write(paths[-1], trainer.tables, trainer.id_maps())
        model.apply(paths[-1])
    trainer.assert_serves(model)
    with pytest.raises(ValueError, match="out of order"):
        DeltaWriter(trainer.path, paths[1:])
    save_delta(paths[-1], paths[-2])
    with pytest.raises(ValueError, match="has been replaced"):
        writer.write(tmp_path / "4", trainer.tables)


def test_only_the_next_delta_of_this_model_is_applied(trainer, tmp_path):
    def delta(name, after):
        save_delta(tmp_path / name, tmp_path / after, {"items": ([1], trainer.normal(1, DIM))})
        return tmp_path / name

    model = bevel.Model(trainer.path, on_bad_id="skip")
    model.apply(delta("1", "model"))
    trainer.tables["items"][100, 0] += 1
    trainer.save("retrained")
    delta("other 1", "model")
    good = delta("2", "1").read_bytes()
    (tmp_path / "cut").write_bytes(good[:-1])
    (tmp_path / "flipped").write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
    arrays, metadata = bevel.io.load(tmp_path / "2")
    bevel.io.save(tmp_path / "later", arrays, metadata | {"bevel.delta": "2"})
    before = trainer.scores(model)
    for path, words in [
        (tmp_path / "1", "it is delta 1, and the model has applied 1, so it needs delta 2"),
        (delta("3", "2"), "it is delta 3, and the model has applied 1"),
        (delta("other 2", "other 1"), "follows another delta 1"),
        (delta("foreign", "retrained"), "for another model"),
        (trainer.path, "holds a model"),
        (tmp_path / "cut", "truncated"),
        (tmp_path / "flipped", "damaged"),
        (tmp_path / "later", "format 2: load it with a later Bevel"),
    ]:
        with pytest.raises(ValueError, match=words):
            model.apply(path)
        assert_array_equal(trainer.scores(model), before)
    model.apply(tmp_path / "2")
    assert model.version == 2
    with pytest.raises(ValueError, match="holds a delta"):
        bevel.Model(tmp_path / "2")


def test_models_without_checksums_are_told_apart(tmp_path):
    for seed in 0, 1:
        arrays, metadata = bevel.io.load(Trainer(tmp_path, seed=seed).path)
        safetensors.numpy.save_file(arrays, tmp_path / f"model{seed}", metadata)
    save_delta(tmp_path / "delta", tmp_path / "model0")
    bevel.Model(tmp_path / "model0", "map").apply(tmp_path / "delta")
    with pytest.raises(ValueError, match="for another model"):
        bevel.Model(tmp_path / "model1").apply(tmp_path / "delta")


ONE = np.ones((1, DIM))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"rows": {"shops": ([0], ONE)}}, ValueError, "no table 'shops'"),
        ({"rows": {"items": ([201], ONE)}}, IndexError, "has 201 but not 200"),
        ({"rows": {"items": ([-1], ONE)}}, IndexError, "rows has -1"),
        ({"rows": {"items": ([1, 1], ONE.repeat(2, 0))}}, ValueError, "has 1 twice"),
        ({"rows": {"items": ([1, 2], ONE)}}, ValueError, "one for each row"),
        ({"rows": {"items": ([1], ONE[:, 1:])}}, ValueError, "width 7, but the model's rows"),
        ({"rows": {"items": ([5], ONE * np.nan)}}, ValueError, "row 5 is not finite"),
        ({"rows": {"items": ([5], Table(ONE, "int4"))}}, ValueError, "differ in their type"),
        ({"rows": {"items": ONE}}, TypeError, r"not \(row numbers, values\)"),
        ({"id_maps": {"items": IdMap([9], [0])}}, ValueError, "no id map"),
        ({"id_maps": {"users": IdMap([9], [30])}}, ValueError, "row 30, but there are 30 rows"),
        ({"id_maps": {"users": IdMap([9], [-2])}}, ValueError, "has the row -2"),
        ({"id_maps": {"users": [9]}}, TypeError, "is not IdMap"),
        ({"id_maps": {"users": IdMap([9], [0])}, "forget": {"users": [9]}}, ValueError, "9 twice"),
    ],
)
def test_a_delta_that_could_not_apply_is_not_written(tmp_path, changes, error, words):
    trainer = Trainer(tmp_path, "float32")
    with pytest.raises(error, match=words):
        save_delta(tmp_path / "delta", trainer.path, **changes)
    assert not (tmp_path / "delta").exists()


def test_a_delta_and_a_model_do_not_replace_each_other(trainer, tmp_path):
    with pytest.raises(ValueError, match="saving a delta would destroy"):
        save_delta(trainer.path, trainer.path)
    save_delta(tmp_path / "delta", trainer.path)
    with pytest.raises(ValueError, match="saving a model would destroy"):
        trainer.save("delta")


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_forked_child_has_tables_of_its_own(trainer, tmp_path, opening):
    model = bevel.Model(trainer.path, on_bad_id="skip", **opening)
    save_delta(tmp_path / "1", trainer.path, {"items": ([1], ONE)})
    before = trainer.scores(model)
    if (child := os.fork()) == 0:
        try:
            model.apply(tmp_path / "1")
            os._exit(np.array_equal(trainer.scores(model), before))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_array_equal(trainer.scores(model), before)


# ---- Raw ids ----


def digest(data):
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little", signed=True)


def test_text_is_hashed_unless_it_spells_an_integer():
    random = np.random.default_rng(0)
    for data in (b"x" + random.bytes(size) for size in range(200)):
        assert raw_id(data) == digest(data)
    for text in "", "-", "zoë", "007", "-0", "+1", " 1", "1.0", str(2**64), str(-(2**63) - 1), "٣":
        assert raw_id(text) == digest(text.encode())
    for number in 0, 7, -1, -(2**63), 2**63 - 1:
        assert raw_id(str(number)) == raw_id(number) == raw_id(np.int64(number)) == number
    for number in 2**63, 2**64 - 1:
        assert raw_id(str(number)) == raw_id(number) == raw_id(np.uint64(number)) == number - 2**64


def test_lists_and_arrays_of_ids():
    assert raw_ids([2**64 - 2, -1, "a", b"a"]).tolist() == [-2, -1, digest(b"a"), digest(b"a")]
    assert raw_ids(np.array([[2**64 - 2]], np.uint64)).tolist() == [[-2]]
    assert raw_ids(np.array([["a", "12"]])).tolist() == [[digest(b"a"), 12]]
    assert raw_ids([]).dtype == np.int64
    for given in [1.0], [None], [True], np.ones(2), "abc":
        with pytest.raises(TypeError):
            raw_ids(given)
    with pytest.raises(OverflowError, match="give it as text"):
        raw_id(2**64)
