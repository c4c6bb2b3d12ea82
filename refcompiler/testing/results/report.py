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
from refcompiler.testing.outcomes import Outcome

SCHEMA = 1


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


def totals(cases: Iterable[Mapping[str, Any]]) -> dict[str, int]:
    counts = Counter(case["outcome"] for case in cases)
    return {outcome.value: counts[outcome.value] for outcome in Outcome if counts[outcome.value]}


def rank(case: Mapping[str, Any]) -> int:
    """The sort key that puts worse outcomes later, and any real result after a skip."""
    outcome = Outcome(case["outcome"])
    return -1 if outcome is Outcome.SKIPPED else outcome.severity


def dump(path: Path, content: Mapping[str, Any]) -> None:
    replace_file(path, (json.dumps(content, indent=1) + "\n").encode())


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
        self.cases[entry["id"]] = max(entry, self.cases.get(entry["id"], entry), key=rank)
        if time.monotonic() >= self._next_write:
            self.write(complete=False)

    def totals(self) -> dict[str, int]:
        return totals(self.cases.values())

    def write(self, complete: bool) -> None:
        if self._path is None:
            return
        started = time.monotonic()
        content = {
            **({"selection": self.selection} if self.selection else {}),
            "complete": complete,
            "unobserved": sorted(self.unobserved),
            "stale": self.stale,
            "totals": self.totals(),
            "cases": [self.cases[case_id] for case_id in sorted(self.cases)],
        }
        dump(self._path, {**self._header, **content})
        # Delay the next write so that writing takes at most 2% of the run's time.
        self._next_write = started + 50 * (time.monotonic() - started)
