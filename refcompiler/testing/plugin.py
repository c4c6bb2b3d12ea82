"""The pytest plugin: options, collection of cases, verdicts and the report."""

import os
import shlex
import time
from pathlib import Path
from typing import Any

import pytest

from refcompiler.testing import expectations
from refcompiler.testing.cases import TIERS, Cases
from refcompiler.testing.contracts import Contract
from refcompiler.testing.isolation import Worker, WorkerError
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.report import Report
from refcompiler.testing.target import target_of

_PROPERTY = "conformance"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("refcompiler", "backend conformance").addoption
    add(
        "--backend",
        default="refcompiler",
        metavar="NAME",
        help="an adapter, a torch.compile backend or module:attribute (default: refcompiler)",
    )
    add("--device", help="cpu, cuda or cuda:N (default: the GPU if there is one)")
    add("--tier", choices=TIERS, default="standard", help="how many cases (default: standard)")
    add("--report-json", type=Path, metavar="PATH", help="write each case's outcome here")
    add(
        "--expectations",
        type=Path,
        metavar="PATH",
        help="known outcomes (default: expectations/<backend>.txt beside the cases, if it exists)",
    )
    add(
        "--case-timeout",
        type=float,
        default=300,
        metavar="SECONDS",
        help="when to stop a case and record a timeout (default: 300)",
    )


def pytest_configure(config: pytest.Config) -> None:
    if not 0 < config.getoption("case_timeout") < 1e6:
        raise pytest.UsageError("--case-timeout must be a positive number of seconds, below 1e6")
    if not config.getoption("help"):
        config.pluginmanager.register(_Run(config), "refcompiler-run")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: object) -> Any:
    if isinstance(obj, Cases):
        cases = [(case.id, case.id, case.tier) for case in obj.by_id.values()]
    elif isinstance(obj, type) and issubclass(obj, Contract):
        methods = [m for m in vars(obj) if m.startswith("test_") and callable(getattr(obj, m))]
        cases = [(f"{obj.area}/{m.removeprefix('test_')}", m, obj.tier) for m in methods]
    else:
        return None
    module, config = collector.obj.__name__, collector.config  # type: ignore[attr-defined]
    tiers = TIERS[: TIERS.index(config.getoption("tier")) + 1]
    # A case that is named on the command line runs whatever its tier.
    named = {argument.partition("::")[2] for argument in config.args}
    return [
        CaseItem.from_parent(
            collector, name=case_id, job={"module": module, "holder": name, "name": key}
        )
        for case_id, key, tier in cases
        if tier in tiers or case_id in named
    ]


class CaseItem(pytest.Item):
    def __init__(self, *, job: dict[str, str], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.job = job

    def runtest(self) -> None:
        run: Any = self.config.pluginmanager.get_plugin("refcompiler-run")
        expected = run.expectations_beside(self.path)
        started = time.monotonic()
        try:
            result, output = run.worker.run(self.job, self.config.getoption("case_timeout"))
        except WorkerError as error:
            pytest.exit(str(error), pytest.ExitCode.INTERNAL_ERROR)
        surprise = expectations.surprise(result.outcome, expected, self.name)
        entry = {
            "id": self.name,
            "outcome": result.outcome.value,
            "as_expected": surprise is None,
            "seconds": round(time.monotonic() - started, 3),
            "message": result.message,
        }
        if result.bound is not None:
            entry.update(error=float(f"{result.error:.3g}"), bound=float(f"{result.bound:.3g}"))
        self.user_properties.append((_PROPERTY, entry))
        self.add_report_section("call", "output", output)
        if surprise:
            pytest.fail(f"{surprise}: {result.message}\n\nRerun: {self._command()}", pytrace=False)
        if result.outcome is Outcome.SKIPPED:
            pytest.skip(result.message)
        if result.outcome is not Outcome.PASSED:
            pytest.xfail(f"{result.outcome.value}: {result.message.partition(chr(10))[0]}")

    def _command(self) -> str:
        target = target_of(self.config)
        node = f"{os.path.relpath(self.path)}::{self.name}"
        return shlex.join(
            ["pytest", node, "--backend", target.backend, "--device", str(target.device)]
        )

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


class _Run:
    """The state of one pytest process. Under xdist, the controller alone keeps the report."""

    def __init__(self, config: pytest.Config) -> None:
        self._config, self._target = config, target_of(config)
        self._expected: dict[Path, dict[str, expectations.Expectation] | None] = {}
        shared = getattr(config, "workerinput", None)
        threads = shared and max((os.cpu_count() or 1) // shared["workercount"], 1)
        self.worker = Worker(self._target.backend, str(self._target.device), threads)
        self._report: Report | None = None
        if shared is None:
            self._start_report()

    def _start_report(self) -> None:
        config, target = self._config, self._target
        if (given := config.getoption("expectations")) is not None:
            self._read_expectations(given)  # a bad file stops the run before it starts
        path = None if config.getoption("collectonly") else config.getoption("report_json")
        self._report = Report(
            path and path.absolute(),
            backend=target.adapter.name,
            executor=target.executor,
            tier=config.getoption("tier"),
            environment=target.environment,
        )
        try:
            self._report.write(complete=False)
        except OSError as error:
            raise pytest.UsageError(f"--report-json: cannot write {path}: {error}") from None

    def expectations_beside(self, cases: Path) -> dict[str, expectations.Expectation] | None:
        given = self._config.getoption("expectations")
        path = given or cases.parent / "expectations" / f"{self._target.adapter.name}.txt"
        if path not in self._expected:
            self._expected[path] = (
                self._read_expectations(path) if given or path.is_file() else None
            )
        return self._expected[path]

    def _read_expectations(self, path: Path) -> dict[str, expectations.Expectation]:
        try:
            facts = {**self._target.environment, "executor": self._target.executor}
            return expectations.read(path, facts)
        except expectations.ExpectationsError as error:
            raise pytest.UsageError(str(error)) from None

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for path in {item.path for item in session.items if isinstance(item, CaseItem)}:
            self.expectations_beside(path)

    def pytest_report_header(self) -> str:
        return str(self._target)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        entry: Any = dict(report.user_properties).get(_PROPERTY)
        if self._report and entry and report.when == "call":
            self._report.add(entry)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        self.worker.stop()
        if self._report:
            finished = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
            self._report.write(complete=finished and not (session.shouldfail or session.shouldstop))

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._report and self._report.cases:
            totals = ", ".join(f"{count} {name}" for name, count in self._report.totals().items())
            target = self._target
            terminalreporter.write_line(
                f"Outcomes of {target.adapter.name} on {target.executor}: {totals}"
            )
