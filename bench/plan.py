"""A pass over the benchmark: its threads, its tier, and which cases it takes."""

import math
import pickle
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from bench.harness import Contender, OtherBuild, Race
from bench.tables import Row, Table

Case = TypeVar("Case")  # ``str`` gives its label, and it may have a ``group``

PASSES = {
    "listed": "Two threads",
    "serial": "One thread",
    "fresh": "Fresh shapes",
    "avx2": "AVX2 only",
}

# What caps the peers like Bevel. OpenVINO ignores oneDNN's switch.
PEER_CAPS = {
    "avx2": {
        "ATEN_CPU_CAPABILITY": "avx2",
        "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
        "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
        "ONEDNN_MAX_CPU_ISA": "AVX2",
        "OV_CPU_MAX_ISA": "AVX2",
    },
    "avx512_bf16": {  # everything but AMX
        "ONEDNN_MAX_CPU_ISA": "AVX512_CORE_BF16",
        "OV_CPU_MAX_ISA": "AVX512_CORE_BF16",
    },
}
OTHER_BUILD = "the other build"
_UNCAPPED = ("ONNX Runtime", "ORT")  # it has no such switch


class Dice(random.Random):
    def size(self, low: int, high: int) -> int:
        """Each doubling is as likely as any other, so small sizes are common."""
        return int(math.exp(self.uniform(math.log(low), math.log(high + 1))))

    def odd(self, low: int, high: int) -> int:
        return self.size(low, high) | 1


def _words(text: str) -> str:
    return " ".join(re.sub("[,:]", "", text).lower().split())


@dataclass(frozen=True)
class Plan:
    scratch: Path  # for files that the passes of one run share
    threads: int = 2
    isa: str | None = None
    seed: int | None = None  # of drawn cases, which then replace the listed ones
    sampled: bool = False
    only: str = ""
    rounds: int | None = None  # in place of each race's own
    against: Path | None = None  # the folder of another build, which is then the only peer

    def __str__(self) -> str:
        words = [f"{self.threads} thread{'s' * (self.threads > 1)}"]
        words += [f"capped at {self.isa}"] * bool(self.isa)
        return ", ".join(words + [f"seed {self.seed}"] * (self.seed is not None))

    def cases(
        self,
        table: Table,
        listed: Sequence[Case],
        draw: Callable[[Dice], Iterable[Case]] = lambda _: (),
        sample: Sequence[Case] | None = None,
    ) -> list[Case]:
        """Those of this pass. The default ``sample`` is every third listed case."""
        cases: Iterable[Case] = listed
        if self.seed is not None:
            cases = dict.fromkeys(draw(Dice(f"{self.seed} {table.title}")))
        elif self.sampled:
            cases = listed[::3] if sample is None else sample
        return [
            case
            for case in cases
            if _words(self.only) in _words(f"{table.title} {getattr(case, 'group', '')} {case}")
        ]

    def wants(self, table: Table) -> bool:
        """For a table that is measured in one piece, and only beside all the listed cases."""
        return bool(self.cases(table, [""], sample=[]))

    def race(self, contenders: Mapping[str, Contender], rounds: int = 9, **options: Any) -> Race:
        fair = {
            name: contender
            for name, contender in contenders.items()
            if not (self.isa == "avx2" and name.startswith(_UNCAPPED))
        }
        if self.against:
            other = OtherBuild(self.against.resolve(), pickle.dumps(contenders["Bevel"]))
            fair = {"Bevel": contenders["Bevel"], OTHER_BUILD: other}
        rounds = self.rounds or (min(rounds, 7) if self.sampled else rounds)
        return Race(fair, self.threads, rounds, **options)


@dataclass(frozen=True)
class Family:
    title: str
    about: str  # Markdown
    tables: Sequence[Table]
    run: Callable[[Plan], Iterator[Row]]
    packages: Sequence[str] = ()  # whose versions the page gives
    preload: Sequence[str] = ("torch",)  # modules to import once for all its contenders
    passes: Sequence[str] = tuple(PASSES)
