"""The examples' reader of users' tables."""

import gzip
import lzma
import runpy
from argparse import Namespace

import numpy as np
import pandas as pd
import pytest


@pytest.fixture(scope="module")
def example(root):
    return runpy.run_path(str(root / "examples/interactions.py"))


@pytest.fixture
def read(example, tmp_path):
    def run(content, name="table.csv", columns=("user_id", "item_id"), **dialect):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        found = example["read"](tmp_path / name, *columns, **dialect)
        return found.users.tolist(), found.items.tolist(), found.skipped

    return run


def test_tables_as_people_save_them(read):
    large = 2**53 + 1
    plain, expected = f"user_id,item_id\n7,100000\n8,\n9,{large}\n", ([7, 9], [100000, large], 1)
    frame = pd.DataFrame({"user_id": [7.0, 8, 9], "item_id": pd.array([100000, None, large])})
    for content in [
        plain,
        plain.encode("utf-16"),
        "\ufeff" + plain.replace("\n", "\r\n", 2).replace(",", "\t"),
        f"user_id,item_id\n7,100000,\n8,,\n9,{large},\n",
        f'Sales, May\n\nnote; Item ID ;"User ID"\n"a;\nb";1e+05;7,0\n;;\n;N/A;8\n; {large} ;9\n',
        f"user_id,item_id,shop\n7,100000,caf\xe9\nuser_id,item_id,shop\n8,,\n9,{large},".encode(
            "cp1252"
        ),
        frame.to_parquet(),
        frame.set_index("user_id").to_parquet(),
        frame.astype({"item_id": "string"}).astype("category").to_parquet(),
    ]:
        assert read(content) == expected
    assert read(gzip.compress(plain.encode()), "table.csv.gz") == expected
    assert read(lzma.compress(plain.encode()), "table.csv.xz") == expected
    assert read(plain.encode("utf-16-le"), encoding="utf-16-le") == expected
    users, items, _ = read("user_id,item_id\nann,tea\nbob,tea\n ann ,1\n#1,1\n")
    assert users[0] == users[2] != users[1] != users[3]
    assert items[0] == items[1] != items[2]


def test_stray_quotes_swallow_no_rows(read):
    rows = 'user_id\titem_id\tnote\n1\t5\t"Best\n2\t6\tfine\n3\t7\tfits 12"{}\n4\t8\tok\n'
    every_row = [1, 2, 3, 4], [5, 6, 7, 8], 0
    assert read(rows.format(" pans")) == every_row
    with pytest.raises(ValueError, match=r"lines 2 to 4 may be .* --quote"):
        read(rows.format(""))
    assert read(rows.format(""), quote="") == every_row
    assert read(rows.format(""), quote='"') == ([1, 4], [5, 8], 0)


def test_columns_by_position(read):
    expected, columns = ([2, 1], [1, 5], 0), ("2", "1")
    assert read("1\t2\t9\n5\t1\t9\n", columns=columns) == expected
    for delimiter in " ", "::":
        content = "1,2,9\n5,1,9\n".replace(",", delimiter)
        assert read(content, columns=columns, delimiter=delimiter) == expected
    assert read("item,user\n1,2\n5,1\n", columns=columns, skip=1) == expected
    assert read("item,user\n1,2\n5,1\n", columns=("user", "1")) == expected
    for content, given, words in [
        ("item,user\n1,2\n5,1\n", columns, "line 1 looks like a header"),
        ("1,2,9\n5,1\n", columns, "line 2 has 2 fields, expected 3"),
        ("5,1\n1,2,9\n1,2,9\n", columns, "line 2 has 3 fields, expected 2"),
        ("1,2\n", ("0", "1"), "count from 1 to 2"),
        ("a,b\n1,2\n", ("a", "1"), "the same column"),
    ]:
        with pytest.raises(ValueError, match=words):
            read(content, columns=given)


def test_names_are_taken_literally(read):
    read("user_id,item_id\n8,9\n", "a1.csv")
    for name in "a*.csv", "a[1].csv", "it's; --.csv":
        assert read("x'); --,*\n1,2\n", name, ("x'); --", "*")) == ([1], [2], 0)


def test_folders_are_read_and_damage_is_reported(example, tmp_path):
    pd.DataFrame({"u": [1, 2], "i": [3, 4]}).to_parquet(tmp_path / "parts", partition_cols=["u"])
    found = example["read"](tmp_path / "parts", "u", "i")
    assert (found.users.tolist(), found.items.tolist()) == ([1, 2], [3, 4])
    for name in "table.csv.gz", "table.zip", "table.csv.xz", "table.csv":
        (tmp_path / name).write_bytes(gzip.compress(b"")[:10] + b"\xff" * 20)
        with pytest.raises(SystemExit, match="cannot read"):
            example["read_or_exit"](Namespace(table=tmp_path / name, user="u", item="i"))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("user,item\n1,2\n", r"no line has the columns .* the first has \['user', 'item'\]"),
        ("user_id,item_id,item_id\n1,2,3\n", "2 columns called 'item_id'"),
        ("user_id,item_id\n1,2\n1,3.16252E+10\n", "line 3, item_id .* lost digits"),
        ("user_id;item_id\n1.000;2\n", "line 2, user_id .* thousands separators"),
        ("user_id,item_id\n1,234,5\n", "line 2 has 3 fields, expected 2"),
        ("user_id,item_id,note\n1,2,\n1,234,5,\n", "line 3 has 4 fields, expected 3"),
        ('user_id,n,item_id,m\n\n1,"a\nb",2,3\n2,11,3\n', "line 5 has 3 fields, expected 4"),
        ("user_id,item_id\n007,1\n7,1\n", "one id or two"),
        (b"user_id,item_id\n1,caf\xe9\n", "line 2, item_id .* --encoding"),
        (pd.DataFrame({"user_id": [1], "item_id": [2.0**60]}).to_parquet(), "lost digits"),
        (
            pd.DataFrame({"user_id": [1], "item_id": np.float32([2**24])}).to_parquet(),
            "row 1, item_id .* lost digits",
        ),
    ],
    ids=range(11),
)
def test_ambiguous_tables_are_refused(read, content, words):
    with pytest.raises(ValueError, match=words):
        read(content)
