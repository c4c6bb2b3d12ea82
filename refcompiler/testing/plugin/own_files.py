"""Keeps files of cases apart when they come from several folders."""

from collections.abc import Generator
from typing import Any

import pytest

from refcompiler.testing.runner import importing

_OWNERS = pytest.StashKey[dict[str, tuple[object, pytest.Module]]]()


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector: pytest.Collector) -> Generator[None, Any, Any]:
    if not isinstance(collector, pytest.Module):
        return (yield)
    with importing.own_names(importing.root_of(collector.path)):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(collector: pytest.Module, obj: object) -> Generator[None, Any, Any]:
    """Refuse two cases of one id, of which a report or a saved run would keep only one."""
    made = yield
    owners = collector.config.stash.setdefault(_OWNERS, {})
    for item in made if isinstance(made, list) else ():
        if hasattr(item, "job"):
            holder, first = owners.setdefault(item.name, (obj, collector))
            if holder is not obj:
                raise collector.CollectError(f"{first.path} also has a case {item.name}")
    return made
