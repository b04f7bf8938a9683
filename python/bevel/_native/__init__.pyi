# The types of the extension module, in one file for each of its sources.
# ruff: noqa: F403
from typing import Any

from bevel._native.deform import *
from bevel._native.embedding import *
from bevel._native.gpu import *
from bevel._native.io import *
from bevel._native.jagged import *
from bevel._native.memory import *
from bevel._native.model import *
from bevel._native.quantized import *
from bevel._native.quantized_conv import *
from bevel._native.quantized_operators import *
from bevel._native.random import *
from bevel._native.served import *

version: str

def info() -> dict[str, Any]: ...
def set_num_threads(threads: int, /) -> None: ...
def set_isa(isa: str | None, /) -> None: ...
def trim() -> None: ...
def check_array(array: object, name: str, /) -> None: ...
