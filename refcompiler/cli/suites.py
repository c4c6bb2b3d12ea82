"""`refcompiler conformance`, `check` and `bench`: the installed suites, from any folder."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import pytest

from refcompiler.errors import OptionError
from refcompiler.files import replace_file
from refcompiler.testing.runner import catalog, own_models

SUITES = {
    "conformance": "Run the conformance suite. It has pytest's options and exit codes.",
    "check": "Check a model of your own, as module:factory or a .pt2, in the same way.",
    "bench": "Run the benchmarks, or time your own model or workloads, in the same way.",
}

_CACHE = ".pytest_cache"
_CHECK_USAGE = """usage: refcompiler check MODEL... [--backend NAME] [--report-json PATH] [...]

MODEL is a .pt2 file, or module:factory for a function that returns (model, args).
`refcompiler conformance --help` lists the options."""

# A model gets a file of cases, so that xdist, a rerun and `shrink` find it as they do any other.
_MODEL_FILE = """from refcompiler.testing.runner.own_models import cases_of

cases = cases_of({!r}, {!r})
"""


def run(suite: str, arguments: Sequence[str]) -> int:
    if suite == "check" and {"-h", "--help"}.intersection(arguments):
        print(_CHECK_USAGE)
        return 0
    root = catalog.suite_folder().parent
    fixed = [
        *("-p", catalog.PLUGIN, "-p", __name__, "--strict-markers", f"--rootdir={root}"),
        *("-c", os.devnull),  # ignore the current folder's pytest settings
        f"--confcutdir={root}",  # and any conftest.py above the installed suites
        *("-o", f"cache_dir={Path(_CACHE).absolute()}"),
        *("-W", "ignore::pytest.PytestAssertRewriteWarning"),
        *["--bench-cases"] * (suite == "bench"),
        str(root / ("bench" if suite == "bench" else "conformance")),
    ]
    plugins: list[object] = [_Check()] * (suite == "check")
    try:
        return pytest.main([*fixed, *arguments], [*plugins, _OwnWork(root)])
    except _OwnWork as own:
        options = own.options
    # Outside the handler, or each failure of the run would be printed as caused by `_OwnWork`.
    return pytest.main([*fixed, *options, *arguments], plugins)


class _OwnWork(Exception):
    """Stops pytest as it starts, if it was given the user's own work, which needs more options."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.options: list[str] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self, early_config: pytest.Config) -> None:
        given = early_config.known_args_namespace.file_or_dir[1:]
        paths = [Path(os.path.abspath(word.partition("::")[0])) for word in given]
        if given and all(map(own_models.is_model, given)):
            # Their files of cases lie in the user's project, whose conftest.py is for other tests.
            self.options = ["--rootdir=.", "--noconftest"]
        elif not all(path.is_relative_to(self.root) for path in paths):
            with contextlib.suppress(ValueError):  # they are on several drives
                self.options = [f"--rootdir={os.path.commonpath([Path.cwd(), *paths])}"]
        if self.options:
            raise self


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """If the user named tests or models, drop the suite. Only pytest can tell them from values."""
    given = getattr(config, "args", [])[1:]  # --help leaves it unset
    is_check = any(isinstance(x, _Check) for x in config.invocation_params.plugins or ())
    if is_check and not (given and all(map(own_models.is_model, given))):
        others = [f"{word} is not a model" for word in given if not own_models.is_model(word)]
        raise pytest.UsageError("\n".join([*others, _CHECK_USAGE]))
    models = list(dict.fromkeys(filter(own_models.is_model, given)))
    if models and config.getoption("update_expectations") and not config.getoption("expectations"):
        raise pytest.UsageError("for a model, --update-expectations needs --expectations PATH")
    try:
        files = _files_for(models, config.invocation_params.dir)
    except (OptionError, OSError) as error:
        raise pytest.UsageError(str(error)) from None
    if given:
        config.args[:] = [files.get(word, word) for word in given]


def _files_for(models: Sequence[str], folder: Path) -> dict[str, str]:
    files: dict[str, str] = {}
    for model in models:
        own_models.cases_of(model, str(folder))  # to refuse a bad one before any case runs
        name = re.sub(r"\W", "_", own_models.name_of(model))
        file = folder / _CACHE / "refcompiler" / f"model_{name}.py"
        if str(file) in files.values():
            raise OptionError(f"{model} has the name of another of the models; rename one")
        file.parent.mkdir(parents=True, exist_ok=True)
        replace_file(file.with_name(".gitignore"), b"*\n")
        replace_file(file, _MODEL_FILE.format(model, str(folder)).encode())
        files[model] = str(file)
    return files


class _Check:
    """Fails a check in which every case was skipped."""

    ran = skipped = False

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        is_skip = report.skipped and not hasattr(report, "wasxfail")
        self.skipped |= is_skip
        self.ran |= report.when == "call" and not is_skip

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self.skipped and not self.ran and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.NO_TESTS_COLLECTED
