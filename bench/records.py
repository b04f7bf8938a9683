"""The results of one family in one pass, as they are stored."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from bench.tables import Row, Table


@dataclass
class Record:
    processor: str
    memory: str
    tier: str
    versions: dict[str, str]
    seed: int | None = None
    rows: list[Row] = field(default_factory=list)
    finished: bool = False
    seconds: float = 0

    def rows_of(self, table: Table) -> list[Row]:
        return [row for row in self.rows if row.table == table.title]

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(self), indent=1))
        partial.replace(path)

    @staticmethod
    def load(path: Path) -> "Record":
        fields = json.loads(path.read_text())
        return Record(**fields | {"rows": [Row(**row) for row in fields["rows"]]})


def record_path(folder: Path, family: str, pass_name: str) -> Path:
    return folder / f"{family}.{pass_name}.json"
