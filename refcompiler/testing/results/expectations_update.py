"""Rewrites an expectations file to match a run, and touches no line that still holds."""

import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from refcompiler.files import replace_file
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.results import expectations

_HEADER = "# Case id, outcome, optional [qualifiers], reason. Every other case must pass."
_REASON_LENGTH = 110


def update(
    path: Path,
    cases: Iterable[Mapping[str, Any]],
    facts: Mapping[str, str],
    stale: Collection[str] = (),
) -> tuple[list[str], list[str]]:
    """Returns the lines added and the lines removed. `cases` are the entries of a report."""
    text, encoding = expectations.decode(path) if path.exists() else (f"{_HEADER}\n", "utf-8")
    rows = expectations.split(text.rstrip("\r\n"))
    ran = {case["id"]: case for case in cases if case["outcome"] != Outcome.SKIPPED}
    lines = expectations.parse(path, rows, facts)
    before = expectations.applying(path, lines)
    changed = {
        case_id: case
        for case_id, case in ran.items()
        if expectations.surprise(Outcome(case["outcome"]), before, case_id)
    }
    untrue = {
        line.number
        for line in lines
        if line.key in stale
        or (
            line.applies
            and line.key in changed
            and line.expectation.outcome != changed[line.key]["outcome"]
        )
    }
    after = expectations.applying(path, [line for line in lines if line.number not in untrue])
    # New lines are qualified by device, since this run says nothing about other devices.
    added = [
        f"{case_id} {case['outcome']} [device={facts['device']}] {_reason(case)}"
        for case_id, case in sorted(changed.items())
        if expectations.surprise(Outcome(case["outcome"]), after, case_id)
    ]
    kept = [row for number, row in enumerate(rows, start=1) if number not in untrue]
    if added or untrue or not path.exists():
        newline = "\r\n" if "\r\n" in text else "\n"
        replace_file(path, "".join(row + newline for row in kept + added).encode(encoding))
    return added, [rows[number - 1] for number in sorted(untrue)]


def _reason(case: Mapping[str, Any]) -> str:
    """The case's message as one printable line, with no leading "[" to parse as qualifiers."""
    first = case.get("message", "").strip().partition("\n")[0]
    words = "".join(c if c.isprintable() else " " for c in first).split()
    reason = re.sub(r"^(\[\w+\] )?(call \d+: )?[\[ ]*", "", " ".join(words))
    if len(reason) > _REASON_LENGTH:
        reason = reason[: _REASON_LENGTH - 3] + "..."
    return reason or ("unlike its pattern" if case["outcome"] == Outcome.PASSED else "no message")
