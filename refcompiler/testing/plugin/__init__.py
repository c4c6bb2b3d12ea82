"""The pytest plugin: options, collection of cases, and verdicts."""

import os
import shlex
import threading
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from refcompiler.errors import first_line
from refcompiler.testing.cases import TIERS
from refcompiler.testing.outcomes import Outcome, Result
from refcompiler.testing.plugin import ops
from refcompiler.testing.plugin.selection import is_in_shard, selection_of
from refcompiler.testing.plugin.session import PROPERTY, SELECTION, Expected, Recorder
from refcompiler.testing.requirements import TRAINING, cited
from refcompiler.testing.results import expectations
from refcompiler.testing.results.layout import printable
from refcompiler.testing.results.validation import parse_shard
from refcompiler.testing.runner import catalog
from refcompiler.testing.runner.isolation import Worker, WorkerError
from refcompiler.testing.runner.target import target_of

pytest_plugins = ["refcompiler.testing.plugin.own_files", "refcompiler.testing.benchmark.plugin"]

_CONTROLLER = "refcompiler_controller_pid"
_EXPECTED = pytest.StashKey[Expected]()
_OTHER_SHARDS = pytest.StashKey[list[pytest.Item]]()
_RECORD = pytest.StashKey[tuple[dict[str, Any], list[str], str]]()
_WORKER = pytest.StashKey[Worker]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("refcompiler", "backend conformance").addoption
    add(
        "--backend",
        default="refcompiler",
        metavar="NAME",
        help="an adapter, a torch.compile backend or module:attribute (default: refcompiler)",
    )
    add(
        "--backend-option",
        action="append",
        default=[],
        metavar="KEY=VALUE",
        help="an option for the backend; may be given several times",
    )
    add("--device", help="such as cpu, cuda:1 or xpu (default: the backend's own accelerator)")
    add(
        "--cpu-references",
        action="store_true",
        help="run eager on the CPU for the references (default: on any device but CUDA)",
    )
    add(
        "--profile",
        action="append",
        default=[],
        metavar="NAME",
        help="a profile to claim, in place of the adapter's; may be given several times",
    )
    add(
        "--op",
        action="append",
        default=[],
        metavar="NAME",
        help="run only the cases that run this op, such as aten.convolution; may be repeated",
    )
    add("--shard", metavar="I/N", help="run only the Ith of N parts, counting from 1")
    add("--tier", choices=TIERS, default="standard", help="how many cases (default: standard)")
    add(
        "--training", action="store_true", help="also check gradients, as if the backend claimed to"
    )
    add(
        "--all-frontends",
        action="store_true",
        help="run every case through each of the backend's frontends",
    )
    add("--report-json", type=Path, metavar="PATH", help="write each case's outcome here")
    add("--label", metavar="TEXT", help="a name for this run in its report, such as a commit")
    add(
        "--expectations",
        type=Path,
        metavar="PATH",
        help="known outcomes (default: expectations/<backend>.txt in the suite, if it exists)",
    )
    add(
        "--update-expectations",
        action="store_true",
        help="make the expectations file match this run, instead of failing on a change",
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
    try:
        if config.getoption("shard") is not None:
            parse_shard(config.getoption("shard"))
    except ValueError as error:
        raise pytest.UsageError(f"--shard: {error}") from None
    ops.wanted_ops(config)  # to refuse a bad name before xdist starts its workers
    if config.getoption("help"):
        return
    shared = getattr(config, "workerinput", None)
    config.stash[_EXPECTED] = expected = Expected(config)
    config.stash[_WORKER] = worker = target_of(config).worker(
        shared["workercount"] if shared else 1
    )
    config.add_cleanup(worker.close)
    if shared is None:
        config.pluginmanager.register(Recorder(config, expected), "refcompiler-recorder")
    elif shared.get(_CONTROLLER) == os.getppid():  # not so on a remote machine
        threading.Thread(target=_close_once_orphaned, args=(worker,), daemon=True).start()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput[_CONTROLLER] = os.getpid()


def _close_once_orphaned(worker: Worker) -> None:
    """xdist's processes linger after their controller is killed, and would keep a case running."""
    controller = os.getppid()
    while os.getppid() == controller:
        time.sleep(0.25)
    worker.close()


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> Any:
    entries = (
        catalog.entries_of(collector.obj, name) if isinstance(collector, pytest.Module) else None
    )
    if entries is None:
        return None
    tiers = TIERS[: TIERS.index(collector.config.getoption("tier")) + 1]
    # A case that is named on the command line runs whatever its tier.
    trains = TRAINING in target_of(collector.config).adapter.claimed_profiles()
    named = {argument.partition("::")[2] for argument in collector.config.args}
    return [
        CaseItem.from_parent(collector, name=entry.id, job=entry.job)
        for entry in entries
        if (entry.tier in tiers and (trains or not entry.training)) or entry.id in named
    ]


@pytest.hookimpl(trylast=True)  # after -k and the like, so that the shards divide what those leave
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    ops.select(config, items)
    if (shard := config.getoption("shard")) is None:
        return
    config.stash[_OTHER_SHARDS] = others = [x for x in items if not is_in_shard(x.name, shard)]
    config.hook.pytest_deselected(items=others)
    items[:] = [item for item in items if is_in_shard(item.name, shard)]


def pytest_collection_finish(session: pytest.Session) -> None:
    config = session.config
    ours, others = (
        [item.name for item in items if isinstance(item, CaseItem)]
        for items in (session.items, config.stash.get(_OTHER_SHARDS, []))
    )
    config.stash[SELECTION] = selection_of(ours, others, config.getoption("all_frontends"))
    if hasattr(config, "workeroutput"):  # xdist's controller collects nothing, and is sent this
        config.workeroutput[PROPERTY] = config.stash[SELECTION]
    # Read the expectations now, so that a bad file stops the run before any case starts.
    for file in {item.path for item in session.items if isinstance(item, CaseItem)}:
        config.stash[_EXPECTED].of(catalog.suite_of(file))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Attach a case's entry to pytest's report, which xdist sends to the controller."""
    if not isinstance(item, CaseItem) or call.when == "teardown":
        return (yield)
    if call.excinfo and _RECORD not in item.stash:  # a skip mark or an exception ended it early
        is_skip = call.excinfo.errisinstance((pytest.skip.Exception, pytest.xfail.Exception))
        outcome = Outcome.SKIPPED if is_skip else Outcome.ERROR
        item.record(Result(outcome, first_line(call.excinfo.value)), call.duration)
    report = yield
    # As an attribute, since JUnit XML would print a user property.
    setattr(report, PROPERTY, item.stash.get(_RECORD, None))
    if report.skipped and isinstance(report.longrepr, tuple):  # name the case's file, not this one
        report.longrepr = (str(item.path), 1, report.longrepr[2])
    return report


class CaseItem(pytest.Item):
    """Runs one case in the worker process, and compares its outcome with the expected one."""

    def __init__(self, *, job: dict[str, str], **arguments: Any) -> None:
        super().__init__(**arguments)
        self.job = job

    @property
    def suite(self) -> Path:
        return catalog.suite_of(self.path)

    def runtest(self) -> None:
        config, started = self.config, time.monotonic()
        job = {**self.job, "all_frontends": config.getoption("all_frontends")}
        try:
            result, output = config.stash[_WORKER].run(job, config.getoption("case_timeout"))
        except WorkerError as error:
            pytest.exit(str(error), pytest.ExitCode.INTERNAL_ERROR)
        surprise = self.record(result, time.monotonic() - started)
        message = printable(result.message)
        self.add_report_section("call", "output", printable(output))
        if surprise and not config.getoption("update_expectations"):
            headline = _headline(printable(surprise), result)
            pytest.fail(f"{headline}\n{message}\n\n{self._commands(result.outcome)}", pytrace=False)
        if result.outcome is Outcome.SKIPPED:
            pytest.skip(message)
        if result.outcome is not Outcome.PASSED:
            pytest.xfail(f"{result.outcome.value}: {message.partition(chr(10))[0]}")

    def record(self, result: Result, seconds: float) -> str | None:
        """Hand the result to the report. Returns why it fails the run, if it does."""
        expected = self.config.stash[_EXPECTED].of(self.suite)
        surprise = expectations.surprise(result.outcome, expected, self.name)
        entry = {
            "id": self.name,
            "outcome": result.outcome.value,
            "as_expected": surprise is None,
            "seconds": round(seconds, 3),
            "message": result.message.encode(errors="backslashreplace").decode(),  # for xdist
            **result.details,
        }
        if result.bound is not None:
            entry.update(error=float(f"{result.error:.3g}"), bound=float(f"{result.bound:.3g}"))
        self.stash[_RECORD] = entry, list(result.unobserved), str(self.suite)
        properties = {
            "outcome": result.outcome.value,
            "requirements": " ".join(result.requirements),
            "violates": " ".join(result.violates),
            **{name: getattr(result, name) for name in ("kind", "severity", "stage")},
        }
        self.user_properties += [(name, text) for name, text in properties.items() if text]
        return surprise

    def _commands(self, outcome: Outcome) -> str:
        """The commands that rerun this case and, where possible, shrink it."""
        words = [f"{os.path.relpath(self.path)}::{self.name}", *target_of(self.config).arguments]
        given = self.config.getoption("expectations")
        known = [f"--expectations={given}"] if given else []
        # `refcompiler conformance` passes the plugin as an argument; plain pytest uses conftest.py.
        is_ours = catalog.PLUGIN in self.config.invocation_params.args
        program = ["refcompiler", "conformance"] if is_ours else ["pytest"]
        known += ["--all-frontends"] * self.config.getoption("all_frontends")
        rerun = f"Rerun: {shlex.join([*program, *words, *known])}"
        if not outcome.is_fault or self.job["name"] != self.name:  # a `Contract` cannot be shrunk
            return rerun
        return f"{rerun}\nShrink: {shlex.join(['refcompiler', 'shrink', *words])}"

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def _headline(surprise: str, result: Result) -> str:
    """Such as "wrong: a critical value fault at first call, violates 1.1 (Values agree...)"."""
    fault = f"a {result.severity} {result.kind} fault" if result.kind else ""
    where = " ".join(filter(None, [fault, result.stage and f"at {result.stage}"]))
    violates = f"violates {cited(result.violates)}" if result.violates else ""
    details = ", ".join(filter(None, [where, violates]))
    return f"{surprise}: {details}" if details else surprise
