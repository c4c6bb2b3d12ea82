"""`--op`: selects the cases that run an op."""

import difflib
from collections.abc import Sequence
from typing import Any

import pytest
import torch

from refcompiler.testing.oracle import dispatch
from refcompiler.testing.runner import catalog, op_usage
from refcompiler.testing.runner.target import target_of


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


def _ops_by_item(config: pytest.Config, items: Sequence[Any]) -> dict[Any, op_usage.Counts]:
    """The built-in cases' ops are cached. A user's may change with files that we do not know of."""
    device, suite = target_of(config).reference_device, catalog.suite_folder()
    found = {}
    if cache := getattr(config, "cache", None):
        built_in = [item for item in items if item.path.is_relative_to(suite)]
        jobs = {item.name: item.job for item in built_in}
        known = op_usage.of_built_in_cases(jobs, device, cache.mkdir(op_usage.CACHE_NAME))
        found = {item: known[item.name] for item in built_in}
    return found | {x: op_usage.of_case(x.job, device) for x in items if x not in found}
