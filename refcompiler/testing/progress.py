"""What is known of the running case so far. It is sent ahead, so that a crash does not lose it."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from refcompiler.testing.outcomes import causes

_MARK = "refcompiler_stage"
# A worker runs one case at a time, but a backend may compile on another thread.
_listeners: list[Callable[[dict[str, Any]], None]] = []
_stages = [""]


@contextlib.contextmanager
def listening(listener: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)


def note(**fields: Any) -> None:
    """Announce fields of the case's `Result`."""
    for listener in _listeners:
        listener(fields)


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Name a step of compiling or running. An error, a crash or a hang inside it reports `name`."""
    _stages.append(name)
    note(stage=name)
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_MARK, name)
        raise
    finally:
        _stages.remove(name)
        note(stage=_stages[-1])


def stage_of(error: BaseException) -> str:
    """The innermost stage that an error, or one that it wraps, was raised in."""
    return next((vars(x)[_MARK] for x in reversed([*causes(error)]) if _MARK in vars(x)), "")
