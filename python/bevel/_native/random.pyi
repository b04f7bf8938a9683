from typing import SupportsIndex, TypeAlias

from bevel._arrays import Array, Device

class GeneratorState:
    seed: int
    offset: int
    def advance(self, increment: SupportsIndex, /) -> int:
        """Add a multiple of 4 to the offset, in one atomic step, and return the old offset."""
    def _get_state(self) -> bytearray: ...
    def _set_state(self, state: bytes, /) -> None: ...
    def _imitate(
        self, multiprocessors: int, threads: int, profile: int, device: Device, /
    ) -> None: ...

# Where the arrays start in the whole draw, and its size.
Part: TypeAlias = tuple[int, int] | None
# None takes that of `out`.
Shape: TypeAlias = tuple[int, ...] | None

def gpu_geometry(name: str, /) -> tuple[int, int]: ...
def random_uniform(
    generator: GeneratorState,
    part: Part,
    shape: Shape,
    dtype: str | None,
    out: Array | None,
    low: float,
    high: float,
    /,
) -> Array: ...
def random_normal(
    generator: GeneratorState,
    part: Part,
    shape: Shape,
    dtype: str | None,
    out: Array | None,
    mean: float,
    std: float,
    /,
) -> Array: ...
def random_integers(
    generator: GeneratorState,
    part: Part,
    shape: Shape,
    dtype: str | None,
    out: Array | None,
    lowest: int,
    highest: int,
    /,
) -> Array: ...
def random_bernoulli(
    generator: GeneratorState,
    part: Part,
    shape: Shape,
    dtype: str | None,
    out: Array | None,
    p: float | Array,
    /,
) -> Array: ...

# A mask of False gives the seed and the offset in its place.
def dropout(
    generator: GeneratorState,
    part: Part,
    width: int,
    x: Array,
    p: float,
    out: Array | None,
    mask: Array | bool | None,
    /,
) -> tuple[Array, Array]: ...
def dropout_backward(
    generator: GeneratorState | None,
    part: Part,
    width: int,
    grad_out: Array,
    p: float,
    out: Array | None,
    mask: Array | None,
    /,
) -> Array: ...
