"""Checks of plain arguments."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np


def choose(name: str, given: str | None, choices: Sequence[str | None]) -> int:
    """The C constant for a word."""
    if given not in choices:
        raise ValueError(f"{name} is {given!r}, expected one of {', '.join(map(repr, choices))}")
    return choices.index(given)


def integers(name: str, given: Any) -> tuple[int, ...]:
    """One integer or several, as a tuple."""
    try:
        return tuple(map(operator.index, given if np.iterable(given) else [given]))
    except TypeError:
        raise TypeError(f"{name} is {given!r}, expected an integer or several") from None


def signed_seed(seed: int) -> int:
    """The int64 with the bits of a seed from -2**63 to 2**64 - 1."""
    if not -(2**63) <= operator.index(seed) < 2**64:
        raise ValueError(f"seed is {seed}, expected -2**63 to 2**64 - 1")
    return (int(seed) + 2**63) % 2**64 - 2**63
