"""The JSON report of a run. It is rewritten as cases finish, so a killed run leaves a valid one."""

import json
import platform
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from refcompiler.files import replace_file
from refcompiler.testing.adapters import Adapter
from refcompiler.testing.outcomes import Outcome, gravity

SCHEMA = 1

Entry = Mapping[str, Any]  # one of a report's `cases`


def environment(adapter: Adapter, device: torch.device) -> dict[str, str]:
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return {
        "device": device.type,
        "hardware": hardware,
        "platform": platform.system(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        **{name: str(version) for name, version in adapter.versions(device).items()},
    }


def totals(cases: Iterable[Entry]) -> dict[str, int]:
    counts = Counter(case["outcome"] for case in cases)
    return {outcome.value: counts[outcome.value] for outcome in Outcome if counts[outcome.value]}


def rank(case: Entry) -> int:
    """The sort key that puts worse outcomes later, and any real result after a skip."""
    outcome = Outcome(case["outcome"])
    return -1 if outcome is Outcome.SKIPPED else outcome.severity


def badness(case: Entry) -> tuple[int, ...]:
    """As `rank`, and of two that are `wrong` it puts the graver later."""
    is_graded = "kind" in case and "severity" in case
    return rank(case), *(gravity(case["kind"], case["severity"]) if is_graded else ())


def is_right(case: Entry) -> bool:
    return case["outcome"] in (Outcome.PASSED, Outcome.FALLBACK)


def is_failure(case: Entry) -> bool:
    """Whether it is a fault or a refusal."""
    return not is_right(case) and case["outcome"] != Outcome.SKIPPED


def traits(case: Entry) -> str:
    """Such as "wrong (value, critical) at first call"."""
    nature = ", ".join(filter(None, map(case.get, ("kind", "severity"))))
    stage = f" at {case['stage']}" if case.get("stage") else ""
    return case["outcome"] + (f" ({nature})" if nature else "") + stage


def dump(path: Path, content: Mapping[str, Any]) -> None:
    """Write a line for each field and each case, which keeps the file small and easy to grep."""
    fields = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in content.items() if k != "cases"]
    cases = ",".join(f"\n  {json.dumps(case)}" for case in content["cases"])
    text = ",\n".join([*fields, f' "cases": [{cases}\n ]'])
    replace_file(path, f"{{\n{text}\n}}\n".encode())


class Report:
    def __init__(self, path: Path | None, **header: Any) -> None:
        self._path, self._header = path, {"schema": SCHEMA, **header}
        self._next_write = 0.0
        self.cases: dict[str, dict[str, Any]] = {}
        self.unobserved: set[str] = set()
        self.stale: list[str] = []
        self.selection: str | None = None  # a digest of the cases that all the shards share out

    def add(self, entry: dict[str, Any]) -> None:
        # Two files may use one id, and a pass in one must not hide a fault in the other.
        self.cases[entry["id"]] = max(entry, self.cases.get(entry["id"], entry), key=badness)
        if time.monotonic() >= self._next_write:
            self.write(complete=False)

    def totals(self) -> dict[str, int]:
        return totals(self.cases.values())

    def content(self, complete: bool = False) -> dict[str, Any]:
        return {
            **self._header,
            **({"selection": self.selection} if self.selection else {}),
            "complete": complete,
            "unobserved": sorted(self.unobserved),
            "stale": self.stale,
            "totals": self.totals(),
            "cases": [self.cases[case_id] for case_id in sorted(self.cases)],
        }

    def write(self, complete: bool) -> None:
        if self._path is None:
            return
        started = time.monotonic()
        dump(self._path, self.content(complete))
        # Delay the next write so that writing takes at most 2% of the run's time.
        self._next_write = started + 50 * (time.monotonic() - started)
