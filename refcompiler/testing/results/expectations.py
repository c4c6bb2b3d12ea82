"""Reads an expectations file, which lists the cases that a backend is known not to pass.

A line is `case-id outcome [qualifier, ...] reason`; docs/conformance.md has examples.
"""

import codecs
import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from packaging.specifiers import InvalidSpecifier, Specifier
from packaging.version import InvalidVersion, Version

from refcompiler.errors import RefCompilerError
from refcompiler.testing.cases import CASE_ID
from refcompiler.testing.outcomes import Outcome

_LINE = re.compile(r"(\S+)\s+([^\s\[]+)\s*(?:\[([^\]]*)\])?\s*(.*)")
_QUALIFIER = re.compile(r"(device|executor)\s*==?\s*(\S+)|(version|torch)\s*([<>=!~].*)")
_BYTE_ORDER_MARKS = [
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
]


class ExpectationsError(RefCompilerError):
    """The file cannot be read, or has a malformed line."""


@dataclasses.dataclass(frozen=True)
class Expectation:
    outcome: Outcome
    reason: str


class Line(NamedTuple):
    number: int
    key: str  # a case id or a pattern
    expectation: Expectation
    verdicts: Sequence[bool]  # whether each qualifier holds in this run

    @property
    def applies(self) -> bool:
        return all(self.verdicts)


def read(path: Path, facts: Mapping[str, str]) -> dict[str, Expectation]:
    """The lines that apply, given the run's `device`, `executor`, `version` and `torch`."""
    return applying(path, lines_of(path, facts))


def lines_of(path: Path, facts: Mapping[str, str]) -> list[Line]:
    return parse(path, split(decode(path)[0]), facts)


def decode(path: Path) -> tuple[str, str]:
    """The file's text, and its encoding."""
    try:
        data = path.read_bytes()
        encoding = next(
            (name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8"
        )
        return data.decode(encoding), encoding
    except OSError as error:
        raise ExpectationsError(f"cannot read the expectations in {path}: {error}") from None
    except UnicodeDecodeError as error:
        number = len(split(error.object[: error.start].decode(error.encoding, "replace")))
        raise ExpectationsError(f"{path}, line {number}: not UTF-8 text ({error.reason})") from None


def split(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text)


def parse(path: Path, rows: Sequence[str], facts: Mapping[str, str]) -> list[Line]:
    lines = []
    for number, row in enumerate(map(str.strip, rows), start=1):
        if row and not row.startswith("#"):
            try:
                lines.append(Line(number, *_parse(row, facts)))
            except ValueError as error:
                raise ExpectationsError(f"{path}, line {number}: {error}") from None
    return lines


def applying(path: Path, lines: Iterable[Line]) -> dict[str, Expectation]:
    """The expectations that apply, by key. Of several lines for a key, the most qualified wins."""
    found: dict[str, dict[int, Line]] = {}
    for line in lines:
        if line.applies:
            first = found.setdefault(line.key, {}).setdefault(len(line.verdicts), line)
            if first.expectation.outcome != line.expectation.outcome:
                raise ExpectationsError(
                    f"{path}, line {line.number}: "
                    f"line {first.number} gives {line.key} another outcome"
                )
    return {key: candidates[max(candidates)].expectation for key, candidates in found.items()}


def stale(lines: Iterable[Line], case_ids: Collection[str]) -> list[Line]:
    """The lines whose id or pattern matches none of `case_ids`."""

    def names_one(key: str) -> bool:
        return key in case_ids or ("*" in key and any(fnmatchcase(id, key) for id in case_ids))

    return [line for line in lines if not names_one(line.key)]


def _parse(line: str, facts: Mapping[str, str]) -> tuple[str, Expectation, list[bool]]:
    match = _LINE.fullmatch(line)
    if match is None:
        raise ValueError("expected a case id, an outcome and a reason")
    case_id, outcome, qualifiers, reason = match.groups()
    if not CASE_ID.fullmatch(case_id.replace("*", "_")):
        raise ValueError(f"{case_id!r} is not a case id")
    allowed = [known.value for known in Outcome if known is not Outcome.SKIPPED]
    if outcome.lower() not in allowed:
        raise ValueError(f"{outcome!r} is not one of {', '.join(allowed)}")
    if reason.startswith("["):
        raise ValueError("qualifiers go in one pair of brackets, separated by commas")
    if not reason:
        raise ValueError(f"{case_id} has no reason")
    verdicts = [_holds(part.strip(), facts) for part in qualifiers.split(",")] if qualifiers else []
    return case_id, Expectation(Outcome(outcome.lower()), reason), verdicts


def _holds(qualifier: str, facts: Mapping[str, str]) -> bool:
    match = _QUALIFIER.fullmatch(qualifier)
    if match is None:
        raise ValueError(
            f"{qualifier!r} is not like device=cuda, executor=simulator, version<2 or torch>=2.12"
        )
    if match[1]:
        return facts[match[1]] == match[2]
    try:
        version = Version(facts[match[3]]).base_version
        return Specifier(re.sub(r"^=(?!=)", "==", match[4])).contains(version)
    except (InvalidSpecifier, InvalidVersion) as error:
        raise ValueError(f"cannot apply {qualifier!r}: {error}") from None


def surprise(
    outcome: Outcome, expected: Mapping[str, Expectation] | None, case_id: str
) -> str | None:
    """Why an outcome fails the run; None if it does not."""
    if expected is None:
        return outcome.value if outcome.is_fault else None
    # A case's own line comes first, then the longest pattern that fits it.
    fitting = (key for key in expected if "*" in key and fnmatchcase(case_id, key))
    key = case_id if case_id in expected else max(fitting, key=len, default="")
    wanted = expected.get(key, Expectation(Outcome.PASSED, ""))
    if outcome in (wanted.outcome, Outcome.SKIPPED):
        return None
    because = f" ({wanted.reason})" if wanted.reason else ""
    return f"{outcome.value}, but {wanted.outcome.value} was expected{because}"
