"""Without arguments, measures every family in every pass, and writes the performance page.

With a family or any option that picks cases, prints tables, and stores and writes nothing.
"""

import argparse
import secrets
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bench import markdown, page, runner
from bench.machine import ROOT
from bench.plan import PASSES, PEER_CAPS, Plan
from bench.records import record_path

RECORDS = ROOT / "build" / "bench"


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument
    add("families", nargs="*", metavar="FAMILY", help=", ".join(runner.FAMILIES))
    add("--threads", type=int, nargs="+", help="2 and then 1 by default")
    add("--only", default="", help="run the cases whose table and label hold this text")
    add("--isa", choices=PEER_CAPS, help="cap Bevel and the peers")
    add("--fresh", action="store_true", help="draw the cases: odd sizes and tiny batches")
    add("--seed", type=int, help="of the drawn cases; a new one by default")
    add("--rounds", type=int, help="time each case so many times at most")
    add("--against", type=Path, help="race only the bevel package in this folder, another build")
    add("--record", nargs="*", choices=PASSES, help="store these passes or all, and render")
    add("--render", action="store_true", help="only write the page, from what is stored")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - set(runner.FAMILIES):
        parser.error(f"no family is called {min(unknown)}: choose from {runner.FAMILIES}")
    if min(arguments.threads or [1]) < 1 or (arguments.rounds is not None and arguments.rounds < 1):
        parser.error("--threads and --rounds must be at least 1")
    picks = any(
        getattr(arguments, name)
        for name in ("threads", "only", "isa", "fresh", "rounds", "against")
    )
    if picks and (arguments.record is not None or arguments.render):
        parser.error("--record and --render take whole passes, so only --seed goes with them")
    if not (picks or arguments.families or arguments.record):
        arguments.record = []
    if arguments.record is None and arguments.seed is not None:
        arguments.fresh = True
    if arguments.seed is None:
        arguments.seed = secrets.randbelow(10**6)
    return arguments


def _record(names: Sequence[str], passes: Sequence[str], scratch: Path, seed: int) -> bool:
    plans = {
        "listed": Plan(scratch),
        "serial": Plan(scratch, threads=1, sampled=True),
        "fresh": Plan(scratch, seed=seed),
        "avx2": Plan(scratch, isa="avx2", sampled=True),
    }
    RECORDS.mkdir(parents=True, exist_ok=True)
    took, all_right, first_start = {}, True, time.perf_counter()
    for key in passes:
        for name in (name for name in names if key in runner.load_family(name).passes):
            start = time.perf_counter()
            is_right = runner.run(name, plans[key], record_path(RECORDS, name, key))
            took[name, key] = f"{time.perf_counter() - start:.0f} s" + ", FAILED" * (not is_right)
            minutes = (time.perf_counter() - first_start) / 60
            print(f"\n{name}, {key}: {took[name, key]}; {minutes:.1f} min so far", flush=True)
            all_right &= is_right
    lines = ([name, *(took.get((name, key), "-") for key in passes)] for name in names)
    print("\n" + markdown.grid(["Family", *passes], lines))
    return all_right


def _render() -> None:
    families = {name: runner.load_family(name) for name in runner.FAMILIES}
    try:
        page.write(page.load(families, RECORDS), ROOT, RECORDS)
    except ValueError as error:
        sys.exit(f"The page was not written: {error}")
    print(f"\nWrote docs/performance.md, the README's figures and {RECORDS / page.REPORT}.")


def main() -> None:
    arguments = _parse()
    if arguments.render:
        return _render()
    names = arguments.families or runner.FAMILIES
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.record is not None:
            passes = arguments.record or list(PASSES)
            all_right = _record(names, passes, Path(scratch), arguments.seed)
            _render()
            sys.exit(not all_right)
        seed = arguments.seed if arguments.fresh else None
        plan = Plan(Path(scratch), 2, arguments.isa, seed, False, arguments.only, arguments.rounds)
        plans = [
            replace(plan, threads=threads, against=arguments.against)
            for threads in arguments.threads or [2, 1]
        ]
        outcomes = [runner.run(name, plan) for name in names for plan in plans]
        sys.exit(not all(outcomes))


if __name__ == "__main__":
    main()
