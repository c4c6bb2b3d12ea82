"""`--op`: selects the cases that run an op, which it learns by running each once in eager."""

import contextlib
import difflib
import hashlib
import itertools
import random
import unittest
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pytest
import torch
from filelock import FileLock

from refcompiler.files import PACKAGE
from refcompiler.testing.cases import Cases
from refcompiler.testing.gradients import WithGradients
from refcompiler.testing.oracle import dispatch
from refcompiler.testing.oracle.references import DtypeRecorder
from refcompiler.testing.runner import catalog
from refcompiler.testing.runner.target import target_of

_BATCH = 200  # cases under one lock, so that xdist's workers learn different ones at once


def wanted_ops(config: pytest.Config) -> set[str]:
    return set(map(_parsed, config.getoption("op")))


def select(config: pytest.Config, items: list[Any]) -> None:
    if wanted := wanted_ops(config):
        ops = _ops_by_item(config, [item for item in items if hasattr(item, "job")])
        kept = {item for item in ops if wanted.intersection(map(_out_of_place, ops[item]))}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]


def _parsed(given: str) -> str:
    """Gives "aten.add" for that, and for `add`, `aten::add_` or `torch.ops.aten.add.Tensor`."""
    parts = dispatch.dotted(given).split(".")
    namespace, name = parts[:2] if parts[1:] else ("aten", *parts)
    # Another namespace's ops may not exist until a case's file is imported.
    if namespace == "aten" and not hasattr(torch.ops.aten, name or "?"):
        near = difflib.get_close_matches(name, list(torch.ops.aten), n=1)
        hint = f"; try aten.{near[0]}" if near else ""
        raise pytest.UsageError(f"--op {given}: PyTorch has no such op{hint}")
    return _out_of_place(f"{namespace}.{name}")


def _out_of_place(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


def _ops_by_item(config: pytest.Config, items: Sequence[Any]) -> dict[Any, list[str]]:
    """The built-in cases' ops are cached. A user's may change with files that we do not know of."""
    device = target_of(config).reference_device
    cache, suite = getattr(config, "cache", None), catalog.suite_folder()
    built_in = [item for item in items if cache and item.path.is_relative_to(suite)]
    found = {item: _ops_of(item.job, device) for item in set(items).difference(built_in)}
    batches = [
        ours[start : start + _BATCH]
        for _, group in itertools.groupby(built_in, lambda item: item.path)
        for ours in [list(group)]
        for start in range(0, len(ours), _BATCH)
    ]
    version = _digest([suite, PACKAGE / "testing"], f"{torch.__version__} {device.type}")
    for batch in random.SystemRandom().sample(batches, len(batches)):
        assert cache is not None
        key, lock = f"refcompiler/ops/{version}", cache.mkdir("refcompiler-locks")
        with FileLock(lock / f"{batch[0].path.stem}-{_digest([], batch[0].name)}"):
            with FileLock(lock / "file"):
                known = cache.get(key, {})
            new = {x.name: _ops_of(x.job, device) for x in batch if not known.get(x.name)}
            if not new.items() <= known.items():
                with FileLock(lock / "file"):
                    cache.set(key, known := {**cache.get(key, {}), **new})
        found.update((item, known[item.name]) for item in batch)
    return found


def _digest(folders: Sequence[Path], text: str) -> str:
    files = [x for folder in folders for x in sorted(folder.rglob("*.*"))]
    sources = (x for x in files if x.suffix in (".py", ".txt") and x.parent.name != "expectations")
    content = b"".join([text.encode(), *map(Path.read_bytes, sources)])
    return hashlib.sha256(content).hexdigest()[:16]


def _ops_of(job: dict[str, str], device: torch.device) -> list[str]:
    """The ops that a case calls, such as `conv2d`, and those that they become: `convolution`."""
    holder = catalog.holder_of(job)
    if not isinstance(holder, Cases):  # a `Contract` cannot run without the backend
        return []
    with contextlib.suppress(unittest.SkipTest, ImportError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        case = holder.get(job["name"], device)
        module, [(args, kwargs)] = case.build(device), case.calls(device, count=1)
        with torch.no_grad(), dispatch.events() as calls, DtypeRecorder() as recorder:
            (WithGradients(module) if case.training else module)(*args, **kwargs)
        return sorted({*recorder.ops, *(dispatch.dotted(call.name) for call in calls)})
    return []
