"""Writes a self-contained HTML page that compares reports. Their text is never parsed as HTML."""

import base64
import hashlib
import json
import string
from collections import Counter
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from refcompiler.files import replace_file
from refcompiler.testing.benchmark import tables
from refcompiler.testing.benchmark.runs import Run
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.results import summary
from refcompiler.testing.results.merging import Content, identity


def labels(reports: Sequence[Content]) -> list[str]:
    """A label for each report: its backend's name, plus details if several share that name."""
    facts = [identity(report) for report in reports]
    names = []
    for own in facts:
        rivals, details = [other for other in facts if other["backend"] == own["backend"]], []
        for key in dict.fromkeys(["executor", *own]):
            if len(alike := [other for other in rivals if other.get(key) == own[key]]) < len(
                rivals
            ):
                rivals = alike
                details.append(f"{key.removeprefix('backend_')} {own[key] or 'none'}")
        names.append(f"{own['backend']} ({', '.join(details)})" if details else own["backend"])
    return names


def write(path: Path, reports: Sequence[Content], benchmarks: Sequence[Run] = ()) -> None:
    runs = [
        {
            "label": label,
            "facts": _facts(report),
            "notes": _notes(report),
            "cases": [
                [case["id"], case["outcome"], *map(case.get, ("message", "error", "bound"))]
                for case in report["cases"]
            ],
        }
        for label, report in zip(labels(reports), reports, strict=True)
    ]
    runs.sort(key=lambda run: -Counter(case[1] for case in run["cases"])[Outcome.PASSED.value])
    content = {"outcomes": list(Outcome), "runs": runs, "timings": list(map(_timings, benchmarks))}
    data = json.dumps(content, separators=(",", ":"))
    html, style, script = (
        (resources.files(__name__) / f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    page = string.Template(html).substitute(
        # Escape "<", so that nothing in the data can close its <script> element.
        data=data.replace("<", "\\u003c"),
        style=style,
        script=script,
        policy=f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}",
    )
    replace_file(path, page.encode())


def _timings(run: Run) -> dict[str, object]:
    names = tables.variants(run.rows)
    return {
        "title": f"{run.machine.get('hardware')}, {run.time:%Y-%m-%d}",
        "contestants": names,
        "rows": [
            [workload, [own[name].median if name in own else None for name in names]]
            for workload, own in tables.latencies(run.rows).items()
        ],
    }


def _facts(report: Content) -> str:
    environment = [f"{name} {value}" for name, value in report["environment"].items()]
    run = [f"executor {report['executor']}", f"{report['tier']} tier"]
    return ", ".join([*run, *environment, *report["backend_options"]])


def _notes(report: Content) -> str:
    cut_short = "" if report["complete"] else "The run is incomplete. "
    return cut_short + summary.blind_spots(report["unobserved"])


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
