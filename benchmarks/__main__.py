"""Measure the overhead of loopwright and its peers on identical work, and judge the bars.

Exits with 1 if a workload failed or gave a wrong result. A missed bar is only reported.
"""

import argparse
import json
import math
import os
import platform
import re
import sqlite3
import sys
import tempfile
import traceback
from contextlib import suppress
from datetime import date
from functools import partial
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from pathlib import Path
from time import monotonic
from typing import Any

from .bars import Bar, Results, judged, peer_bars, scaling_bars
from .child import ROOT, Child
from .compare import compare
from .page import write_docs, write_readme
from .peers import PEERS
from .scaling import scale
from .tables import bars_table, workload_table
from .work import COLUMNS

# Modules whose `measure` takes a scratch folder and returns bars.
PARTS = ["stored", "checkpoints", "waiting", "console", "serving", "workspace"]
WORKLOADS = [*COLUMNS, "scaling", *PARTS]


def machine() -> dict[str, Any]:
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return {
        "date": str(date.today()),
        "processor": processor,
        "cpus": os.cpu_count(),
        "system": platform.system(),
        "python": platform.python_version(),
        "sqlite": sqlite3.sqlite_version,
        "load": round(os.getloadavg()[0], 1),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--only", default=",".join(PEERS), help=f"of {', '.join(PEERS)}")
    parser.add_argument("--workload", default=",".join(WORKLOADS), help="default: %(default)s")
    parser.add_argument("--json", action="store_true", help="JSON on stdout, the tables on stderr")
    parser.add_argument("--write-docs", action="store_true", help="update the docs and the README")
    args = parser.parse_args()
    names, workloads = list(dict.fromkeys(args.only.split(","))), args.workload.split(",")
    if unknown := (set(names) - set(PEERS)) | (set(workloads) - set(WORKLOADS)):
        parser.error(f"unknown name: {', '.join(map(repr, sorted(unknown)))} (see --help)")
    if args.write_docs and set(names) != set(PEERS):
        parser.error("--write-docs needs every peer: leave out --only")
    try:
        packages = sorted({PEERS[name].package for name in names} - {""})
        versions = {package: version(package) for package in packages}
    except PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed. scripts/bench installs the peers")

    show = partial(print, end="\n\n", file=sys.stderr if args.json else sys.stdout, flush=True)
    results: Results = {}
    parts: dict[str, list[Bar]] = {}
    failed: list[str] = []
    report = {"machine": machine(), "versions": versions, "results": results}
    # Not in the system's temporary folder, which may be in RAM, where fsync is free.
    (ROOT / "build").mkdir(exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=ROOT / "build") as scratch,
        Child("-m", "benchmarks.echo") as provider,
    ):
        url = provider.ask()
        for workload in workloads:
            show(f"## {workload}")
            started = monotonic()
            if workload in PARTS:
                try:
                    parts[workload] = import_module(f"benchmarks.{workload}").measure(scratch)
                except Exception:  # the other workloads' minutes are not to be lost
                    traceback.print_exc()
                    failed.append(workload)
                    continue
                table = bars_table(parts[workload])
            else:
                if workload != "scaling":
                    found = compare(workload, names, judged(workload), url, scratch)
                else:
                    found = scale(url, scratch) if "loopwright" in names else {}
                table = workload_table(workload, found)
                if any("error" in each for each in found.values()):
                    failed.append(workload)
                else:
                    results[workload] = found
            show(f"{table}\n({monotonic() - started:.0f} s)")

    measures = chain(peer_bars(results), scaling_bars(results), *parts.values())
    if bars := [each for each in measures if each.limit < math.inf]:
        show(f"## bars: {sum(bar.met for bar in bars)} of {len(bars)} met\n\n{bars_table(bars)}")
    if args.json:
        verdicts = [bar._asdict() | {"met": bar.met} for bar in bars]
        print(json.dumps(report | {"bars": verdicts}, indent=2))
    if args.write_docs:
        write_docs(report, parts, ROOT / "docs")
        write_readme(results, ROOT / "README.md")
    if failed:
        sys.exit(f"These failed, and gave no figures: {', '.join(failed)}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
