"""Checks and normalises one option's value. A `ValueError` says what was expected."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch

from refcompiler.torch_compat import OpOverload, OpOverloadPacket

HALF_FLOATS = frozenset({torch.float16, torch.bfloat16})


def flag(value: Any) -> bool:
    if value not in (True, False):
        raise ValueError("expected True or False")
    return bool(value)


def integer(low: int, high: int | None = None) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        if type(value) is not int or value < low or (high is not None and value > high):
            bounds = f"of {low} or more" if high is None else f"from {low} to {high}"
            raise ValueError(f"expected an integer {bounds}")
        return value

    return parse


def device(value: Any) -> torch.device:
    if isinstance(value, dict) and "gpu_id" in value:
        value = value["gpu_id"]
    try:
        found = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except (RuntimeError, TypeError):
        raise ValueError("expected a device such as 'cuda:0' or 'cpu'") from None
    if found.type == "cpu":
        return torch.device("cpu")
    if found.type != "cuda":
        raise ValueError("expected a CUDA device or the CPU")
    if (found.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"PyTorch sees {torch.cuda.device_count()} CUDA devices")
    return found if found.index is not None else torch.device("cuda", torch.cuda.current_device())


def _members(value: Any) -> list[Any]:
    single = isinstance(value, str | OpOverloadPacket) or not isinstance(value, Iterable)
    return [value] if single else list(value)


def _operator(op: Any) -> Any:
    found = op
    if isinstance(op, str):
        path = op.removeprefix("torch.ops.").replace("::", ".").split(".")
        found = torch.ops
        for name in path:
            found = getattr(found, name, None)
    if not isinstance(found, OpOverload | OpOverloadPacket):
        raise ValueError(f"{op!r} is not an operator; write it like 'torch.ops.aten.add.Tensor'")
    return found


def operators(value: Any) -> frozenset[OpOverload]:
    """Resolve names and op objects. An op given without an overload stands for all of them."""
    overloads = []
    for op in map(_operator, _members(value)):
        is_packet = isinstance(op, OpOverloadPacket)
        overloads += [getattr(op, name) for name in op.overloads()] if is_packet else [op]
    return frozenset(overloads)


def operators_as_given(value: Any) -> tuple[Any, ...]:
    return tuple(sorted(map(_operator, _members(value)), key=str))


def patterns(value: Any) -> tuple[re.Pattern[str], ...]:
    try:
        return tuple(sorted(map(re.compile, _members(value)), key=lambda found: found.pattern))
    except (re.error, TypeError) as error:
        raise ValueError(f"expected regular expressions: {error}") from None


def half_float(value: Any) -> torch.dtype:
    if not isinstance(value, torch.dtype) or value not in HALF_FLOATS:
        raise ValueError("expected torch.float16 or torch.bfloat16")
    return value


def positive(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError("expected a positive number")
    return float(value)


def one_of(*words: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value not in words:
            raise ValueError(f"expected {' or '.join(map(repr, words))}")
        return value

    return parse


def folder(value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or not value or "\0" in str(value):
        raise ValueError("expected a folder's path")
    return Path(value).expanduser().absolute()


def of_kind(is_right: Callable[[Any], bool], what: str) -> Callable[[Any], tuple[Any, ...]]:
    def parse(value: Any) -> tuple[Any, ...]:
        members = tuple(_members(value))
        if not all(map(is_right, members)):
            raise ValueError(f"expected {what}")
        return members

    return parse


def class_name(kind: type | str) -> str:
    """The qualified name of a class, as `torch.export` records it."""
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__qualname__}"


def modules(value: Any) -> frozenset[str]:
    members = _members(value)
    if not all(isinstance(member, str | type) for member in members):
        raise ValueError("expected module classes, their qualified names or submodule paths")
    return frozenset(map(class_name, members))
