from bevel._arrays import Array, Handle
from bevel._regions import Extent, Options

# The flag says that it is mapped.
# Each tensor is a name, a shape, a type and an offset in the region.
def file_open(
    path: bytes, mode: int, options: Options, verify: int, /
) -> tuple[
    Handle, Extent, bool, list[tuple[str, tuple[int, ...], str, int]], list[tuple[str, str]]
]: ...
def file_verify(file: Handle, name: str, /) -> None: ...
def file_save(
    path: bytes,
    names: tuple[str, ...],
    arrays: tuple[Array, ...],
    keys: tuple[str, ...],
    values: tuple[str, ...],
    replace: bool,
    /,
) -> None: ...
