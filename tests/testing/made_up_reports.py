"""Reports with made-up cases, for the tests of whatever reads them."""

import json

from refcompiler.testing.requirements import PROFILES

_FAULTS = {
    "value": ("critical", "1.1"),
    "shape": ("critical", "1.2"),
    "special value": ("major", "2.1"),
    "alias": ("major", "3.1"),
}


def case(id, outcome="passed", ops="add", dtype="float32", cites="1.1", **fields):
    """`outcome` may be a kind of `wrong`. A field that is given as None is left out."""
    entry = {"id": id, "outcome": outcome, "message": "", "requirements": cites.split()}
    if ops:
        entry |= {"ops": {f"aten.{op}": [dtype] for op in ops.split()}, "computes": True}
    if outcome in _FAULTS:
        severity, number = _FAULTS[outcome]
        entry |= {"outcome": "wrong", "kind": outcome, "severity": severity, "violates": [number]}
        entry |= {"stage": "first call"}
    elif outcome in ("error", "crashed", "timeout"):
        entry |= {"violates": ["1.5"], "stage": "compile"}
    elif outcome == "passed":
        entry |= {"dispatched": []}
    return {name: value for name, value in {**entry, **fields}.items() if value is not None}


def run(*cases, **header):
    known = {"schema": 1, "backend": "mine", "backend_options": [], "executor": "e"}
    known |= {"tier": "quick", "environment": {}, "complete": True, "unobserved": [], "stale": []}
    whole = {**known, "profiles": list(PROFILES), **header, "cases": list(cases)}
    return {name: value for name, value in whole.items() if value is not None}


def saved(folder, *reports):
    paths = [folder / f"report-{index}.json" for index in range(len(reports))]
    for path, report in zip(paths, reports, strict=True):
        path.write_text(json.dumps(report))
    return list(map(str, paths))
