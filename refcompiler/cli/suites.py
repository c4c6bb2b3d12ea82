"""`refcompiler conformance` and `refcompiler bench`: the installed suites, from any folder."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from refcompiler.testing.runner import catalog

SUITES = {
    "conformance": "Run the conformance suite. It has pytest's options and exit codes.",
    "bench": "Run the benchmarks, in the same way.",
}


def run(suite: str, arguments: Sequence[str]) -> int:
    root = catalog.suite_folder().parent
    return pytest.main(
        [
            *("-p", catalog.PLUGIN, "-p", __name__, "--strict-markers", f"--rootdir={root}"),
            *("-c", os.devnull),  # ignore the current folder's pytest settings
            f"--confcutdir={root}",  # and any conftest.py above the installed suites
            *("-o", f"cache_dir={Path('.pytest_cache').absolute()}"),
            *("-W", "ignore::pytest.PytestAssertRewriteWarning"),
            str(root / suite),
            *arguments,
        ]
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    """If the user named test paths, drop the suite's. Only pytest can tell paths from values."""
    if len(getattr(config, "args", ())) > 1:  # --help leaves it unset
        del config.args[0]
