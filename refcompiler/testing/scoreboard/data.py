"""What the page shows, worked out by the code that the terminal uses. The page only draws it."""

import shlex
from collections.abc import Sequence
from typing import Any

from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.requirements import PROFILES, TITLES, profile_of
from refcompiler.testing.results import layout, op_support, scoring, summary
from refcompiler.testing.results.causes import Cause, likely_causes
from refcompiler.testing.results.merging import Content
from refcompiler.testing.results.report import totals, traits

_COLUMNS = (scoring.ACCELERATION, *PROFILES)


class _Shared:
    """What many runs repeat, stored once: each case's ops and requirements, and each text."""

    def __init__(self, reports: Sequence[Content]) -> None:
        self.cases: dict[str, dict[str, Any]] = {}
        self.texts: dict[str, int] = {}
        for case in (case for report in reports for case in report["cases"]):
            known = self.cases.setdefault(case["id"], {"id": case["id"], "ops": [], "cites": []})
            known["ops"] = sorted({*known["ops"], *case.get("ops", ())})
            known["cites"] = known["cites"] or case.get("requirements", [])
        self.places = {case_id: index for index, case_id in enumerate(self.cases)}

    def text(self, text: str) -> int:
        return self.texts.setdefault(text, len(self.texts))


def page_data(reports: Sequence[Content], labels: Sequence[str]) -> dict[str, Any]:
    shared, groups = _Shared(reports), []
    runs: list[dict[str, Any]] = []
    found = scoring.groups(reports)
    for group in found:
        first, title = len(runs), summary.counted(group.cases, "case")
        runs += [_run(reports[x.run], labels[x.run], x, shared) for x in group.standings]
        notes = [f"{layout.one_line(summary.selection(reports[group.standings[0].run]), 120)}."]
        if group.left_out:
            notes.append(f"The scores leave out {group.left_out:,} that some run could not try.")
        if len(found) > 1:
            notes.append("Not comparable with the other tables.")
        groups.append(
            {"title": title, "note": " ".join(notes), "members": list(range(first, len(runs)))}
        )
    return {
        "outcomes": list(Outcome),
        "requirements": {number: [title, profile_of(number)] for number, title in TITLES.items()},
        "columns": _COLUMNS,
        "groups": groups,
        "runs": runs,
        "cases": list(shared.cases.values()),
        "texts": list(shared.texts),
    }


def _run(
    report: Content, label: str, standing: scoring.Standing, shared: _Shared
) -> dict[str, Any]:
    causes = likely_causes(report["cases"])
    cause_of = {case["id"]: index for index, cause in enumerate(causes) for case in cause.cases}
    return {
        "label": label,
        "device": report["environment"].get("device", ""),
        "rank": standing.rank,
        "unranked": standing.why_unranked,
        "scores": [_score(standing.scores[name]) for name in _COLUMNS if standing.scores],
        "totals": totals(report["cases"]),
        "facts": _facts(report),
        "causes": list(map(_cause, causes)),
        "support": _support(op_support.table(report["cases"], causes)),
        "cases": [
            [
                shared.places[case["id"]],
                case["outcome"],
                shared.text(case.get("message", "")),
                shared.text(traits(case)),
                case.get("violates", []),
                shared.text(", ".join(case["dispatched"])) if "dispatched" in case else None,
                cause_of.get(case["id"]),
                *map(case.get, ("error", "bound")),
            ]
            for case in report["cases"]
        ],
    }


def _score(score: scoring.Score | str) -> list[object]:
    if isinstance(score, str) or not score.total:
        return [str(score)]
    return [str(score), f"{score.right}/{score.total}", score.share]


def _cause(cause: Cause) -> dict[str, Any]:
    return {
        "title": layout.one_line(cause.title, 160),
        "count": len(cause.cases),
        "outcome": cause.example["outcome"],
        "traits": cause.traits,
        "violates": cause.violates,
        "example": cause.example["id"],
        "select": cause.op and f"--op {shlex.quote(cause.op)}",
    }


def _support(rows: Sequence[op_support.Row]) -> dict[str, Any]:
    missing = [row for row in rows if row.is_missing]
    dtypes = op_support.dtypes_of(missing)
    return {
        "total": len(rows),
        "dtypes": dtypes,
        "rows": [
            {"op": x.op, "models": x.models, "states": [x.states.get(d, "") for d in dtypes]}
            for x in missing
        ],
    }


def _facts(report: Content) -> str:
    environment = [f"{name} {value}" for name, value in report["environment"].items()]
    facts = [report.get("date"), f"executor {report['executor']}", *environment]
    sentences = [
        f"{', '.join(filter(None, [*facts, *report['backend_options']]))}.",
        f"Selection: {summary.selection(report)}.",
        "" if report["complete"] else "The run is incomplete.",
        summary.blind_spots(report["unobserved"]),
    ]
    return " ".join(filter(None, sentences))
