"""What a pytest run keeps from case to case: the expectations, and the report."""

from collections import defaultdict
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import pytest

from refcompiler.errors import first_line
from refcompiler.testing.plugin.selection import Selection, selected_by
from refcompiler.testing.results import expectations, summary
from refcompiler.testing.results.expectations import Expectation, ExpectationsError
from refcompiler.testing.results.expectations_update import update
from refcompiler.testing.results.report import Report
from refcompiler.testing.runner import catalog
from refcompiler.testing.runner.target import target_of

PROPERTY = "conformance"
SELECTION = pytest.StashKey[Selection]()


class Expected:
    """The expectations for each folder of cases, read once."""

    def __init__(self, config: pytest.Config) -> None:
        self._target, given = target_of(config), config.getoption("expectations")
        self._given = given and config.invocation_params.dir / given
        self._must_exist = given and not config.getoption("update_expectations")
        self._read: dict[Path, dict[str, Expectation] | None] = {}
        if given:
            self.of(config.rootpath)
        elif config.getoption("update_expectations"):
            chosen = [config.invocation_params.dir / x.partition("::")[0] for x in config.args]
            if any(map(catalog.is_installed, chosen)):
                default = self.path(catalog.suite_folder())
                start = f"; to keep today's lines, make it a copy of {default}"
                raise pytest.UsageError(
                    "--update-expectations would write inside the installed package. Give "
                    f"--expectations PATH, a file of your own{start if default.exists() else ''}"
                )

    @property
    def facts(self) -> dict[str, str]:
        """The values that the qualifiers in an expectations file are tested against."""
        return {**self._target.environment, "executor": self._target.executor}

    def path(self, folder: Path) -> Path:
        exact = folder / "expectations" / f"{self._target.adapter.name}.txt"
        portable = exact.with_name(exact.name.replace(":", "."))
        return self._given or (exact if exact.exists() else portable)

    def of(self, folder: Path) -> dict[str, Expectation] | None:
        path = self.path(folder)
        if path not in self._read:
            try:
                is_read = self._must_exist or path.exists()
                self._read[path] = expectations.read(path, self.facts) if is_read else None
            except ExpectationsError as error:
                raise pytest.UsageError(str(error)) from None
        return self._read[path]


class Recorder:
    """Gathers the outcomes. Under xdist, only the controller has one."""

    def __init__(self, config: pytest.Config, expected: Expected) -> None:
        self._config, self._target, self._expected = config, target_of(config), expected
        self._ran: dict[Path, list[dict[str, Any]]] = defaultdict(list)  # by folder
        self._notes: list[str] = []
        self._collection_failed = False
        path = None if config.getoption("collectonly") else config.getoption("report_json")
        shard, label = config.getoption("shard"), config.getoption("label")
        self._report = Report(
            path and path.absolute(),
            backend=self._target.adapter.name,
            backend_options=list(self._target.options),
            executor=self._target.executor,
            date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            **({"label": label} if label else {}),
            profiles=self._target.adapter.claimed_profiles(),
            selected_by=selected_by(config),
            tier=config.getoption("tier"),
            **({"shard": shard} if shard else {}),
            environment=self._target.environment,
        )
        try:
            self._report.write(complete=False)
        except OSError as error:
            raise pytest.UsageError(f"--report-json: cannot write {path}: {error}") from None

    def pytest_report_header(self) -> str:
        return str(self._target)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._collection_failed |= report.failed

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if selection := getattr(node, "workeroutput", {}).get(PROPERTY):
            self._config.stash[SELECTION] = selection

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := getattr(report, PROPERTY, None):
            entry, unobserved, folder = found
            self._report.unobserved.update(unobserved)
            self._report.add(entry)
            self._ran[Path(folder)].append(entry)

    def pytest_sessionfinish(self, session: pytest.Session, exitstatus: int) -> None:
        finished = exitstatus in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        selection = self._config.stash.get(SELECTION, None)
        # pytest also finishes after an xdist worker died with its case, or a file did not import.
        if self._collection_failed or not selection or selection["ids"] - self._report.cases.keys():
            finished = False
        if selection and self._config.getoption("shard"):
            self._report.selection = selection["digest"]
        try:
            for path in {self._expected.path(folder) for folder in self._ran}:
                self._reconcile(path)
        except (OSError, ExpectationsError) as error:
            self._notes.append(f"The expectations were not updated: {first_line(error)}")
            session.exitstatus = pytest.ExitCode.USAGE_ERROR
        finally:
            self._report.write(complete=finished and not (session.shouldfail or session.shouldstop))

    def _reconcile(self, path: Path) -> None:
        """Report the file's stale lines or, with `--update-expectations`, rewrite it."""
        folders = [folder for folder in self._ran if self._expected.path(folder) == path]
        stale = self._stale(path, folders) if path.exists() else []
        self._report.stale += [line.key for line in stale]
        if not self._config.getoption("update_expectations"):
            self._notes += [f"{path}, line {x.number}: stale, no case is {x.key}" for x in stale]
            return
        cases = [entry for folder in folders for entry in self._ran[folder]]
        added, removed = update(path, cases, self._expected.facts, {line.key for line in stale})
        self._notes += [f"Removed: {row}" for row in removed]
        self._notes.append(f"Updated {path}: {len(added)} lines added, {len(removed)} removed")

    def _stale(self, path: Path, folders: list[Path]) -> list[expectations.Line]:
        """The lines that match no case in these folders or in the built-in suite, run or not."""
        lines = expectations.lines_of(path, self._expected.facts)
        lines = expectations.stale(lines, self._report.cases)
        for folder in [*folders, catalog.suite_folder()]:
            try:
                known = {entry.id for entry in catalog.entries_in(folder)} if lines else set()
            except (Exception, pytest.skip.Exception) as error:
                self._notes.append(f"Cannot look for stale ids in {folder}: {first_line(error)}")
                return []
            lines = expectations.stale(lines, known)
        return lines

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        report, target = self._report, self._target
        if not report.cases:
            tier = self._config.getoption("tier")
            selection = self._config.stash.get(SELECTION, None)
            if self._config.getoption("op") and selection and not selection["ids"]:
                terminalreporter.write_line(f"No selected case of the {tier} tier runs that op.")
            return
        terminalreporter.section("conformance")
        totals = ", ".join(f"{count} {name}" for name, count in report.totals().items())
        for line in summary.of_run(report.content(), self._config.getoption("verbose") > 0):
            terminalreporter.write_line(line)
        where = "" if target.executor == target.adapter.name else f" on {target.executor}"
        for line in (
            f"Outcomes of {target.adapter.name}{where}: {totals}",
            "Nothing was checked: every case was skipped." * (list(report.totals()) == ["skipped"]),
            summary.blind_spots(report.unobserved),
            *self._notes,
        ):
            if line:
                terminalreporter.write_line(line)
