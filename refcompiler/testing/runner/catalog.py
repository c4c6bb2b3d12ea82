"""Lists the cases of a suite, without using pytest."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, TypeGuard

from refcompiler.errors import OptionError, first_line
from refcompiler.files import PACKAGE
from refcompiler.testing.cases import TIERS, Cases
from refcompiler.testing.contracts import Contract
from refcompiler.testing.runner import importing

PLUGIN = "refcompiler.testing.plugin"
_SUITE = "conformance"
_PROJECT_FILES = (".git", "pyproject.toml", "pytest.ini")


class Entry(NamedTuple):
    id: str
    tier: str
    job: dict[str, str]  # how a worker finds it
    training: bool


def entries_of(module: ModuleType, name: str) -> list[Entry] | None:
    """The cases in a module attribute, or None unless it is a `Cases` or a `Contract` subclass."""
    holder = getattr(module, name, None)
    if isinstance(holder, Cases):
        cases = [(case.id, case.id, case.tier, case.training) for case in holder.by_id.values()]
    elif _is_contract(holder):
        ids = _contract_ids(holder, module)
        cases = [(case_id, test, holder.tier, False) for test, case_id in ids.items()]
    else:
        return None
    address = importing.address_of(module)
    return [
        Entry(case_id, tier, {**address, "holder": name, "name": key}, training)
        for case_id, key, tier, training in cases
    ]


def holder_of(job: Mapping[str, Any]) -> Any:
    """The `Cases` or the `Contract` subclass that an entry's job names."""
    return getattr(importing.module_of(job), job["holder"])


def _is_contract(value: object) -> TypeGuard[type[Contract]]:
    return isinstance(value, type) and issubclass(value, Contract)


def _tests_of(contract: type[Contract]) -> list[str]:
    """Its test methods in the order of definition, the inherited ones first."""
    names = dict.fromkeys(name for base in reversed(contract.__mro__) for name in vars(base))
    return [x for x in names if x.startswith("test_") and callable(getattr(contract, x))]


def _contract_ids(contract: type[Contract], module: ModuleType) -> dict[str, str]:
    """The case id of each test method."""
    if not hasattr(contract, "area"):
        if _tests_of(contract) and not contract.__subclasses__():
            raise ValueError(f"{contract.__name__} has tests, but no `area` to start their ids")
        return {}  # a base class, whose tests run in its subclasses
    if contract.tier not in TIERS:
        raise ValueError(f"{contract.__name__} has the tier {contract.tier!r}, not one of {TIERS}")
    # Classes of one area that share a test are told apart by name. Their base keeps the short id.
    shared = {
        test
        for other in filter(_is_contract, vars(module).values())
        if getattr(other, "area", None) == contract.area and not issubclass(other, contract)
        for test in _tests_of(other)
    }
    return {
        test: "/".join(
            [contract.area, *[contract.__name__] * (test in shared), test.removeprefix("test_")]
        )
        for test in _tests_of(contract)
    }


def entries_in(path: Path) -> Iterator[Entry]:
    """The cases of every tier, in a file or in a suite's test files."""
    for file in sorted(_files_in(path.resolve())) if path.is_dir() else [path.resolve()]:
        module = importing.import_file(file)
        for name in list(vars(module)):
            yield from entries_of(module, name) or ()


def _files_in(suite: Path) -> Iterator[Path]:
    """A folder's test files, and those below it that share its expectations."""
    for file in python_files(suite):
        if file.stem.startswith("test_") or file.stem.endswith("_test"):
            is_part = suite_of(file) == suite and b"refcompiler" in file.read_bytes()
            if file.parent == suite or is_part or _is_built_in(suite):
                yield file


def python_files(folder: Path) -> Iterator[Path]:
    """The Python files below a folder, but for those in hidden folders and in environments."""
    for parent, folders, files in os.walk(folder):
        is_environment = "pyvenv.cfg" in files or "conda-meta" in folders
        folders[:] = [name for name in folders if not (is_environment or name.startswith("."))]
        yield from (Path(parent, name) for name in files if name.endswith(".py"))


def find(name: str) -> Entry:
    """Find a case by its id in the built-in suite, or by `file.py::id`."""
    file, _, case_id = name.rpartition("::")
    if file and not Path(file).exists():
        raise OptionError(f"there is no file {file}")
    try:
        known = {entry.id: entry for entry in entries_in(Path(file) if file else suite_folder())}
    except Exception as error:
        raise OptionError(f"cannot import {file or 'the suite'}: {first_line(error)}") from error
    if case_id not in known:
        near = difflib.get_close_matches(case_id, known, n=3)
        hint = f"; try {' or '.join(near)}" * bool(near)
        raise OptionError(f"no case has the id {case_id!r}{hint}")
    return known[case_id]


def suite_folder() -> Path:
    """The built-in suite's folder: inside the package once installed, beside it in a checkout."""
    return next(p for p in (PACKAGE / _SUITE, PACKAGE.parent / _SUITE) if p.is_dir())


def suite_of(file: Path) -> Path:
    """The folder of the suite that a file of cases belongs to. It holds `expectations/`."""
    for folder in file.parents:
        if (folder / "expectations").is_dir() or _is_built_in(folder):
            return folder
        if folder.name.startswith(".") or any((folder / x).exists() for x in _PROJECT_FILES):
            break
    return file.parent


def _is_built_in(folder: Path) -> bool:
    """Whether this is `conformance/` or a copy of it."""
    return folder.name == _SUITE and (folder / "ops" / "opinfo_index.txt").exists()


def is_installed(path: Path) -> bool:
    """Whether a path is inside the package, where the next upgrade replaces everything."""
    return path.resolve().is_relative_to(PACKAGE.resolve())
