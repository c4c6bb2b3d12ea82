"""One run as lines for a terminal: its outcomes by area, its scores, causes and missing ops."""

import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from refcompiler.testing.results import layout, op_support, scoring
from refcompiler.testing.results.causes import Cause, likely_causes
from refcompiler.testing.results.report import Entry, totals

BLIND_SPOTS = {
    "calls": "whether the backend was called",
    "fallbacks": "which ops it means to leave to PyTorch",
    "segments": "its segments",
    "dispatch": "its acceleration",
}
_CAUSES_SHOWN = 6


def of_run(report: Mapping[str, Any], every_cause: bool = False) -> Iterator[str]:
    yield from by_area(report["cases"])
    causes = likely_causes(report["cases"])
    for lines in (by_cause(causes, None if every_cause else _CAUSES_SHOWN), by_profile(report)):
        if block := list(lines):
            yield from ("", *block)


def by_area(cases: Collection[Entry]) -> Iterator[str]:
    areas = defaultdict(list)
    for case in cases:
        areas[layout.one_line(case["id"].partition("/")[0])].append(case)
    outcomes = list(totals(cases))
    rows = [["area", "cases", *outcomes]]
    for area, members in [*sorted(areas.items()), ("all", cases)]:
        counts = totals(members)
        rows.append([area, str(len(members)), *(str(counts.get(o, ".")) for o in outcomes)])
    return layout.table(rows, right=range(1, len(rows[0])))


def by_profile(report: Mapping[str, Any]) -> Iterator[str]:
    if not (scores := scoring.scores(report)):
        return
    acceleration = scores.pop(scoring.ACCELERATION)
    ran = {name: x for name, x in scores.items() if isinstance(x, scoring.Score) and x.total}
    listed = ", ".join(f"{name} {with_counts(score)}" for name, score in ran.items())
    yield f"Correctness: {listed or 'no cases'}"
    if unclaimed := [name for name, score in scores.items() if score == scoring.NOT_CLAIMED]:
        yield f"Profiles not claimed: {', '.join(unclaimed)}"
    yield f"Acceleration: {with_counts(acceleration)}"


def with_counts(score: scoring.Score | str) -> str:
    is_counted = isinstance(score, scoring.Score) and score.total
    return f"{score} ({score[0]}/{score[1]})" if is_counted else str(score)


def by_cause(causes: Sequence[Cause], limit: int | None = None) -> Iterator[str]:
    if not causes:
        return
    failures = sum(len(cause.cases) for cause in causes)
    yield f"Likely causes of {counted(failures, 'failure')}, worst first:"
    for cause in causes[:limit]:
        violates = f", violates {', '.join(cause.violates)}" if cause.violates else ""
        select = f"; select with --op {shlex.quote(cause.op)}" if cause.op else ""
        yield f"{len(cause.cases):5}  {layout.one_line(cause.title, 120)}"
        yield f"       {layout.one_line(cause.traits)}{violates}"
        yield "       " + layout.one_line(f"such as {cause.example['id']}{select}")
    if rest := causes[len(causes[:limit]) :]:
        more = counted(len(rest), "more cause")
        yield f"{sum(len(x.cases) for x in rest):5}  in {more}, which the scoreboard lists"


def by_op(report: Mapping[str, Any], everything: bool, markdown: bool) -> Iterator[str]:
    """The support table: the ops that are missing in some dtype, or all of them."""
    every = op_support.table(report["cases"], likely_causes(report["cases"]))
    missing = [row for row in every if row.is_missing]
    blocked = counted(len({model for row in missing for model in row.models}), "model")
    yield f"Ops missing in some dtype: {len(missing)} of {len(every)}, which block {blocked}."
    if "dispatch" in report["unobserved"]:
        yield "Acceleration was not observed, so an op that is ok may have run in PyTorch."
    if not (shown := every if everything else missing):
        return
    dtypes = op_support.dtypes_of(shown, everything)
    rows = [["op", "models", "cases", *(layout.literal(x, markdown) for x in dtypes), "blocks"]]
    for row in shown:
        models = [layout.literal(x.partition("/")[2] or x, markdown) for x in row.models]
        counts = str(len(models)), str(row.cases)
        states = (row.states.get(dtype, ".") for dtype in dtypes)
        some = ", ".join(models[:3] + ["..."] * (len(models) > 3))
        rows.append([layout.literal(row.op, markdown), *counts, *states, some])
    yield from ("", *layout.table(rows, markdown, right=(1, 2)))


def blind_spots(unobserved: Collection[str]) -> str:
    spots = "; ".join(text for name, text in BLIND_SPOTS.items() if name in unobserved)
    return f"Not observable, and so not checked: {spots}." if spots else ""


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def selection(report: Mapping[str, Any]) -> str:
    """How the run's cases were chosen, as on its command line."""
    known = {f"--{name}": [report[name]] for name in ("tier", "shard") if name in report}
    given = report.get("selected_by", known)
    words = list(given.get("paths", ()))
    for flag, values in given.items():
        if flag != "paths":
            words += [word for value in values for word in (flag, value)] or [flag]
    return shlex.join(words)
