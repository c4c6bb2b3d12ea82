"""Reads reports, and merges the parts of a run that was split, such as by `--shard`."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from refcompiler.errors import RefCompilerError
from refcompiler.testing.cases import TIERS
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.results.report import SCHEMA, totals

Content = dict[str, Any]

# The parts of one run may differ in these environment fields, and in no others.
_MACHINE = ("hardware", "platform", "python")
_HEADER = {"backend": str, "executor": str, "environment": dict, "cases": list}
_OPTIONAL = {"tier": str, "complete": bool, "shard": str}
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

    The result is marked incomplete if a shard is missing.
    """
    first = identity(reports[0])
    for other in map(identity, reports):
        for name in sorted(first.keys() | other.keys()):
            if first.get(name) != other.get(name):
                raise ReportError(
                    f"the reports differ in {name}: {first.get(name)!r} and {other.get(name)!r}"
                )
    every = sorted((case for report in reports for case in report["cases"]), key=_merge_rank)
    cases = sorted({case["id"]: case for case in every}.values(), key=lambda case: case["id"])
    environment = dict(reports[0]["environment"])
    for name in environment.keys() & _MACHINE:
        seen = {str(report["environment"].get(name, environment[name])) for report in reports}
        environment[name] = ", ".join(sorted(seen))
    merged = {
        **{key: value for key, value in reports[0].items() if key not in ("shard", "cases")},
        "tier": max((report["tier"] for report in reports), key=TIERS.index),
        "environment": environment,
        "complete": all(report["complete"] for report in reports) and not missing_shard(reports),
        "totals": totals(cases),
    }
    for name in ("unobserved", "stale"):
        merged[name] = sorted({word for report in reports for word in report[name]})
    return {**merged, "cases": cases}


def missing_shard(reports: Iterable[Content]) -> str | None:
    present = {parse_shard(report["shard"]) for report in reports if "shard" in report}
    wanted = ((i, n) for n in sorted({n for _, n in present}) for i in range(1, n + 1))
    return next((f"{i}/{n}" for i, n in wanted if (i, n) not in present), None)


def _merge_rank(case: Content) -> int:
    """The sort key that puts worse outcomes later, and any real result after a skip."""
    outcome = Outcome(case["outcome"])
    return -1 if outcome is Outcome.SKIPPED else outcome.severity
