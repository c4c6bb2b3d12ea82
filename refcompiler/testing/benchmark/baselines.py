"""Finds the run to compare with, and says what has changed since."""

import dataclasses
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from refcompiler.testing.benchmark import runs
from refcompiler.testing.benchmark.runs import Row, Run
from refcompiler.testing.benchmark.variants import TESTED, tested
from refcompiler.testing.runner import catalog
from refcompiler.testing.runner.target import Target


def machine_of(target: Target) -> dict[str, Any]:
    """What two runs must share to be compared. Not versions, so that an upgrade shows."""
    on_gpu = target.device.type == "cuda"
    return {
        "refcompiler_schema": runs.SCHEMA,
        "hardware": target.environment["hardware"] if on_gpu else _processor(),
        "executor": target.executor,
        "backend": tested(target).label,
    }


@functools.cache
def _processor() -> str:
    import cpuinfo  # it comes with pytest-benchmark

    info = cpuinfo.get_cpu_info()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{info.get('brand_raw') or info.get('arch')}, {cores} cores"


def difference(machine: Mapping[str, Any], other: Mapping[str, Any]) -> str | None:
    for name in ("hardware", "executor", "backend"):
        if machine[name] != other.get(name):
            return f"its {name} is {other.get(name)!r}, and this run's is {machine[name]!r}"
    return None


def folder_name(machine: Mapping[str, Any]) -> str:
    words = f"{machine['hardware']} {machine['backend']}".lower()
    return re.sub(r"[^a-z0-9_]+", "-", words).strip("-")[:120]


def latest(
    machine: Mapping[str, Any], storage: Path, note: Callable[[str], object]
) -> tuple[Path, Run] | None:
    """Of the runs saved in `storage` and those committed beside the benchmarks."""
    committed = catalog.suite_folder().parent / "bench" / "baselines"
    found = []
    for path in sorted([*storage.rglob("*.json"), *committed.glob("*.json")]):
        try:
            run = runs.read(path)
        except runs.RunError as error:
            note(f"Ignored: {error}")
            continue
        if not difference(machine, run.machine) and any(x.role == TESTED for x in run.rows):
            found.append((path, run))
    return max(found, key=lambda pair: pair[1].time, default=None)


@dataclasses.dataclass(frozen=True)
class Change:
    name: str
    before: Row | None
    now: Row | None

    @property
    def percent(self) -> float:
        """How much its ratio to the reference has grown."""
        return 100 * (self.now.ratio / self.before.ratio - 1) if self.before and self.now else 0

    def fails(self, gate: float) -> bool:
        return self.now is None or self.percent > gate

    def __str__(self) -> str:
        if self.now is None:
            return f"{self.name}: vanished"
        if self.before is None:
            return f"{self.name}: new"
        return (
            f"{self.name}: {self.before.ratio:.3f} -> {self.now.ratio:.3f} ({self.percent:+.1f}%)"
        )


def changes(
    before: Iterable[Row], now: Sequence[Row], was_left_out: Callable[[Row], bool]
) -> Iterator[Change]:
    """For the backend under test. A benchmark that the user left out has not vanished."""
    old, new = ({x.name: x for x in rows if x.role == TESTED} for rows in (before, now))
    for name in {**new, **old}:
        if name in new or not was_left_out(old[name]):
            yield Change(name, old.get(name), new.get(name))
