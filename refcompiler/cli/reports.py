"""The commands that work on reports and failing cases."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from refcompiler.errors import OptionError
from refcompiler.files import refuse_special
from refcompiler.testing import scoreboard
from refcompiler.testing.benchmark import runs
from refcompiler.testing.results import merging, report, summary
from refcompiler.testing.runner.target import Target
from refcompiler.testing.shrinking import commands, scripts


def declare(command: Callable[..., Any]) -> None:
    def writing(run: Callable[[Any], int | None], output: str, what: str) -> Any:
        add = command(run)
        add("-o", "--output", type=Path, default=output, help=f"{what} (default: {output})")
        return add

    for add in (
        writing(_report, "scoreboard.html", "the page to write"),
        writing(_merge, "merged.json", "the report to write"),
    ):
        add("reports", nargs="+", type=Path, metavar="REPORT", help="written by --report-json")

    shrink = writing(_shrink, "reproducer.py", "the script to write")
    shrink("case", help="a case's id, or file.py::id")
    fuzz = writing(_fuzz, "fuzz-faults", "the folder for the scripts")
    fuzz("--graphs", type=_positive(int), default=100, help="how many (default: 100)")
    fuzz("--seed", type=int, default=0, help="of the first graph; each takes the next (default: 0)")
    fuzz("-j", "--jobs", type=_positive(int), default=1, help="worker processes (default: 1)")
    for add in (shrink, fuzz):
        add("--backend", default="refcompiler", help="as for pytest (default: refcompiler)")
        add("--backend-option", action="append", default=[], metavar="KEY=VALUE")
        add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
        add("--case-timeout", type=_positive(float), default=300, metavar="SECONDS")
        add("--minutes", type=_positive(float), default=math.inf, help="stop after this long")


def _positive(kind: type) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not 0 < kind(text) < 1e6:
            raise argparse.ArgumentTypeError(f"{text} is not a positive number below 1e6")
        return kind(text)

    return number


def _report(options: argparse.Namespace) -> None:
    """Write reports and benchmark runs as one HTML scoreboard. Shards of one run are joined."""
    if options.output.suffix == ".json":
        raise OptionError(f"the output {options.output} would be a page, but is named as a report")
    timed = {path: runs.read(path) for path in options.reports if runs.is_run(path)}
    reports = merging.merge_alike(merging.read(x) for x in options.reports if x not in timed)
    scoreboard.write(options.output, reports, list(timed.values()))
    print(f"Wrote {options.output}: {', '.join([*scoreboard.labels(reports), *map(str, timed)])}")


def _merge(options: argparse.Namespace) -> int:
    """Join the reports of one backend's shards. Exits with 1 if any failed, or is missing."""
    parts = [merging.read(path) for path in options.reports]
    merged = merging.merge(parts)
    report.dump(options.output, merged)
    surprises = [case["id"] for case in merged["cases"] if case.get("as_expected") is False]
    lines = [*summary.by_area(merged["cases"]), *(f"Not as expected: {x}" for x in surprises)]
    if not merged["complete"]:
        lines.append(f"Incomplete: {merging.why_incomplete(parts)}")
    print(*lines, f"Wrote {options.output}", sep="\n")
    return int(bool(surprises) or not merged["complete"])


def _shrink(options: argparse.Namespace) -> None:
    """Cut a failing case down to a minimal graph, in a script that needs no suite."""
    if options.output.suffix != ".py":
        raise OptionError(f"the output {options.output} must end in .py")
    refuse_special(options.output)
    if options.output.exists() and not scripts.is_reproducer(options.output):
        raise OptionError(f"{options.output} exists, and is not a reproducer; choose another -o")
    commands.shrink_case(
        options.case, _target(options), options.output, options.case_timeout, options.minutes * 60
    )


def _fuzz(options: argparse.Namespace) -> int:
    """Try random graphs, and shrink each that fails into a script. Exits with 1 if any did."""
    seeds = range(options.seed, options.seed + options.graphs)
    if not 0 <= options.seed < 2**62:
        raise OptionError(f"--seed {options.seed}: expected a number from 0 to 2^62")
    limits = options.jobs, options.case_timeout, options.minutes * 60
    return min(commands.fuzz(_target(options), seeds, options.output, *limits), 1)


def _target(options: argparse.Namespace) -> Target:
    target = Target.choose(options.backend, options.device, options.backend_option)
    print(target)
    return target
