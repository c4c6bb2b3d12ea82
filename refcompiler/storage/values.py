"""The plain values that an op's arguments and a call's nesting may hold, as JSON."""

import math
from collections.abc import Callable
from typing import Any

import torch

from refcompiler.options import limits

_NAMED = {"dtype": torch.dtype, "layout": torch.layout, "memory_format": torch.memory_format}


def _refuse(value: Any) -> Any:
    raise ValueError(f"the format cannot hold {value!r}")


def encode(value: Any, other: Callable[[Any], Any] = _refuse) -> Any:
    """Encode as JSON. A type that JSON lacks becomes `{tag: content}`; `other` gets the rest."""

    def each(parts: Any) -> list[Any]:
        return [encode(part, other) for part in parts]

    if value is None or type(value) in (bool, int, str):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else {"float": repr(float(value))}
    if isinstance(value, list):
        return each(value)
    if isinstance(value, tuple):
        return {"tuple": each(value)}
    if isinstance(value, dict):
        return {"dict": each(map(list, value.items()))}
    if isinstance(value, complex):
        return {"complex": each([value.real, value.imag])}
    for tag, kind in _NAMED.items():
        if isinstance(value, kind):
            return {tag: str(value).removeprefix("torch.")}
    return other(value)


def decode(tree: Any, other: Callable[[Any], Any] = _refuse, depth: int = 0) -> Any:
    limits.check(depth, limits.MAX_NESTING, "a value's depth of nesting")
    if isinstance(tree, list):
        return [decode(part, other, depth + 1) for part in tree]
    if not isinstance(tree, dict):
        return tree
    [(tag, content)] = tree.items()
    if tag in _NAMED:
        found = vars(torch).get(content)
        return found if isinstance(found, _NAMED[tag]) else _refuse(tree)
    if tag in ("float", "tuple", "dict", "complex"):
        content = decode(content, other, depth + 1)
        makers: Any = {"float": float, "tuple": tuple, "dict": dict}
        return complex(*content) if tag == "complex" else makers[tag](content)
    return other(tree)


def typed(value: Any, kind: Any) -> Any:
    """Return a value read from a file, or raise `ValueError` if it has the wrong type."""
    if not isinstance(value, kind):
        raise ValueError(f"{value!r:.80} is not of the type {getattr(kind, '__name__', kind)}")
    return value
