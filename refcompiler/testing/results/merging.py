"""Reads reports, and merges the parts of a run that was split, such as by `--shard`."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from refcompiler.errors import RefCompilerError
from refcompiler.testing.cases import TIERS
from refcompiler.testing.outcomes import Outcome, shortened
from refcompiler.testing.results.report import SCHEMA, rank, totals

Content = dict[str, Any]

# The parts of one run may differ in these environment fields, and in no others.
_MACHINE = ("hardware", "platform", "python")
_HEADER = {"backend": str, "executor": str, "environment": dict, "cases": list}
_OPTIONAL = {"tier": str, "complete": bool, "shard": str, "selection": str}
_LISTS = ("backend_options", "unobserved", "stale")
_SHARD = re.compile(r"(\d{1,6})/(\d{1,6})", re.ASCII)


class ReportError(RefCompilerError):
    """A file is not a report, or reports do not belong together."""


def parse_shard(text: str) -> tuple[int, int]:
    match = _SHARD.fullmatch(text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise ValueError(f"the shard {text!r} is not like 2/4, counting from 1")
    return int(match[1]), int(match[2])


def read(path: Path) -> Content:
    try:
        content = json.loads(path.read_bytes())
        _validate(content)
    except (OSError, ValueError, RecursionError) as error:
        raise ReportError(f"cannot read the report {path}: {error}") from None
    return {"tier": "standard", "complete": True, **{name: [] for name in _LISTS}, **content}


def _validate(content: Any) -> None:
    if not isinstance(content, dict) or type(content.get("schema")) is not int:
        raise ValueError("it has no schema number, so --report-json did not write it")
    if not 1 <= content["schema"] <= SCHEMA:
        raise ValueError(
            f"it has schema {content['schema']}, and this release reads up to {SCHEMA}"
        )
    for name, kind in {**_HEADER, **_OPTIONAL}.items():
        if (name in content or name in _HEADER) and not isinstance(content.get(name), kind):
            raise ValueError(f"{name} is missing, or is not a {kind.__name__}")
    for name in _LISTS:
        words = content.get(name, [])
        if not (isinstance(words, list) and all(isinstance(word, str) for word in words)):
            raise ValueError(f"{name} is not a list of strings")
    if content.get("tier", TIERS[0]) not in TIERS:
        raise ValueError(f"the tier {content['tier']!r} is not one of {', '.join(TIERS)}")
    if "shard" in content:
        parse_shard(content["shard"])
    for number, case in enumerate(content["cases"], start=1):
        if not (isinstance(case, dict) and isinstance(case.get("id"), str)):
            raise ValueError(f"case {number} has no id")
        if case.get("outcome") not in list(Outcome):
            raise ValueError(f"{case['id']} has the unknown outcome {case.get('outcome')!r}")
        figures = [case.get(name, 0) for name in ("error", "bound", "seconds")]
        if not isinstance(case.get("message", ""), str) or not all(
            isinstance(x, int | float) and 0 <= x < math.inf for x in figures
        ):
            raise ValueError(f"{case['id']} has a bad message, error, bound or time")


def identity(report: Content) -> dict[str, str]:
    """What must be equal for reports to be parts of one run."""
    return {
        **{k: str(v) for k, v in report["environment"].items() if k not in _MACHINE},
        "backend": report["backend"],
        "executor": report["executor"],
        "backend_options": " ".join(sorted(report["backend_options"])),
    }


def merge_alike(reports: Iterable[Content]) -> list[Content]:
    groups: dict[frozenset[tuple[str, str]], list[Content]] = {}
    for report in reports:
        groups.setdefault(frozenset(identity(report).items()), []).append(report)
    return [merge(group) for group in groups.values()]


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
    every = sorted((case for report in reports for case in report["cases"]), key=rank)
    cases = sorted({case["id"]: case for case in every}.values(), key=lambda case: case["id"])
    cases = [{**x, "message": shortened(x["message"])} if "message" in x else x for x in cases]
    environment = dict(reports[0]["environment"])
    for name in environment.keys() & _MACHINE:
        seen = {str(report["environment"].get(name, environment[name])) for report in reports}
        environment[name] = ", ".join(sorted(seen))
    merged = {
        **{k: v for k, v in reports[0].items() if k not in ("shard", "selection", "cases")},
        "tier": _tier(reports),
        "environment": environment,
        "complete": all(report["complete"] for report in reports) and not missing_shard(reports),
        "totals": totals(cases),
    }
    for name in ("unobserved", "stale"):
        merged[name] = sorted({word for report in reports for word in report[name]})
    return {**merged, "cases": cases}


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
