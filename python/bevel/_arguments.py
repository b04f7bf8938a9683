"""Checks of plain arguments."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


def choose(name: str, given: object, choices: Sequence[object]) -> int:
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


def sizes_of(shape: Any) -> tuple[int, ...]:
    sizes = integers("shape", shape)
    if sizes and min(sizes) < 0:
        raise ValueError(f"shape is {shape!r}, expected no negative size")
    return sizes


def expect_dicts(**arguments: object) -> None:
    for name, given in arguments.items():
        if not isinstance(given, Mapping):
            raise TypeError(f"{name} is a {type(given).__name__}, expected a dict")


def by_name(given: Any, names: Mapping[str, Any], what: str, usual: Any) -> dict[str, Any]:
    """One setting for all, or a dict with some of their own."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(names, given)
    if unknown := [name for name in given if name not in names]:
        raise ValueError(f"{what} names {unknown}, expected some of {list(names)}")
    return {name: given.get(name, usual) for name in names}


def signed_seed(seed: int) -> int:
    """The int64 with the bits of a seed from -2**63 to 2**64 - 1."""
    if not -(2**63) <= operator.index(seed) < 2**64:
        raise ValueError(f"seed is {seed}, expected -2**63 to 2**64 - 1")
    return (int(seed) + 2**63) % 2**64 - 2**63
