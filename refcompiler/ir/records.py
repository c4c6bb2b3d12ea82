"""Lets an argument be a plain dataclass, which `torch.export` refuses.

A named tuple stands for it while it is flattened. PyTorch's own remedy is to register the class,
but that would change how the caller's process treats the class for good.
"""

import collections
import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

from refcompiler.options.parsers import class_name
from refcompiler.torch_compat import pytree

# Set on a named tuple that takes the place of another class: its "class", and perhaps "fields".
STANDS_FOR = "stands_for"


def stand_in(fields: list[str], stands_for: Mapping[str, Any]) -> Any:
    kind: Any = collections.namedtuple("Record", fields, rename=True)  # type: ignore[misc]
    setattr(kind, STANDS_FOR, stands_for)
    return kind


def fields_of(kind: Any) -> list[str]:
    """A stand-in's field names. Its own may differ, since none may start with an underscore."""
    return getattr(kind, STANDS_FOR).get("fields", kind._fields)


def imported(name: str) -> Any:
    """The class of this qualified name, if it is at the top of a module that is imported."""
    module, _, attribute = name.rpartition(".")
    return vars(sys.modules.get(module, collections)).get(attribute)


@functools.lru_cache(maxsize=256)
def _stand_in_for(original: type, fields: tuple[str, ...]) -> Any:
    kind = stand_in(list(fields), {"class": class_name(original), "fields": list(fields)})
    kind.original = original
    return kind


def as_tuples(nest: Any) -> Any:
    """Replace each dataclass that PyTorch does not know with a stand-in."""

    def convert(x: Any) -> Any:
        if not _is_plain(x):
            return x
        names = dict.fromkeys(
            [*(f.name for f in dataclasses.fields(x)), *getattr(x, "__dict__", ())]
        )
        original: Any = type(x)
        return _stand_in_for(original, tuple(names))(*(as_tuples(getattr(x, n)) for n in names))

    return pytree.tree_map(convert, nest) if any(map(_is_plain, pytree.tree_leaves(nest))) else nest


def _is_plain(x: Any) -> bool:
    return dataclasses.is_dataclass(x) and not isinstance(x, type)


def _is_stand_in(x: Any) -> bool:
    return "fields" in getattr(type(x), STANDS_FOR, ())


def restored(nest: Any) -> Any:
    """Undo `as_tuples`. `__post_init__` does not run, since the values have been through it."""

    def convert(x: Any) -> Any:
        if not _is_stand_in(x):
            return x
        name = getattr(x, STANDS_FOR)["class"]
        if not isinstance(kind := getattr(type(x), "original", None), type):
            kind = imported(name)
        if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
            return x  # the model reads the same fields from it
        record = object.__new__(kind)
        for field, value in zip(fields_of(type(x)), x, strict=True):
            object.__setattr__(record, field, restored(value))
        return record

    has_any = any(map(_is_stand_in, pytree.tree_leaves(nest, is_leaf=_is_stand_in)))
    return pytree.tree_map(convert, nest, is_leaf=_is_stand_in) if has_any else nest
