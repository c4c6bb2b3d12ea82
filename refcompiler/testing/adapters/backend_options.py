"""Parses the `key=value` arguments of `--backend-option`."""

import ast
from collections.abc import Iterable
from typing import Any

import torch

from refcompiler.errors import OptionError

_WORDS = {"true": True, "false": False, "none": None}


def parse_options(pairs: Iterable[str], flag: str = "--backend-option") -> dict[str, Any]:
    options: dict[str, Any] = {}
    for pair in pairs:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise OptionError(f"{flag} {pair!r}: expected key=value")
        if key in options:
            raise OptionError(f"{flag} {key} is given twice")
        options[key] = _value(text)
    return options


def _value(text: str) -> Any:
    """A Python literal, `true`, `false`, `none` or a dtype such as `torch.float16`; else text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if text.startswith("torch.") and isinstance(dtype := vars(torch).get(text[6:]), torch.dtype):
        return dtype
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text
