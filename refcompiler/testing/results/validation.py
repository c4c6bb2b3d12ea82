"""Checks that a file's content is a report, so that nothing else need check a field."""

import math
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from refcompiler.testing.cases import TIERS
from refcompiler.testing.outcomes import KINDS, SEVERITIES, Outcome
from refcompiler.testing.requirements import PROFILES
from refcompiler.testing.results.report import SCHEMA

_HEADER = {"backend": str, "executor": str, "environment": dict, "cases": list}
_OPTIONAL = {"tier": str, "complete": bool, "shard": str, "selection": str}
LISTS = ("backend_options", "unobserved", "stale")
_SHARD = re.compile(r"(\d{1,6})/(\d{1,6})", re.ASCII)


def parse_shard(text: str) -> tuple[int, int]:
    match = _SHARD.fullmatch(text)
    if not (match and 1 <= int(match[1]) <= int(match[2])):
        raise ValueError(f"the shard {text!r} is not like 2/4, counting from 1")
    return int(match[1]), int(match[2])


def _are_words(value: Any, pattern: str = "(?s).*") -> bool:
    return isinstance(value, list) and all(
        isinstance(word, str) and re.fullmatch(pattern, word) for word in value
    )


def _maps_to_words(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_are_words, value.values()))


def _is_date(value: Any) -> bool:
    try:
        return bool(datetime.fromisoformat(value.replace("Z", "+00:00")))
    except (AttributeError, ValueError):
        return False


_Rules = dict[str, tuple[Callable[[Any], bool], str]]  # an optional field's test, and its wording
_TEXT = (lambda x: isinstance(x, str), "a string")
_SWITCH = (lambda x: isinstance(x, bool), "true or false")
_NUMBERS = (lambda x: _are_words(x, f"[1-{len(PROFILES)}][.][0-9]+"), 'a list like ["1.1"]')
_RUN: _Rules = {
    "date": (_is_date, "an ISO 8601 time"),
    "label": _TEXT,
    "profiles": (lambda x: _are_words(x, "|".join(PROFILES)), f"a list of {', '.join(PROFILES)}"),
    "selected_by": (_maps_to_words, "an object of lists of strings"),
    **dict.fromkeys(LISTS, (_are_words, "a list of strings")),
}
_CASE: _Rules = {
    "requirements": _NUMBERS,
    "violates": _NUMBERS,
    "kind": (lambda x: x in KINDS, f"one of {', '.join(KINDS)}"),
    "severity": (lambda x: x in SEVERITIES, f"one of {', '.join(SEVERITIES)}"),
    "stage": _TEXT,
    "unclaimed": _SWITCH,
    "computes": _SWITCH,
    "ops": (_maps_to_words, "an object of lists of dtypes"),
    "dispatched": (_are_words, "a list of ops"),
}


def _apply(rules: _Rules, content: dict[str, Any], owner: str = "") -> None:
    for name, (holds, wanted) in rules.items():
        if name in content and not holds(content[name]):
            raise ValueError(f"{owner}{name} is not {wanted}")


def validate(content: Any) -> None:
    """Raise a `ValueError` that names the first bad field."""
    if not isinstance(content, dict) or type(content.get("schema")) is not int:
        raise ValueError("it has no schema number, so --report-json did not write it")
    if not 1 <= content["schema"] <= SCHEMA:
        raise ValueError(
            f"it has schema {content['schema']}, and this release reads up to {SCHEMA}"
        )
    for name, kind in {**_HEADER, **_OPTIONAL}.items():
        if (name in content or name in _HEADER) and not isinstance(content.get(name), kind):
            raise ValueError(f"{name} is missing, or is not a {kind.__name__}")
    _apply(_RUN, content)
    if content.get("tier", TIERS[0]) not in TIERS:
        raise ValueError(f"the tier {content['tier']!r} is not one of {', '.join(TIERS)}")
    if "shard" in content:
        parse_shard(content["shard"])
    for number, case in enumerate(content["cases"], start=1):
        if not (isinstance(case, dict) and isinstance(case.get("id"), str)):
            raise ValueError(f"case {number} has no id")
        if case.get("outcome") not in list(Outcome):
            raise ValueError(f"{case['id']} has the unknown outcome {case.get('outcome')!r}")
        figures = [case.get(name, 0) for name in ("error", "bound", "seconds")]
        if not isinstance(case.get("message", ""), str) or not all(
            isinstance(x, int | float) and 0 <= x < math.inf for x in figures
        ):
            raise ValueError(f"{case['id']} has a bad message, error, bound or time")
        _apply(_CASE, case, f"{case['id']}: ")
