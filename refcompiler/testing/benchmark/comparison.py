"""Points pytest-benchmark at a baseline from the same hardware, and enforces `--bench-gate`."""

import functools
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import pytest

from refcompiler.testing.benchmark import baselines, latency, runs, tables
from refcompiler.testing.benchmark.runs import Row, Run
from refcompiler.testing.benchmark.variants import TESTED
from refcompiler.testing.runner import catalog
from refcompiler.testing.runner.target import target_of

_STORES = ("benchmark_compare", "benchmark_save", "benchmark_autosave")
_UNTIMED = ("benchmark_skip", "collectonly", "setuponly", "showfixtures", "show_fixtures_per_test")


class Comparison:
    """Rewrites pytest-benchmark's options, so it must be created before that plugin reads them."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._gate = config, config.getoption("bench_gate")
        self._baseline: tuple[Path, Run] | None = None
        self._deselected: set[str] = set()
        self._notes: list[str] = []
        self._lines: list[str] = []
        option = config.option
        if self._gate is not None:
            is_off = option.benchmark_disable and not option.benchmark_enable
            if is_off or option.benchmark_skip or getattr(option, "dist", "no") != "no":
                raise pytest.UsageError(
                    "--bench-gate needs timings, which -n, --benchmark-disable and "
                    "--benchmark-skip turn off; --bench-jobs compiles in parallel"
                )
            option.benchmark_compare = option.benchmark_compare or True
        if any(map(config.getoption, _STORES)):
            self._choose_storage(option)

    @functools.cached_property
    def _machine(self) -> dict[str, Any]:
        return baselines.machine_of(target_of(self._config))

    @functools.cached_property
    def _files(self) -> set[str]:
        """The names of the files that the command line covers."""
        given = [Path(argument.partition("::")[0]) for argument in self._config.args]
        return {file.name for path in given for file in (path, *catalog.python_files(path))}

    def _choose_storage(self, option: Any) -> None:
        root = option.benchmark_storage.removeprefix("file://")
        if "://" in root:
            raise pytest.UsageError(
                f"--benchmark-storage {root}: bench/ keeps its runs in a folder"
            )
        storage = Path(root) / baselines.folder_name(self._machine)
        option.benchmark_storage = str(storage)
        if not option.benchmark_compare:
            return
        if option.benchmark_compare is True:
            # Runs of different models and folders share the storage.
            self._baseline = baselines.latest(
                self._machine, storage, self._notes.append, lambda row: row.file in self._files
            )
        else:
            self._baseline = self._named(option.benchmark_compare, storage)
        if self._baseline is not None:
            option.benchmark_compare = str(self._baseline[0].absolute())
            return
        option.benchmark_compare = option.benchmark_compare_fail = None
        if not (option.benchmark_save or option.benchmark_autosave):
            option.benchmark_save = "first"
        self._notes.append(
            f"There is no earlier run of {self._machine['backend']} on {self._machine['hardware']}"
            f", so nothing was compared. This run is saved in {storage} as a baseline."
        )

    def _named(self, name: str, storage: Path) -> tuple[Path, Run]:
        saved = (path for path in storage.rglob("*.json") if path.name.startswith(name))
        path = Path(name) if Path(name).is_file() else max(saved, default=None)
        if path is None:
            raise pytest.UsageError(
                f"--benchmark-compare={name}: no such file, nor run in {storage}"
            )
        try:
            run = runs.read(path)
        except runs.RunError as error:
            raise pytest.UsageError(str(error)) from None
        if why := baselines.difference(self._machine, run.machine):
            raise pytest.UsageError(f"cannot compare with {path}: {why}")
        if self._gate is not None and not any(row.file in self._files for row in run.rows):
            raise pytest.UsageError(f"cannot compare with {path}: it timed other workloads")
        return path, run

    @pytest.hookimpl(optionalhook=True, tryfirst=True)
    def pytest_benchmark_generate_machine_info(self) -> dict[str, Any]:
        return dict(self._machine)

    def pytest_deselected(self, items: list[pytest.Item]) -> None:
        self._deselected.update(item.name for item in items)

    def _was_left_out(self, row: Row) -> bool:
        """Whether the command line excludes this baseline row, which may then be absent."""
        given = [argument.partition("::") for argument in self._config.args]
        whole = [Path(path) for path, _, test in given if not test]
        is_covered = any(path.name == row.file or path.suffix != ".py" for path in whole)
        return row.name in self._deselected or not is_covered

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        timed = self._config._benchmarksession.benchmarks  # type: ignore[attr-defined]
        rows = runs.rows_of(x.as_dict(include_data=False) for x in timed if x and not x.has_error)
        self._lines = list(tables.summary(rows))
        if session.exitstatus == pytest.ExitCode.OK and (why := self._untimed(session, rows)):
            self._lines.append(why)
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
            return
        if self._baseline is not None and not self._config.getoption("collectonly"):
            is_ok = self._compare(session, *self._baseline, rows)
            if not is_ok and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if (path := self._config.getoption("bench_chart")) and tables.latencies(rows):
            from refcompiler.testing.benchmark import chart

            try:
                chart.write(path, rows, f"Median latency on {self._machine['hardware']}")
                self._notes.append(f"Wrote {path}")
            except OSError as error:
                self._notes.append(f"--bench-chart: cannot write {path}: {error}")
                session.exitstatus = pytest.ExitCode.USAGE_ERROR

    def _untimed(self, session: pytest.Session, rows: list[Row]) -> str | None:
        """Why a run that was meant to time the backend must not pass, if it did not."""
        option, timing = self._config.option, self._config._benchmarksession  # type: ignore[attr-defined]
        is_off = option.benchmark_disable and not option.benchmark_enable
        are_ours = {"submit" in getattr(item, "fixturenames", ()) for item in session.items}
        is_bench = option.bench_cases or self._gate is not None or are_ours == {True}
        if not is_bench or is_off or any(getattr(option, name, False) for name in _UNTIMED):
            return None
        if timing.disabled:
            return (
                "Nothing was timed, since -n turns timing off. --bench-jobs compiles in parallel."
            )
        if not any(timing.benchmarks):
            return "Nothing was timed. To time cases of your own under pytest, give --bench-cases."
        asked = {row[2].role for row in map(latency.planned, session.items) if row}
        if TESTED in asked - {row.role for row in rows}:
            return "The backend was not timed: it skipped every workload, and -rs says why."
        return None

    def _compare(self, session: pytest.Session, path: Path, before: Run, rows: list[Row]) -> bool:
        changes = list(baselines.changes(before.rows, rows, self._was_left_out))

        def measure(names: Collection[str]) -> Iterator[tuple[str, float, float]]:
            if reporter := self._config.pluginmanager.get_plugin("terminalreporter"):
                reporter.write_line(f"\nMeasuring again: {', '.join(names)}")
            items = [item for item in session.items if item.name in names]
            return latency.measure_again(self._config, items)

        if self._gate is not None and session.exitstatus != pytest.ExitCode.INTERRUPTED:
            changes = baselines.settled(changes, self._gate, measure)
        self._lines += [f"Ratios to the reference, against {path}:", *(f"  {x}" for x in changes)]
        if self._gate is None:
            return True
        failures = [change for change in changes if change.fails(self._gate)]
        verdict = f"The gate of {self._gate:g}% {'failed:' if failures else 'passed.'}"
        self._lines += [verdict, *(f"  {change}" for change in failures)]
        return not failures

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._lines:
            terminalreporter.section("bench")
            for line in (*self._lines, *self._notes):
                terminalreporter.write_line(line)
