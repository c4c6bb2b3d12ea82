"""A backend's file of the outcomes, other than `passed`, that it is known to have.

A line is `case-id outcome [qualifier, ...] reason`; docs/conformance.md has examples.
"""

import codecs
import dataclasses
import fnmatch
import re
from collections.abc import Mapping
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, Specifier
from packaging.version import InvalidVersion, Version

from refcompiler.errors import RefCompilerError
from refcompiler.testing.cases import CASE_ID
from refcompiler.testing.outcomes import Outcome

_LINE = re.compile(r"(\S+)\s+([^\s\[]+)\s*(?:\[([^\]]*)\])?\s*(.*)")
_QUALIFIER = re.compile(r"(device|executor)\s*==?\s*(\S+)|(version|torch)\s*([<>=!~].*)")


class ExpectationsError(RefCompilerError):
    """The file cannot be read, or has a malformed line."""


@dataclasses.dataclass(frozen=True)
class Expectation:
    outcome: Outcome
    reason: str


def read(path: Path, facts: Mapping[str, str]) -> dict[str, Expectation]:
    """The lines that apply, given the run's `device`, `executor`, `version` and `torch`.

    Of several lines for one case, the one with the most qualifiers applies.
    """
    try:
        data = path.read_bytes()
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise ExpectationsError(f"cannot read the expectations in {path}: {error}") from None
    found: dict[str, dict[int, tuple[int, Expectation]]] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), start=1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            case_id, expectation, verdicts = _parse(line.strip(), facts)
            if all(verdicts):
                rivals = found.setdefault(case_id, {})
                first, known = rivals.setdefault(len(verdicts), (number, expectation))
                if known.outcome != expectation.outcome:
                    raise ValueError(f"line {first} gives {case_id} another outcome")
        except ValueError as error:
            raise ExpectationsError(f"{path}, line {number}: {error}") from None
    return {case_id: rivals[max(rivals)][1] for case_id, rivals in found.items()}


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
    fitting = (key for key in expected if "*" in key and fnmatch.fnmatchcase(case_id, key))
    key = case_id if case_id in expected else max(fitting, key=len, default="")
    wanted = expected.get(key, Expectation(Outcome.PASSED, ""))
    if outcome in (wanted.outcome, Outcome.SKIPPED):
        return None
    because = f" ({wanted.reason})" if wanted.reason else ""
    return f"{outcome.value}, but {wanted.outcome.value} was expected{because}"
