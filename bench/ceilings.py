"""What the machine allows, from `bevel bench`: loops of nothing but the tier's multiply-add, and a
plain read of 256 MiB. For int8 that is `vpdpbusd` with VNNI, and otherwise `vpmaddwd` with
`vpaddd`, whose sums are exact. Bevel's paired AVX2 kernel needs fewer instructions than that loop,
so it can pass 100%. A share "of ceiling" below uses a ceiling measured right after its case.
"""

from collections.abc import Iterator

from bench import machine
from bench.plan import Family, Plan
from bench.tables import Row, Table, figure

UNITS = {"int8": "GOP/s", "float32": "GFLOP/s", "memory": "GB/s"}
RATES = [figure(name, f"{name}, {unit}") for name, unit in UNITS.items()]
CEILINGS = Table("Ceilings", summary=RATES)


def run(plan: Plan) -> Iterator[Row]:
    rates = {name: machine.ceiling(name, plan.threads) / 1e9 for name in UNITS}
    yield Row(CEILINGS.title, str(plan), figures=rates)


FAMILY = Family("Ceilings", __doc__, [CEILINGS], run, passes=["listed", "serial", "avx2"])
