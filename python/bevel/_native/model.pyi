from bevel._arrays import Array, Handle
from bevel._native.embedding import BatchParts, TableParts
from bevel._regions import Options

# With the model come its keys, its dense features, its outputs, and whether it is weighted.
def model_open(
    path: bytes, tables: int, on_bad_id: int, memory: Options | None, /
) -> tuple[Handle, tuple[tuple[str, ...], int, int, bool | None]]: ...
def model_score(
    model: Handle, dense: Array, keys: tuple[str, ...], batch: BatchParts, out: Array | None, /
) -> tuple[Array, int]: ...
def request_save(
    path: bytes, dense: Array, keys: tuple[str, ...], batch: BatchParts, /
) -> None: ...

# The tuples have the fields of bevel_model_feature and bevel_id_map, or a weight and a bias.
def model_save(
    path: bytes,
    tables: tuple[TableParts, ...],
    features: tuple[tuple[str, str, int], ...],
    maps: tuple[tuple[str, Array, Array | None, int], ...],
    bottom: tuple[tuple[Array, Array | None], ...],
    cross: tuple[tuple[Array, Array | None], ...],
    top: tuple[tuple[Array, Array | None], ...],
    interaction: int,
    weighted: bool | None,
    /,
) -> None: ...
