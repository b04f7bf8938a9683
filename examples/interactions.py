"""Read who bought what from a CSV or Parquet table, for train_recommender.py.

On its own it shows what it reads:

python examples/interactions.py purchases.csv --user household_id --item product_id
"""

import argparse
import codecs
import csv
import hashlib
import itertools
import lzma
import re
import sys
import tarfile
import warnings
import zipfile
import zlib
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Ids = NDArray[np.int64]

SEPARATORS = ",;\t|"
HEADER_WITHIN = 100  # lines
# Also as a float column prints one, and as R shortens a round one.
WHOLE = re.compile(r"[+-]?\d+([.,]0+)?|\d(\.\d\d?)?e\+\d\d", re.ASCII)
GROUPED = re.compile(r"[+-]?\d{1,3}([.,' \xa0\u202f]\d{3})+([.,]\d+)?")
ROUNDED = re.compile(r"[+-]?\d([.,]\d+)?[eE]\+\d+")
MISSING = {"", "-", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n"}

UNREADABLE = (
    *(OSError, ValueError, LookupError, NotImplementedError, ImportError, pd.errors.ParserWarning),
    *(EOFError, csv.Error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error),
)


class Interactions(NamedTuple):
    users: Ids
    items: Ids
    skipped: int
    """Rows without a user or an item."""


def _plain(name: object) -> str:
    """A column's name, whatever its case and spacing."""
    return re.sub(r"[\s_\ufeff]+", " ", str(name)).strip(' "').casefold()


def _position(header: list[Any], name: str) -> int:
    found = [i for i, given in enumerate(header) if _plain(given) == _plain(name)]
    if len(found) != 1:
        raise ValueError(f"it has {len(found) or 'no'} columns called {name!r}, among {header}")
    return found[0]


def _read_csv(path: Path, names: list[str], encoding: str) -> Any:
    """The named columns as text, indexed by row as a spreadsheet numbers them."""
    options = {
        "encoding": encoding,
        "encoding_errors": "surrogateescape",  # which matters only in the columns that are used
        "header": None,
        "dtype": object,
        "na_filter": False,
        "skip_blank_lines": False,
        "index_col": False,
    }
    head = pd.read_csv(
        path, sep="\x1f", quoting=csv.QUOTE_NONE, names=[0], nrows=HEADER_WITHIN, **options
    )[0].tolist()
    # The line that has both names is the header, and shows the separator too.
    for (above, line), separator in itertools.product(enumerate(head), SEPARATORS):
        header = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        if set(map(_plain, names)) <= set(map(_plain, header)):
            positions = [_position(header, name) for name in names]
            options |= {"sep": separator, "skiprows": above + 1, "skipinitialspace": True}
            break
    else:
        first = next((line for line in head if line.strip()), "")
        raise ValueError(
            f"no line has the columns {names}, and the first is {first[:200]!r}: "
            "give --user and --item, or --encoding"
        )
    with warnings.catch_warnings(action="error", category=pd.errors.ParserWarning):
        table = pd.read_csv(path, names=range(len(header) + 1), **options)
    table.index += above + 2
    for row in table.index[table[len(header)].str.strip() != ""][:1]:
        raise ValueError(f"row {row} has more fields than the header")
    table = table[positions].set_axis(names, axis="columns")
    return table[table[names[0]] != header[positions[0]]]  # the header again, in joined files


def _read_parquet(path: Path, names: list[str]) -> Any:
    table = pd.read_parquet(path, dtype_backend="pyarrow")
    table = table.reset_index(drop=not any(table.index.names), allow_duplicates=True)
    table.index += 1
    positions = [_position(list(table.columns), name) for name in names]
    return table.iloc[:, positions].set_axis(names, axis="columns")


def raw_id(value: object, float_digits: int = 53) -> int | None:
    """What a model is given for an id: a whole number itself, and for text a hash of it."""
    text = value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value)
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
        and -(2**63) <= (number := int(Decimal(text.replace(",", ".")))) < 2**63
    ):
        return number
    try:
        digest = hashlib.sha256(text.encode()).digest()
    except UnicodeEncodeError:
        raise ValueError("which is not UTF-8: give --encoding, as in cp1252") from None
    return int.from_bytes(digest[:8], "little", signed=True)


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
            row = column.index[np.argmax(codes == code)]
            raise ValueError(f"in row {row}, {column.name} is {value!r}, {error}") from None
    ids.append(None)  # for the code -1, of a null
    present = np.array([number is not None for number in ids])
    return np.array([number or 0 for number in ids], np.int64)[codes], present[codes]


def read(path: Path, user: str, item: str, encoding: str = "utf-8") -> Interactions:
    if _plain(user) == _plain(item):
        raise ValueError("--user and --item name the same column")
    is_parquet = path.is_dir()  # of parts, as Spark writes them
    if not is_parquet:
        with path.open("rb") as file:
            start = file.read(4)
        is_parquet = start == b"PAR1"
        if encoding == "utf-8" and start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            encoding = "utf-16"  # a spreadsheet's "Unicode text"
    names = [user, item]
    table = _read_parquet(path, names) if is_parquet else _read_csv(path, names, encoding)
    (users, has_user), (items, has_item) = (_raw_ids(table[name]) for name in names)
    whole = has_user & has_item
    return Interactions(users[whole], items[whole], int((has_user != has_item).sum()))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", type=Path, help="CSV, which may be compressed, or Parquet")
    parser.add_argument("--user", default="user_id", help="the column of users")
    parser.add_argument("--item", default="item_id", help="the column of items")
    parser.add_argument("--encoding", default="utf-8", help="of a CSV, such as utf-16 or cp1252")


def read_or_exit(arguments: argparse.Namespace) -> Interactions:
    try:
        found = read(arguments.table, arguments.user, arguments.item, arguments.encoding)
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
