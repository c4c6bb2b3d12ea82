"""Finds the saved run to use as a baseline, and computes the changes since."""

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
    """What two runs must share to be compared. Versions may differ, to show an upgrade's effect."""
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
    """Why runs on these two machines cannot be compared, or None if they can."""
    for name in ("hardware", "executor", "backend"):
        if machine[name] != other.get(name):
            return f"its {name} is {other.get(name)!r}, and this run's is {machine[name]!r}"
    return None


def folder_name(machine: Mapping[str, Any]) -> str:
    words = f"{machine['hardware']} {machine['backend']}".lower()
    return re.sub(r"[^a-z0-9_]+", "-", words).strip("-")[:120]


def latest(
    machine: Mapping[str, Any],
    storage: Path,
    note: Callable[[str], object],
    is_wanted: Callable[[Row], bool] = lambda row: True,
) -> tuple[Path, Run] | None:
    """The newest comparable run with a wanted row, in `storage` and in bench/baselines/."""
    committed = catalog.suite_folder().parent / "bench" / "baselines"
    found = []
    for path in sorted([*storage.rglob("*.json"), *committed.glob("*.json")]):
        try:
            run = runs.read(path)
        except runs.RunError as error:
            note(f"Ignored: {error}")
            continue
        own = [row for row in run.rows if row.role == TESTED]
        if not difference(machine, run.machine) and any(map(is_wanted, own)):
            found.append((path, run))
    return max(found, key=lambda pair: pair[1].time, default=None)


@dataclasses.dataclass(frozen=True)
class Change:
    """One benchmark's row in the baseline and in this run. None where it is absent."""

    name: str
    before: Row | None
    now: Row | None

    @property
    def percent(self) -> float:
        """By how many percent its time, as a ratio to the reference, has grown."""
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
    """The changes for the backend under test, ignoring benchmarks that the user did not select."""
    old, new = ({x.name: x for x in rows if x.role == TESTED} for rows in (before, now))
    for name in {**new, **old}:
        if name in new or not was_left_out(old[name]):
            yield Change(name, old.get(name), new.get(name))
