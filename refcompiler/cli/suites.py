"""`refcompiler conformance` and `refcompiler bench`: the installed suites, from any folder."""

import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from refcompiler.testing import catalog

SUITES = {
    "conformance": "Run the conformance suite. It has pytest's options and exit codes.",
    "bench": "Run the benchmarks, in the same way.",
}


def run(suite: str, arguments: Sequence[str]) -> int:
    root = catalog.suite_folder().parent
    files = [Path(word.partition("::")[0]) for word in arguments if not word.startswith("-")]
    names_a_file = any(file.suffix == ".py" for file in files)
    return pytest.main(
        [
            *("-p", catalog.PLUGIN, "--strict-markers", f"--rootdir={root}"),
            *("-c", os.devnull),  # the folder's own pytest settings are for its own tests
            f"--confcutdir={root}",  # and so is a conftest.py above the environment
            *("-o", f"cache_dir={Path('.pytest_cache').absolute()}"),
            *("-W", "ignore::pytest.PytestAssertRewriteWarning"),
            *([] if names_a_file else [str(root / suite)]),
            *arguments,
        ]
    )
