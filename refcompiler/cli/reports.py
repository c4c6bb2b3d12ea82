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
from refcompiler.testing.results import changes, layout, merging, report, summary
from refcompiler.testing.runner.target import Target
from refcompiler.testing.shrinking import commands, scripts

_LISTED = 30  # cases in each section of a diff, so that it fits in a comment on a pull request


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

    diff, ops = command(_diff), command(_ops)
    diff("old", type=Path, metavar="OLD", help="the report to compare with")
    diff("new", type=Path, metavar="NEW", help="the report to judge")
    diff("--common", action="store_true", help="compare only the cases that both runs have")
    diff("--all", action="store_true", help=f"list every change, not {_LISTED} of each sort")
    ops("reports", nargs="+", type=Path, metavar="REPORT", help="a run, or the parts of one")
    ops("--all", action="store_true", help="list the ops that work too")
    for add in (diff, ops):
        add("--format", choices=layout.FORMATS, default="text", help="(default: text)")

    shrink = writing(_shrink, "reproducer.py", "the script to write")
    shrink("case", help="a case's id, or file.py::id")
    fuzz = writing(_fuzz, "fuzz-faults", "the folder for the scripts")
    fuzz("--graphs", type=_positive(int), default=100, help="how many (default: 100)")
    fuzz("--seed", type=int, default=0, help="of the first graph; each takes the next (default: 0)")
    fuzz("-j", "--jobs", type=_positive(int), default=1, help="worker processes (default: 1)")
    for add in (shrink, fuzz):
        add("--backend", default="refcompiler", help="as for pytest (default: refcompiler)")
        add("--backend-option", action="append", default=[], metavar="KEY=VALUE")
        add("--device", help="such as cpu, cuda:1 or xpu (default: the backend's own accelerator)")
        add("--cpu-references", action="store_true", help="run eager on the CPU")
        add("--profile", action="append", default=[], metavar="NAME", help="a profile to claim")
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
    shown = ", ".join([*scoreboard.labels(reports), *map(str, timed)])
    print(f"Wrote {options.output}: {layout.one_line(shown)}")


def _merge(options: argparse.Namespace) -> int:
    """Join the reports of one backend's shards. Exits with 1 if any failed, or is missing."""
    parts = [merging.read(path) for path in options.reports]
    merged = merging.merge(parts)
    report.dump(options.output, merged)
    surprises = [case["id"] for case in merged["cases"] if case.get("as_expected") is False]
    lines = [*summary.of_run(merged), *(f"Not as expected: {x}" for x in surprises)]
    if not merged["complete"]:
        lines.append(f"Incomplete: {merging.why_incomplete(parts)}")
    print(*map(layout.printable, lines), f"Wrote {options.output}", sep="\n")
    return int(bool(surprises) or not merged["complete"])


def _diff(options: argparse.Namespace) -> int:
    """List what regressed and what was fixed between two reports. Exits with 1 on lost ground."""
    diff = changes.Diff(merging.read(options.old), merging.read(options.new), options.common)
    print(*diff.lines(options.format == "markdown", None if options.all else _LISTED), sep="\n")
    return int(bool(diff.losses))


def _ops(options: argparse.Namespace) -> None:
    """Show each op's support by dtype, with the ops that block the most models first."""
    run = merging.merge([merging.read(path) for path in options.reports])
    if not any(case.get("ops") for case in run["cases"]):
        raise merging.ReportError("no case in the report records its ops; run the suite again")
    print(*summary.by_op(run, options.all, options.format == "markdown"), sep="\n")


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
    target = Target.choose(
        options.backend,
        options.device,
        options.backend_option,
        profiles=options.profile,
        cpu_references=options.cpu_references,
    )
    print(target)
    return target
