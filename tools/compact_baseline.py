"""Joins saved benchmark runs of one machine into a small file for bench/baselines/.

    python -m tools.compact_baseline OUTPUT RUN...

A benchmark in a later run replaces the same one in an earlier run.
"""

import json
import sys
from pathlib import Path

from refcompiler.testing.benchmark import baselines, runs

# What pytest-benchmark's tables show for a run that it compares with.
STATS = ("min", "max", "mean", "stddev", "median", "iqr", "outliers", "rounds", "iterations")


def compacted(paths: list[Path]) -> str:
    entries, described = {}, []
    for path in paths:
        if why := baselines.difference(runs.read(paths[0]).machine, runs.read(path).machine):
            sys.exit(f"cannot join {path}: {why}")
        run = json.loads(path.read_text(), parse_float=lambda x: float(f"{float(x):.4g}"))
        entries |= {entry["fullname"]: entry for entry in run.pop("benchmarks")}
    for entry in entries.values():
        figures = entry["extra_info"]
        if (versions := (figures["contestant"], figures.get("environment"))) in described:
            figures.pop("environment", None)
        described.append(versions)
        entry.pop("options", None)
        entry.update(params=None, param=None, stats={x: entry["stats"][x] for x in STATS})
    lines = ",\n".join(json.dumps(entry, separators=(",", ":")) for entry in entries.values())
    return f'{json.dumps(run)[:-1]}, "benchmarks": [\n{lines}\n]}}\n'


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    Path(sys.argv[1]).write_text(compacted([Path(name) for name in sys.argv[2:]]))
