"""The pytest plugin: options, collection of cases, and verdicts."""

import os
import shlex
import time
import zlib
from pathlib import Path
from typing import Any

import pytest

from refcompiler.testing.cases import TIERS
from refcompiler.testing.outcomes import Outcome
from refcompiler.testing.plugin.session import PROPERTY, Expected, Recorder
from refcompiler.testing.results import expectations
from refcompiler.testing.results.merging import parse_shard
from refcompiler.testing.runner import catalog
from refcompiler.testing.runner.isolation import Worker, WorkerError
from refcompiler.testing.runner.target import target_of

pytest_plugins = ["refcompiler.testing.benchmark.plugin"]

_EXPECTED = pytest.StashKey[Expected]()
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
    add("--device", help="cpu, cuda or cuda:N (default: the GPUs, if there are any)")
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


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str) -> Any:
    entries = (
        catalog.entries_of(collector.obj, name) if isinstance(collector, pytest.Module) else None
    )
    if entries is None:
        return None
    tiers = TIERS[: TIERS.index(collector.config.getoption("tier")) + 1]
    # A case that is named on the command line runs whatever its tier.
    trains = collector.config.getoption("training") or target_of(collector.config).adapter.training
    named = {argument.partition("::")[2] for argument in collector.config.args}
    return [
        CaseItem.from_parent(collector, name=entry.id, job=entry.job)
        for entry in entries
        if (entry.tier in tiers and (trains or not entry.training)) or entry.id in named
    ]


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if (shard := config.getoption("shard")) is None:
        return
    index, count = parse_shard(shard)
    # Shard by a hash of the name, so that machines agree even if they collect different cases.
    is_ours = [zlib.crc32(item.name.encode()) % count == index - 1 for item in items]
    config.hook.pytest_deselected(
        items=[x for x, ours in zip(items, is_ours, strict=True) if not ours]
    )
    items[:] = [item for item, ours in zip(items, is_ours, strict=True) if ours]


def pytest_collection_finish(session: pytest.Session) -> None:
    # Read the expectations now, so that a bad file stops the run before any case starts.
    for file in {item.path for item in session.items if isinstance(item, CaseItem)}:
        session.config.stash[_EXPECTED].of(catalog.suite_of(file))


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
        expected = config.stash[_EXPECTED].of(self.suite)
        surprise = expectations.surprise(result.outcome, expected, self.name)
        entry = {
            "id": self.name,
            "outcome": result.outcome.value,
            "as_expected": surprise is None,
            "seconds": round(time.monotonic() - started, 3),
            "message": (message := _printable(result.message)),
        }
        if result.bound is not None:
            entry.update(error=float(f"{result.error:.3g}"), bound=float(f"{result.bound:.3g}"))
        self.user_properties.append((PROPERTY, (entry, result.unobserved, str(self.suite))))
        self.add_report_section("call", "output", _printable(output))
        if surprise and not config.getoption("update_expectations"):
            pytest.fail(f"{surprise}: {message}\n\n{self._commands(result.outcome)}", pytrace=False)
        if result.outcome is Outcome.SKIPPED:
            pytest.skip(message)
        if result.outcome is not Outcome.PASSED:
            pytest.xfail(f"{result.outcome.value}: {message.partition(chr(10))[0]}")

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


def _printable(text: str) -> str:
    """Escape lone surrogates, which xdist cannot send."""
    return text.encode(errors="backslashreplace").decode()
