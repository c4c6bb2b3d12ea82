"""Imports a file of cases from any folder, in pytest's process and in a worker alike."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

_roots: list[Path] = []  # the folders that files were imported from, in order


def address_of(module: ModuleType) -> dict[str, str]:
    """The part of a job from which `module_of` finds this module in another process."""
    file = getattr(module, "__file__", None)
    # A worker's `sys.path` is from before collection, when pytest and conftest.py add to it.
    place = {"file": file, "path": os.pathsep.join(sys.path)} if file else {}
    return {"module": module.__name__, **place}


def module_of(job: Mapping[str, Any]) -> ModuleType:
    if "file" not in job:
        return importlib.import_module(job["module"])
    sys.path[:0] = [folder for folder in job["path"].split(os.pathsep) if folder not in sys.path]
    return import_file(Path(job["file"]), job["module"])


@functools.cache
def import_file(file: Path, known_as: str = "") -> ModuleType:
    """Import a file as pytest does by default or, failing that, under the name `known_as`."""
    root = root_of(file)
    try:
        return _import(file, root)
    except ImportError:
        # pytest's other modes can make a package of a folder that has no __init__.py.
        if len(file.relative_to(root).parts) <= known_as.count(".") < len(file.parents):
            return _import(file, file.parents[known_as.count(".")])
        raise


def root_of(file: Path) -> Path:
    """The folder that a file is imported from: the nearest that is not a package."""
    return next(
        folder
        for folder in file.parents
        if not (folder.name.isidentifier() and (folder / "__init__.py").exists())
    )


def _import(file: Path, root: Path) -> ModuleType:
    if sys.path[0] != str(root):
        sys.path.insert(0, str(root))
    with own_names(root):
        module = importlib.import_module(".".join(file.relative_to(root).with_suffix("").parts))
    if not file.samefile(module.__file__ or os.devnull):
        raise ImportError(f"{file} has the name of another module, {module.__file__}; rename it")
    return module


@contextlib.contextmanager
def own_names(root: Path) -> Iterator[None]:
    """Make imports find `root`'s modules, where an earlier folder had some of the same names.

    Afterwards these have other names, since Dynamo finds a function's globals by module name.
    """
    if root not in _roots:
        _roots.append(root)
    taken = _taken_names(root)
    if not taken:
        yield
        return
    prefix = f"folder{_roots.index(root)}_"

    def take_out(start: str) -> dict[str, ModuleType]:
        tops = {start + name for name in taken}
        names = [name for name in sys.modules if name.partition(".")[0] in tops]
        return {name.removeprefix(start): sys.modules.pop(name) for name in names}

    def put_in(start: str, modules: Mapping[str, ModuleType]) -> None:
        for name, module in modules.items():
            module.__name__ = start + name
            sys.modules[start + name] = module

    others = take_out("")
    put_in("", take_out(prefix))
    sys.path.insert(0, str(root))
    try:
        yield
    finally:
        put_in(prefix, take_out(""))
        sys.modules.update(others)


def _taken_names(root: Path) -> set[str]:
    """The names of `root`'s modules and packages under which another root's are imported."""

    def files(folder: Path, name: str) -> tuple[str, str]:
        return str(folder / f"{name}.py"), str(folder / name / "__init__.py")

    return {
        name
        for name in {path.stem for path in root.iterdir()} & sys.modules.keys()
        if any(map(os.path.isfile, files(root, name)))
        for other in _roots
        if other != root and getattr(sys.modules[name], "__file__", None) in files(other, name)
    }
