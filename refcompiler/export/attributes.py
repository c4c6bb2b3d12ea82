"""The Python state that a model's forward can reach: to see what a trace changed, and undo it."""

import collections
import copy
import operator
import pickle
import random
import sys
from collections.abc import Iterable, Iterator
from inspect import getclosurevars, ismemberdescriptor, isroutine
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn

from refcompiler import torch_compat

_MUTABLE = (dict, list, set, collections.deque, np.ndarray)
_BOOKKEEPING = vars(nn.Module()).keys()
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "refcompiler"}


class Snapshot:
    """The tensors, numbers and strings under some roots, each by the Python name that reaches it.

    It looks into containers, submodules, the user's own objects, and the variables that a forward,
    a hook or a stored function refers to.
    """

    def __init__(self, /, **roots: Any) -> None:
        self.values: dict[str, Any] = {
            "Python's random state": hash(random.getstate()),
            "NumPy's random state": repr(np.random.get_state(legacy=False)["state"].get("pos")),
            "PyTorch's seed": torch.initial_seed(),
        }
        self._containers: list[tuple[Any, Any]] = []
        pending, seen = collections.deque(roots.items()), {}
        while pending:
            name, x = pending.popleft()
            if isinstance(x, torch.Tensor | int | float | str | np.number):
                self.values[name] = x
            elif id(x) not in seen:
                seen[id(x)] = x  # holding it keeps its id unique
                pending.extend(self._parts(name, x))

    def _parts(self, name: str, x: Any) -> Iterable[tuple[str, Any]]:
        if isinstance(x, _MUTABLE):
            self._containers.append((x, copy.copy(x)))
        if isinstance(x, np.ndarray):
            return [(name, hash(x.tobytes()))]
        if type(x) in (random.Random, np.random.RandomState, np.random.Generator):
            return [(name, hash(pickle.dumps(x)))]
        if isinstance(x, Iterator) and not _is_users(type(x)):  # a counter, or a list's iterator
            return [(name, f"{x!r} {operator.length_hint(x)}")]
        if isinstance(x, dict):
            return [(f"{name}[{key!r}]", part) for key, part in x.items()]
        if isinstance(x, (tuple, *_MUTABLE)):
            return [(f"{name}[{index}]", part) for index, part in enumerate(x)]
        if isinstance(x, MethodType):
            return [(name, x.__func__), (f"{name}.__self__", x.__self__)]
        if isinstance(x, FunctionType):
            return _variables(x) if _is_users(x) else []
        if isinstance(x, nn.Module):
            tables, hooks = torch_compat.tables_of(x)
            code = [(f"{name}.forward", x) for x in (type(x).forward, type(x), *hooks)]
            return [*self._attributes(name, vars(x), *tables), *code]
        if isinstance(x, type):
            shared = vars(x).items() if _is_users(x) else ()
            return [(f"{x.__name__}.{key}", part) for key, part in shared if _is_data(key, part)]
        if isinstance(x, SimpleNamespace) or _is_users(type(x)):
            members = [key for key, part in vars(type(x)).items() if ismemberdescriptor(part)]
            slots = [(f"{name}.{key}", getattr(x, key, None)) for key in members]
            return [*self._attributes(name, getattr(x, "__dict__", {})), *slots]
        return []

    def _attributes(self, name: str, *tables: dict[str, Any]) -> list[tuple[str, Any]]:
        self._containers += [(table, dict(table)) for table in tables]
        pairs = (pair for table in tables for pair in table.items())
        return [(f"{name}.{key}", part) for key, part in pairs if key not in _BOOKKEEPING]

    def restore(self) -> None:
        """Put back what each container held. Otherwise the model would keep fake tensors."""
        for container, held in self._containers:
            if isinstance(container, np.ndarray):
                if container.tobytes() != held.tobytes():
                    container[...] = held
            elif _ids(container) != _ids(held):
                container.clear()
                (getattr(container, "extend", None) or container.update)(held)


def _ids(container: Any) -> list[int]:
    return [*map(id, container.values() if isinstance(container, dict) else container)]


def _is_users(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] not in _LIBRARIES


def _is_data(key: str, attribute: Any) -> bool:
    return not key.startswith("__") and not isroutine(attribute)


def _variables(function: FunctionType) -> list[tuple[str, Any]]:
    """The outer and global variables that a function names, except other files' functions."""
    try:
        found = getclosurevars(function)
    except ValueError:  # an outer variable has not been assigned yet
        return []
    return [
        (name, x)
        for name, x in {**found.globals, **found.nonlocals}.items()
        if not isroutine(x) or getattr(x, "__module__", None) == function.__module__
    ]
