"""The JSON report of a run. It is on disk, and valid, from the first moment to the last."""

import json
import os
import platform
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch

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


class Report:
    def __init__(self, path: Path | None, **header: Any) -> None:
        self._path, self._header = path, {"schema": SCHEMA, **header}
        self._next_write = 0.0
        self.cases: dict[str, dict[str, Any]] = {}

    def add(self, entry: dict[str, Any]) -> None:
        self.cases[entry["id"]] = entry
        if time.monotonic() >= self._next_write:
            self.write(complete=False)

    def totals(self) -> dict[str, int]:
        counts = Counter(entry["outcome"] for entry in self.cases.values())
        return {
            outcome.value: counts[outcome.value] for outcome in Outcome if counts[outcome.value]
        }

    def write(self, complete: bool) -> None:
        if self._path is None:
            return
        started = time.monotonic()
        cases = [self.cases[case_id] for case_id in sorted(self.cases)]
        content = {**self._header, "complete": complete, "totals": self.totals(), "cases": cases}
        self._path.parent.mkdir(parents=True, exist_ok=True)
        partial = self._path.with_name(f".{self._path.name}.{os.getpid()}")
        try:
            partial.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
            partial.replace(self._path)
        finally:
            partial.unlink(missing_ok=True)
        # Rewriting a long report takes no more than a fiftieth of the run.
        self._next_write = started + 50 * (time.monotonic() - started)
