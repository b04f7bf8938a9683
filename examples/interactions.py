"""Read who bought what from a CSV or Parquet table, for train_recommender.py.

On its own it shows what it reads:

python examples/interactions.py purchases.csv --user household_id --item product_id
"""

import argparse
import io
import json
import lzma
import re
import sys
import zipfile
import zlib
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pandas as pd
from fsspec.implementations.local import LocalFileSystem
from numpy.typing import NDArray

import bevel

Ids = NDArray[np.int64]

OFFLINE: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
}
HEADER_WITHIN = 100  # rows
# Also as a float column prints one, and as R shortens a round one.
WHOLE = re.compile(r"[+-]?\d+([.,]0+)?|\d(\.\d\d?)?e\+\d\d", re.ASCII)
GROUPED = re.compile(r"[+-]?\d{1,3}([.,' \xa0\u202f]\d{3})+([.,]\d+)?")
ROUNDED = re.compile(r"[+-]?\d([.,]\d+)?[eE]\+\d+")
MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n"}

UNREADABLE = (
    *(OSError, ValueError, LookupError, NotImplementedError, ImportError, duckdb.Error),
    *(EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error),
)


class Dialect(NamedTuple):
    """Of a CSV. DuckDB finds the delimiter and the quote where they are None."""

    encoding: str | None = None
    delimiter: str | None = None
    quote: str | None = None
    skip: int | None = None
    """Lines at the top that are no part of the table."""


class Interactions(NamedTuple):
    users: Ids
    items: Ids
    skipped: int
    """Rows without a user or an item."""


def _plain(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_\ufeff]+", " ", str(name)).strip(' "').casefold()


def _position(header: list[Any], column: str) -> int:
    if column.isdecimal():
        if not 1 <= int(column) <= len(header):
            raise ValueError(f"it has no column {column}: they count from 1 to {len(header)}")
        return int(column) - 1
    found = [i for i, given in enumerate(header) if _plain(given) == _plain(column)]
    if len(found) != 1:
        raise ValueError(f"it has {len(found) or 'no'} columns called {column!r}, among {header}")
    return found[0]


def _read_cells(data: bytes, dialect: Dialect) -> Any:
    """All the fields as text, indexed by each row's line. Those that a row lacks are null."""
    text = data.decode(dialect.encoding or json.detect_encoding(data), "replace")
    lines = io.StringIO(text.removeprefix("\ufeff"), newline=None).read().split("\n")
    # DuckDB passes over empty lines without a trace, so they are counted here.
    numbers = [n for n, line in enumerate(lines, 1) if line.strip() and n > (dialect.skip or 0)]
    if not numbers:
        raise ValueError("it is empty")
    end = "\n" if dialect.delimiter == " " else " \n"  # or it would not count an empty last field
    with duckdb.connect(config=OFFLINE) as connection:
        table = connection.read_csv(
            io.BytesIO("".join(lines[n - 1] + end for n in numbers).encode()),
            all_varchar=True,
            delimiter=dialect.delimiter,
            quotechar=dialect.quote,
            sample_size=-1,
            # Left to guess these, it would drop rows as a header or as comments.
            header=False,
            comment="",
            # Only a missing field is null. Padding cannot follow quoted line breaks in parallel.
            null_padding=True,
            na_values=["\0"],
            parallel=False,
        ).df()
    table = table.astype("str")
    spans: Any = 1 + sum(table[column].str.count("\n").fillna(0).astype(int) for column in table)
    if spans.sum() != len(numbers):
        raise ValueError("some lines are in no row: give --delimiter and --quote")
    table.index = np.array(numbers)[spans.cumsum() - spans]
    if dialect.quote is None:
        _check_quotes(table[spans.to_numpy() > 1])
    return table.apply(lambda column: column.str.strip())


def _check_quotes(table: Any) -> None:
    """In a file without quoting, two stray quotes would make the rows between them one field."""
    for line, *row in table.itertuples():
        for separator in ",;\t|":
            parts = separator.join(field for field in row if isinstance(field, str)).split("\n")
            if len({part.count(separator) for part in parts}) == 1:
                raise ValueError(
                    f"lines {line} to {line + len(parts) - 1} may be one row with a quoted field, "
                    "or a row each: give --quote '\"' for the first, or --quote '' for the second"
                )


def _without_header(table: Any, names: list[str]) -> tuple[Any, list[Any]]:
    """The rows below the first one that has those names, and that row."""
    for line, *row in table.head(HEADER_WITHIN).itertuples():
        header = [field for field in row if isinstance(field, str)]
        if set(map(_plain, names)) <= set(map(_plain, header)):
            if line > table.index[0]:
                print(f"the header is line {line}: what is above it is not read", file=sys.stderr)
            below = table[table.index > line]
            is_repeat = (below.iloc[:, : len(header)] == header).all(axis=1)  # in joined files
            return below[~is_repeat], header
    first = repr(table.iloc[0].dropna().tolist())[:200]
    raise ValueError(
        f"no line has the columns {names}, and the first has {first}: give --user and --item "
        "as names or as positions from 1, or --delimiter or --encoding"
    )


def _check_widths(table: Any, width: int) -> None:
    counts, extra = table.notna().sum(axis=1), table.iloc[:, width:]
    if (counts == width + 1).all() and (extra.fillna("") == "").all(axis=None):
        return  # a delimiter ends every row, but not the header
    for line, count in counts[counts != width].head(1).items():
        raise ValueError(
            f"line {line} has {count} fields, expected {width}: mend it, or give --delimiter"
        )


def _read_csv(data: bytes, columns: list[str], dialect: Dialect) -> Any:
    table = _read_cells(data, dialect)
    table = table[(table.fillna("") != "").any(axis=1)]
    if table.empty:
        raise ValueError("it is empty")
    if names := [column for column in columns if not column.isdecimal()]:
        table, header = _without_header(table, names)
    else:
        header = table.iloc[0].dropna().tolist()
    _check_widths(table, len(header))
    if not names and dialect.skip is None:
        for column in table:
            is_number = table[column].str.fullmatch(r"[\s\d.,+-]*")
            if len(table) > 1 and not is_number.iloc[0] and is_number.iloc[1:].all():
                raise ValueError(
                    f"line {table.index[0]} looks like a header: give the columns by name, or "
                    f"--skip {table.index[0]} to leave it out, or --skip 0 to read it"
                )
    return _select(table, header, columns, "line")


def _read_parquet(source: Path | io.BytesIO, columns: list[str]) -> Any:
    table = pd.read_parquet(source, dtype_backend="pyarrow")
    table = table.reset_index(drop=not any(table.index.names), allow_duplicates=True)
    table.index += 1
    return _select(table, list(table.columns), columns, "row")


def _select(table: Any, header: list[Any], columns: list[str], unit: str) -> Any:
    positions = [_position(header, column) for column in columns]
    if len(set(positions)) < len(positions):
        raise ValueError("--user and --item name the same column")
    labels = [f"column {name}" if name.isdecimal() else name for name in columns]
    return table.iloc[:, positions].set_axis(labels, axis="columns").rename_axis(unit)


def raw_id(value: object, float_digits: int = 53) -> int | None:
    """What a model is given for an id: a whole number itself, and for text a hash of it."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    text = text.strip()
    if text.casefold() in MISSING:
        return None
    if GROUPED.fullmatch(text):
        raise ValueError("which may or may not have thousands separators: save ids as plain digits")
    if (
        abs(value) >= 2**float_digits
        if isinstance(value, float)
        else ROUNDED.fullmatch(text) and not WHOLE.fullmatch(text)
    ):
        raise ValueError("which has probably lost digits: save ids as text or as integers")
    if (
        WHOLE.fullmatch(text)
        and -(2**63) <= (number := int(Decimal(text.replace(",", ".")))) < 2**64
    ):
        return bevel.live.raw_id(number)
    if "\ufffd" in text:
        raise ValueError("which is not UTF-8: give --encoding, as in cp1252")
    return bevel.live.raw_id(text)


def _raw_ids(column: Any) -> tuple[Ids, NDArray[np.bool_]]:
    """Each row's, and whether it has one."""
    codes, values = pd.factorize(column)
    stored = getattr(values.dtype, "numpy_dtype", values.dtype)
    float_digits = np.finfo(stored).nmant + 1 if stored.kind == "f" else 53
    ids: list[int | None] = []
    spellings: dict[int | None, str] = {}
    for code, value in enumerate(values.tolist()):
        try:
            ids.append(number := raw_id(value, float_digits))
            text = str(value).strip()
            other = spellings.setdefault(number, text)
            if other != text and any(re.match(r"0\d", spelling) for spelling in (text, other)):
                raise ValueError(f"but {other!r} is there too: are they one id or two?")
        except ValueError as error:
            place = f"{column.index.name} {column.index[np.argmax(codes == code)]}"
            raise ValueError(f"in {place}, {column.name} is {value!r}, {error}") from None
    ids.append(None)  # for the code -1, of a null
    present = np.array([number is not None for number in ids])
    return np.array([number or 0 for number in ids], np.int64)[codes], present[codes]


def read(path: Path, user: str, item: str, **dialect: Any) -> Interactions:
    """The columns are names, or positions from 1. Keywords are the fields of ``Dialect``."""
    if path.is_dir():  # of parts, as Spark writes them
        table = _read_parquet(path, [user, item])
    else:
        with LocalFileSystem().open(str(path.absolute()), compression="infer") as file:
            data = file.read()
        if data.startswith(b"PAR1"):
            table = _read_parquet(io.BytesIO(data), [user, item])
        else:
            table = _read_csv(data, [user, item], Dialect(**dialect))
    (users, has_user), (items, has_item) = (_raw_ids(table[name]) for name in table)
    whole = has_user & has_item
    return Interactions(users[whole], items[whole], int((~whole).sum()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help="CSV, which may be compressed, or Parquet")
    words = "by its name, or its position from 1"
    parser.add_argument("--user", default="user_id", help=f"the column of users, {words}")
    parser.add_argument("--item", default="item_id", help=f"the column of items, {words}")
    group = parser.add_argument_group("for a CSV that needs them")
    group.add_argument("--encoding", help="such as cp1252")
    group.add_argument("--delimiter", help="such as ' ' or '::'")
    group.add_argument("--quote", help="the character around quoted fields, or '' for none")
    group.add_argument("--skip", type=int, help="how many lines at the top to leave out")


def read_or_exit(arguments: argparse.Namespace) -> Interactions:
    dialect = {name: getattr(arguments, name, None) for name in Dialect._fields}
    try:
        found = read(arguments.table, arguments.user, arguments.item, **dialect)
    except UNREADABLE as error:
        sys.exit(f"cannot read {arguments.table}: {str(error).strip()}")
    print(
        f"{len(found.users):,} interactions of {len(np.unique(found.users)):,} users "
        f"with {len(np.unique(found.items)):,} items"
    )
    if found.skipped:
        print(f"skipped {found.skipped:,} rows without a user or an item", file=sys.stderr)
    return found


if __name__ == "__main__":
    command = argparse.ArgumentParser(description="Print the raw ids of a table's interactions.")
    add_arguments(command)
    np.savetxt(sys.stdout, np.column_stack(read_or_exit(command.parse_args())[:2]), "%d")
