"""Finds the saved run to use as a baseline, and computes the changes since."""

import dataclasses
import functools
import os
import re
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from refcompiler.testing.benchmark import runs
from refcompiler.testing.benchmark.runs import Row, Run
from refcompiler.testing.benchmark.variants import TESTED, tested
from refcompiler.testing.runner import catalog
from refcompiler.testing.runner.target import Target

_MOST_MEASUREMENTS = 3
_DEVICE_BOUND = 0.9  # the share of a call's time that the GPU takes, from which the host is moot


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
    again: tuple[tuple[float, float], ...] = ()  # the median and ratio of each further measurement

    @property
    def _is_device_bound(self) -> bool:
        """If so, its time is compared. Eager's follows the host's speed, and so would the ratio."""
        on_device = self.before and self.before.figures.get("device_time")
        if self.before is None or not isinstance(on_device, float):
            return False
        return on_device >= _DEVICE_BOUND * self.before.median

    def _figures(self) -> list[float]:
        """What is compared: the baseline's, and then each measurement's."""
        pairs = [*((row.median, row.ratio) for row in (self.before, self.now) if row), *self.again]
        return [median * 1e3 if self._is_device_bound else ratio for median, ratio in pairs]

    @property
    def percents(self) -> list[float]:
        """By how many percent it has grown, in each measurement."""
        old, *new = self._figures()
        return [100 * (x / old - 1) for x in new] or [0]

    @property
    def percent(self) -> float:
        return statistics.median(self.percents)

    def is_in_doubt(self, gate: float) -> bool:
        """A first measurement decides only if it is well within the gate. Otherwise two agree."""
        if not self.again:
            return self.percent > gate / 2
        over = sum(x > gate for x in self.percents)
        return 2 * over == len(self.percents)

    def fails(self, gate: float) -> bool:
        return self.now is None or self.percent > gate

    def __str__(self) -> str:
        if self.now is None:
            return f"{self.name}: vanished"
        if self.before is None:
            return f"{self.name}: new"
        old, *new = self._figures()
        unit = " ms" * self._is_device_bound
        each = f", the median of {', '.join(f'{x:+.1f}%' for x in self.percents)}" * (len(new) > 1)
        moved = f"{old:.3f} -> {statistics.median(new):.3f}{unit}"
        return f"{self.name}: {moved} ({self.percent:+.1f}%{each})"


def changes(
    before: Iterable[Row], now: Sequence[Row], was_left_out: Callable[[Row], bool]
) -> Iterator[Change]:
    """The changes for the backend under test, ignoring benchmarks that the user did not select."""
    old, new = ({x.name: x for x in rows if x.role == TESTED} for rows in (before, now))
    for name in {**new, **old}:
        if name in new or not was_left_out(old[name]):
            yield Change(name, old.get(name), new.get(name))


def settled(
    found: Iterable[Change],
    gate: float,
    measure: Callable[[Collection[str]], Iterable[tuple[str, float, float]]],
) -> list[Change]:
    """Measure the doubtful changes again. `measure` gives each one's name, median and ratio."""
    by_name = {change.name: change for change in found}
    for _ in range(_MOST_MEASUREMENTS - 1):
        if doubtful := [name for name, change in by_name.items() if change.is_in_doubt(gate)]:
            for name, median, ratio in measure(doubtful):
                again = *by_name[name].again, (median, ratio)
                by_name[name] = dataclasses.replace(by_name[name], again=again)
    return list(by_name.values())
