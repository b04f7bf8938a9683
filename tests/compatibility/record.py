"""Records additions to the interfaces, writes the reference pages, and saves a file of each format
that has none yet."""

import argparse
import json
import shutil
import sys

import interface
import reference
from formats import FORMATS, RESULTS, SAVED, results


def record_interfaces(afresh):
    present = {path: describe() for path, describe in interface.INTERFACES.items()}
    if not afresh:
        broken = [x for p in present for x in interface.breaks(interface.read(p), present[p])]
        if broken:
            sys.exit("\n".join(["Nothing is recorded, since these break callers:", *broken]))
    for path, description in present.items():
        interface.write(path, description)


def record_formats(afresh):
    for folder in (SAVED, RESULTS) if afresh else ():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
    for name, format in FORMATS.items():
        if not (record := RESULTS / f"{name}.json").exists():
            thing = format.make()
            format.save(thing, SAVED / name)
            lines = ",\n".join(map(json.dumps, results(name, thing)))
            record.write_text(f"[\n{lines}\n]\n")
            print(f"saved {name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--afresh", action="store_true", help="forget all that was promised")
    afresh = parser.parse_args().afresh
    record_interfaces(afresh)
    reference.write()
    record_formats(afresh)
