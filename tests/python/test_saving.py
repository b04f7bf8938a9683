"""A save keeps what it was not given, or is refused and changes nothing."""

import os
import signal
from contextlib import contextmanager

import numpy as np
import pytest
from small_model import normal, request, save_model, scores

import bevel
from bevel import embedding, io
from bevel.embedding import Table


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


@contextmanager
def refused(path, words, error=ValueError):
    before = path.read_bytes()
    with pytest.raises(error, match=words):
        yield
    assert path.read_bytes() == before
    assert os.listdir(path.parent) == [path.name]


def test_arrays_and_metadata_are_kept_unless_the_file_is_replaced(path):
    io.save(path, {"a": [1], "b": [2], "c": [3]}, {"x": "1", "y": "2"})
    io.save(path, {"d": [4], "b": [5.0, 6.0]}, {"y": "3"})
    arrays, metadata = io.load(path)
    assert [(name, a.tolist()) for name, a in arrays.items()] == [
        ("a", [1]),
        ("b", [5, 6]),
        ("c", [3]),
        ("d", [4]),
    ]
    assert metadata == {"x": "1", "y": "3"}
    io.save(path, {"a": [7]}, replace=True)
    assert io.load(path) == ({"a": 7}, {})


UPDATES = {
    "all": lambda path, tables: embedding.save(path, tables),
    "with metadata": lambda path, tables: embedding.save(path, tables, metadata=tables.metadata),
    "one": lambda path, tables: embedding.save(path, {"users": tables["users"]}),
    "as an array": lambda path, tables: io.save(path, {"users": tables["users"].rows}),
    "all, replacing": lambda path, tables: embedding.save(path, tables, replace=True),
}


@pytest.mark.parametrize("mode", ["auto", "copy_on_write"])
@pytest.mark.parametrize("update", UPDATES)
def test_a_row_of_a_model_is_updated(path, mode, update):
    users = normal(10, 8)
    users[1] = 3 * normal(8)
    save_model(
        expected := path.with_name("expected"), tables={"users": users, "items": normal(20, 8)}
    )
    save_model(path)
    before = scores(path)
    (link := path.with_name("link")).symlink_to(path)
    tables = embedding.load(link, mode)
    tables["users"].set_rows([1], users[1:2])
    UPDATES[update](link, tables)
    assert scores(path) == scores(expected) != before
    assert link.is_symlink()


def test_a_models_tables_take_the_model_to_another_file(path):
    save_model(path)
    tables = embedding.load(path)
    embedding.save(whole := path.with_name("whole"), tables)
    assert scores(whole) == scores(path)
    del tables["items"]
    embedding.save(part := path.with_name("part"), tables, metadata=tables.metadata)
    with pytest.raises(ValueError, match="the file holds tables"):
        bevel.Model(part)


def test_a_models_table_may_grow_and_change_its_type(path):
    save_model(path)
    grown = Table(normal(30, 8), "float16")
    embedding.save(path, {"users": grown})
    save_model(
        expected := path.with_name("expected"), tables={"users": grown, "items": normal(20, 8)}
    )
    assert scores(path) == scores(expected)


def test_an_update_that_would_break_a_model_is_refused(path):
    save_model(path, top=[(normal(1, 11), None)])
    shallow = embedding.load(path)
    save_model(path)
    for tables, words in [
        ({"users": Table(normal(10, 4))}, "must keep its width of 8"),
        ({"items": Table(normal(19, 8))}, "at least its 20 rows"),
        ({"users": Table(normal(10, 8), first_row=10)}, "its first_row of 0"),
        ({"top.0.bias": Table(normal(10, 8))}, "without a table 'top.0.bias'"),
        (shallow, "other parts would not fit"),
    ]:
        with refused(path, words):
            embedding.save(path, tables)
    with refused(path, "would not fit tensor 'users'"):
        io.save(path, {"users": normal(10, 8)})
    with refused(path, "would not fit the new metadata"):
        io.save(path, {}, {"bevel.model.top": "1"})


def test_other_tables_and_the_optimizer_are_kept(path):
    tables, optimizer = {"a": Table(normal(4, 4)), "b": Table(normal(5, 4))}, embedding.Adagrad(0.1)
    batch = bevel.jagged.KeyedJagged.from_lists({"a": [[1]], "b": [[2]]})
    embedding.Collection(tables, {"a": "a", "b": "b"}).step(batch, normal(1, 8), optimizer)
    embedding.save(path, tables, optimizer, {"note": "kept"})
    embedding.save(path, {"c": Table(normal(2, 3)), "b": Table(np.ones((5, 4)))})
    loaded = embedding.load(path)
    assert (list(loaded), loaded.metadata) == (["a", "b", "c"], {"note": "kept"})
    np.testing.assert_equal([loaded["a"].rows, loaded["b"].rows], [tables["a"].rows, 1])
    np.testing.assert_equal(loaded.optimizer.state, optimizer.state)
    with refused(path, "would not fit tensor 'a'"):
        embedding.save(path, {"a": Table(normal(9, 4))})
    embedding.save(path, {"a": Table(normal(9, 4))}, replace=True)
    loaded = embedding.load(path)
    assert (list(loaded), loaded.optimizer) == (["a"], None)


SAVES = {
    "plain arrays": lambda path: io.save(path, {"a": [1]}),
    "tables": lambda path: embedding.save(path, {"t": Table(normal(2, 2))}),
    "a model": save_model,
    "a batch": lambda path: bevel.model.save_batch(path, *request()),
}


@pytest.mark.parametrize(
    ("old", "new"),
    [(old, new) for new in ("a model", "a batch") for old in SAVES if old != new]
    + [("a batch", "tables")],
)
def test_one_kind_is_not_saved_over_another(path, old, new):
    SAVES[old](path)
    with refused(path, f"it holds {old}, which saving {new} would destroy"):
        SAVES[new](path)


def test_a_model_replaces_a_model_and_keeps_what_was_added(path):
    other = {
        "tables": {"t": normal(200, 8)},
        "features": {"user": "t", "item": "t"},
        "top": [(normal(1, 11), None)],
        "id_maps": None,
    }
    save_model(fresh := path.with_name("fresh"), **other)
    save_model(path)
    io.save(path, {"vocabulary": [7]}, {"owner": "ads"})
    save_model(path, **other)
    arrays, metadata = io.load(fresh)
    np.testing.assert_equal(
        io.load(path), (arrays | {"vocabulary": [7]}, metadata | {"owner": "ads"})
    )


def test_a_batch_replaces_a_batch(path):
    weighted = bevel.jagged.KeyedJagged(["a", "b", "c"], [1, 2, 3], [1, 1, 1], normal(3))
    bevel.model.save_batch(path, normal(1, 4), weighted)
    for each in path, path.with_name("fresh"):
        bevel.model.save_batch(each, *request())
    assert path.read_bytes() == path.with_name("fresh").read_bytes()


def test_only_a_whole_model_is_saved_over_a_damaged_one(path):
    save_model(path)
    expected, users = scores(path), embedding.load(path)["users"]
    path.write_bytes(path.read_bytes()[:-1])
    with refused(path, "cannot be read.*truncated"):
        embedding.save(path, {"users": users})
    save_model(path)
    assert scores(path) == expected
    path.write_text("notes that took a week")
    with refused(path, "it is text"):
        save_model(path)


def test_a_shard_is_saved_in_a_model_only_with_its_ids(path):
    first, second = Table(normal(10, 8)), Table(normal(20, 8), "int8", first_row=100)
    save_model(path, tables={"users": first, "items": normal(20, 8)})
    expected = scores(path)
    save_model(path, tables={"users": first, "items": second})
    assert scores(path) == expected
    with refused(path, "'items' is a shard that begins at row 100"):
        save_model(path, tables={"users": first, "items": second}, id_maps=None)
    first.is_shard = True
    with refused(path, "'users' is a shard"):
        save_model(path, tables={"users": first, "items": second})


def test_a_signal_stops_a_save_and_its_handler_may_call_bevel(path):
    io.save(path, {"a": [1]})

    def stop_once_the_draft_exists(*_):
        links = (os.path.realpath(entry) for entry in os.scandir("/proc/self/fd"))
        if not any(link.startswith(f"{path.parent}/") for link in links):
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            return
        bevel.set_num_threads(1)
        assert io.load(path).arrays == {"a": 1}
        raise KeyboardInterrupt

    handler = signal.signal(signal.SIGALRM, stop_once_the_draft_exists)
    try:
        with refused(path, None, KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.001)
            io.save(path, {"a": np.broadcast_to(np.arange(1024), (2**18, 1024))})
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
    assert io.load(path).arrays == {"a": 1}
