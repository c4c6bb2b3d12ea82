"""Reads a saved benchmark run: pytest-benchmark's JSON, with our figures in `extra_info`."""

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

from refcompiler.errors import RefCompilerError

SCHEMA = 1


class RunError(RefCompilerError):
    """A file is not a run of `bench/`."""


@dataclasses.dataclass(frozen=True)
class Row:
    """One benchmark of a run: a workload timed with one variant."""

    name: str  # of the pytest test
    file: str
    workload: str
    variant: str
    role: str
    median: float
    ratio: float  # median / the reference's median in the same run
    figures: Mapping[str, Any]

    @property
    def queued(self) -> float | None:
        """The mean time of calls issued without waiting. Older runs lack it."""
        return self.figures.get("queued")

    @property
    def is_latency(self) -> bool:
        return "stages" not in self.figures


@dataclasses.dataclass(frozen=True)
class Run:
    machine: Mapping[str, Any]
    time: datetime
    rows: list[Row]


def is_run(path: Path) -> bool:
    """Whether the file is pytest-benchmark's JSON, as opposed to a conformance report."""
    try:
        return "machine_info" in json.loads(path.read_bytes())
    except (OSError, ValueError, TypeError, RecursionError):
        return False


def read(path: Path) -> Run:
    try:
        content = json.loads(path.read_bytes())
        machine = content["machine_info"]
        if type(schema := machine.get("refcompiler_schema")) is not int:
            raise ValueError("refcompiler's bench/ did not write it")
        if not 1 <= schema <= SCHEMA:
            raise ValueError(f"it has schema {schema}, and this release reads up to {SCHEMA}")
        time = datetime.fromisoformat(content["datetime"]).astimezone()
        return Run(machine, time, rows_of(content["benchmarks"]))
    except KeyError as error:
        raise RunError(f"cannot read the benchmark run {path}: it lacks {error}") from None
    except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise RunError(f"cannot read the benchmark run {path}: {error}") from None


def rows_of(benchmarks: Iterable[Mapping[str, Any]]) -> list[Row]:
    """Convert pytest-benchmark's entries to rows, skipping any that bench/ did not record."""
    rows = []
    for entry in benchmarks:
        if "contestant" not in (figures := entry["extra_info"]):
            continue
        file = entry["fullname"].partition("::")[0].rpartition("/")[2]
        words = entry["name"], file, entry["group"], figures["contestant"], figures["role"]
        numbers = entry["stats"]["median"], figures["ratio"]
        if not all(isinstance(word, str) for word in words):
            raise ValueError(f"{entry['name']} has a name, group or role that is not text")
        if not all(isinstance(x, int | float) and 0 < x < math.inf for x in numbers):
            raise ValueError(f"{entry['name']} has a median or ratio that is not a positive number")
        rows.append(Row(*words, *numbers, figures))
    return rows
