"""Reads reports, and merges the parts of a run that was split, such as by `--shard`."""

import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from refcompiler.errors import RefCompilerError
from refcompiler.testing.cases import TIERS
from refcompiler.testing.outcomes import shortened
from refcompiler.testing.results.report import badness, totals
from refcompiler.testing.results.validation import LISTS, parse_shard, validate

Content = dict[str, Any]

# The parts of one run may differ in these environment fields, and in no others.
_MACHINE = ("hardware", "platform", "python")
_OF_A_PART = ("shard", "selection", "cases", "date", "label", "profiles", "selected_by")


class ReportError(RefCompilerError):
    """A file is not a report, or reports do not belong together."""


def read(path: Path) -> Content:
    try:
        content = json.loads(path.read_bytes())
        validate(content)
    except (OSError, ValueError, RecursionError) as error:
        raise ReportError(f"cannot read the report {path}: {error}") from None
    return {"tier": "standard", "complete": True, **{name: [] for name in LISTS}, **content}


def identity(report: Content) -> dict[str, str]:
    """What must be equal for reports to be parts of one run."""
    return {
        **{k: str(v) for k, v in report["environment"].items() if k not in _MACHINE},
        "backend": report["backend"],
        "executor": report["executor"],
        "backend_options": " ".join(sorted(report["backend_options"])),
    }


def merge_alike(reports: Iterable[Content]) -> list[Content]:
    """Join the shards of each run, and leave any other report as a run of its own, oldest first."""
    runs: list[list[Content]] = []
    for report in sorted(reports, key=lambda report: report.get("date", "")):
        fitting = [run for run in runs if all(_is_other_shard(report, part) for part in run)]
        if fitting:
            fitting[-1].append(report)
        else:
            runs.append([report])
    # A lone shard is a sample, which can be ranked beside the same shard of another run.
    return [run[0] if len(run) == 1 and "shard" in run[0] else merge(run) for run in runs]


def _is_other_shard(one: Content, other: Content) -> bool:
    if not ("shard" in one and "shard" in other and _select_alike(one, other)):
        return False
    (index, count), (other_index, other_count) = (parse_shard(x["shard"]) for x in (one, other))
    return (
        (count, identity(one), one.get("label"))
        == (other_count, identity(other), other.get("label"))
        and index != other_index
        and len(_claims([one, other])) < 2
    )


def _claims(reports: Iterable[Content]) -> list[str]:
    return sorted({" ".join(sorted(x["profiles"])) for x in reports if "profiles" in x})


def merge(reports: Sequence[Content]) -> Content:
    """Merge the parts of a run. A case that ran twice keeps its worse outcome.

    The result is marked incomplete if a shard is missing. A shard of another tier, or of another
    selection of cases, does not stand in for it.
    """
    first = identity(reports[0])
    for other in map(identity, reports):
        for name in sorted(first.keys() | other.keys()):
            if first.get(name) != other.get(name):
                raise ReportError(
                    f"the reports differ in {name}: {first.get(name)!r} and {other.get(name)!r}"
                )
    if len(claims := _claims(reports)) > 1:
        raise ReportError(f"the reports differ in profiles: {claims[0]!r} and {claims[1]!r}")
    every = sorted((case for report in reports for case in report["cases"]), key=badness)
    cases = sorted({case["id"]: case for case in every}.values(), key=lambda case: case["id"])
    cases = [{**x, "message": shortened(x["message"])} if "message" in x else x for x in cases]
    environment = dict(reports[0]["environment"])
    for name in environment.keys() & _MACHINE:
        seen = {str(report["environment"].get(name, environment[name])) for report in reports}
        environment[name] = ", ".join(sorted(seen))
    merged = {
        **{k: v for k, v in reports[0].items() if k not in _OF_A_PART},
        **_provenance(reports),
        "tier": _tier(reports),
        "environment": environment,
        "complete": all(report["complete"] for report in reports) and not missing_shard(reports),
        "totals": totals(cases),
    }
    for name in ("unobserved", "stale"):
        merged[name] = sorted({word for report in reports for word in report[name]})
    return {**merged, "cases": cases}


def _provenance(reports: Sequence[Content]) -> Content:
    """The first date, every label and every selection. A part with no profiles cannot be scored."""
    dates, labels = (sorted({x[name] for x in reports if name in x}) for name in ("date", "label"))
    given: dict[str, list[str]] = {}
    for report in reports:
        for flag, values in report.get("selected_by", {}).items():
            given[flag] = list(dict.fromkeys([*given.get(flag, ()), *values]))
    if not missing_shard(reports):
        given.pop("--shard", None)
    found = {
        "date": dates and dates[0],
        "label": ", ".join(labels),
        "profiles": all("profiles" in report for report in reports) and reports[0]["profiles"],
        "selected_by": given,
    }
    return {name: value for name, value in found.items() if value}


def missing_shard(reports: Iterable[Content]) -> str | None:
    """A shard that is needed to complete one of these runs, such as "2/4"."""
    return next((shard for shard, _ in _gaps(reports)), None)


def why_incomplete(reports: Sequence[Content]) -> str:
    for shard, sibling in _gaps(reports):
        missing = f"shard {shard} is missing"
        other = next((report for report in reports if report.get("shard") == shard), None)
        if other is None:
            return missing
        if other["tier"] != sibling["tier"]:
            return f"{missing} for the {sibling['tier']} tier; the one given is {other['tier']}"
        return (
            f"{missing} for the cases that shard {sibling['shard']} selected; the one given "
            "had other paths, filters, --training or --all-frontends, or another suite"
        )
    return "a run was cut short"


def _gaps(reports: Iterable[Content]) -> Iterator[tuple[str, Content]]:
    """Each missing shard, with a report of the run that lacks it."""
    shards = [(parse_shard(report["shard"]), report) for report in reports if "shard" in report]
    for (_, count), report in shards:
        present = {shard for shard, other in shards if _select_alike(report, other)}
        yield from (
            (f"{index}/{count}", report)
            for index in range(1, count + 1)
            if (index, count) not in present
        )


def _select_alike(one: Content, other: Content) -> bool:
    """Whether two shards divide the same cases. An older report records only its tier."""
    selections = {report["selection"] for report in (one, other) if "selection" in report}
    return one["tier"] == other["tier"] and len(selections) < 2


def _tier(reports: Sequence[Content]) -> str:
    """The lowest tier of any part, unless parts of a higher tier ran all of its cases too."""
    *lower, highest = sorted({report["tier"] for report in reports}, key=TIERS.index)

    def ids(tiers: Sequence[str]) -> set[str]:
        return {case["id"] for part in reports if part["tier"] in tiers for case in part["cases"]}

    return next((x for x in lower if ids([x]) - ids(TIERS[TIERS.index(x) + 1 :])), highest)
