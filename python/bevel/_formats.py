"""What keeps the things that users save readable."""

import sys


def printable(text: str) -> str:
    """Text from a file, with what a terminal would obey escaped."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def check_format(saved: int, latest: int, what: str) -> None:
    if saved not in range(1, latest + 1):
        raise ValueError(f"this {what} was saved in format {saved!r}: load it with a later Bevel")


def publish(module: str, *others: object) -> None:
    """Make pickles name ``module`` for its ``__all__``, so that they outlive the private ones."""
    names = vars(sys.modules[module])
    for member in (*map(names.get, names["__all__"]), *others):
        member.__module__ = module
