"""Writes a self-contained HTML page that compares reports. Their text is never parsed as HTML."""

import base64
import hashlib
import json
import string
from collections.abc import Sequence
from importlib import resources
from pathlib import Path

from refcompiler.files import replace_file
from refcompiler.testing.benchmark import tables
from refcompiler.testing.benchmark.runs import Run
from refcompiler.testing.results.merging import Content, identity
from refcompiler.testing.scoreboard.data import page_data


def labels(reports: Sequence[Content]) -> list[str]:
    """A name for each report: its backend and label, then whatever sets it apart from its like."""
    facts = [{**identity(report), "label": report.get("label", "")} for report in reports]
    for own, report in zip(facts, reports, strict=True):
        own["date"] = report.get("date", "")[:10]
        own["at"] = report.get("date", "")[11:19]
    names = []
    for own in facts:
        rivals = [x for x in facts if (x["backend"], x["label"]) == (own["backend"], own["label"])]
        details = [own["label"]] if own["label"] else []
        for key in dict.fromkeys(["executor", *own]):
            alike = [other for other in rivals if other.get(key) == own[key]]
            if len(alike) < len(rivals):
                rivals = alike
                details.append(f"{key.removeprefix('backend_')} {own[key] or 'none'}")
        if len(rivals) > 1:
            details.append(f"run {[x is own for x in rivals].index(True) + 1}")
        names.append(f"{own['backend']} ({', '.join(details)})" if details else own["backend"])
    return names


def write(path: Path, reports: Sequence[Content], benchmarks: Sequence[Run] = ()) -> None:
    content = {**page_data(reports, labels(reports)), "timings": list(map(_timings, benchmarks))}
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


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
