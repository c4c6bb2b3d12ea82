"""How a case can end."""

import dataclasses
import enum
import unittest
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_MESSAGE_LIMIT = 8_000  # characters. An exception can quote a whole graph, or a whole tensor.


class Outcome(str, enum.Enum):
    """Ordered from best to worst."""

    PASSED = "passed"
    SKIPPED = "skipped"  # the adapter does not claim what the case needs
    FALLBACK = "fallback"  # correct, but run by PyTorch where acceleration was expected
    UNSUPPORTED = "unsupported"  # the backend declined the model with a clear error
    WRONG = "wrong"
    ERROR = "error"
    CRASHED = "crashed"
    TIMEOUT = "timeout"

    @property
    def severity(self) -> int:
        return list(Outcome).index(self)

    @property
    def is_fault(self) -> bool:
        return self.severity >= Outcome.WRONG.severity


# The ways of being `wrong`, and how much each matters. Both lists end with the worst.
KINDS = ("segment", "alias", "special value", "dtype", "mutation", "value", "shape")
SEVERITIES = ("minor", "major", "critical")

# The requirement that each kind violates and its severity, unless the check says otherwise.
_USUAL = {
    "segment": ("6.1", "minor"),
    "alias": ("3.1", "major"),
    "special value": ("2.1", "major"),
    "dtype": ("1.3", "major"),
    "mutation": ("3.2", "critical"),
    "value": ("1.1", "critical"),
    "shape": ("1.2", "critical"),
}


@dataclasses.dataclass(frozen=True)
class Result:
    outcome: Outcome
    message: str = ""
    # The error and bound of the float result that came nearest its bound, relative to its
    # magnitude.
    error: float | None = dataclasses.field(default=None, compare=False)
    bound: float | None = dataclasses.field(default=None, compare=False)
    # Which of "calls", "fallbacks" and "segments" the adapter could not observe.
    unobserved: Sequence[str] = dataclasses.field(default=(), compare=False)
    # The frontend that gave this outcome.
    frontend: str = dataclasses.field(default="", compare=False)
    # Measurements, for bench/ only.
    figures: Mapping[str, Any] = dataclasses.field(default_factory=dict, compare=False)
    # docs/reports.md describes the remaining fields, which go into the report.
    kind: str = dataclasses.field(default="", compare=False)
    severity: str = dataclasses.field(default="", compare=False)
    stage: str = dataclasses.field(default="", compare=False)
    requirements: Sequence[str] = dataclasses.field(default=(), compare=False)
    violates: Sequence[str] = dataclasses.field(default=(), compare=False)
    unclaimed: bool = dataclasses.field(default=False, compare=False)
    ops: Mapping[str, Sequence[str]] = dataclasses.field(default_factory=dict, compare=False)
    computes: bool = dataclasses.field(default=False, compare=False)
    dispatched: Sequence[str] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", shortened(self.message))

    @property
    def details(self) -> dict[str, Any]:
        """The fields that a report adds to the outcome and the message, where they are known."""
        names = ("kind", "severity", "stage", "requirements", "violates", "unclaimed", "computes")
        known = {name: getattr(self, name) for name in (*names, "ops") if getattr(self, name)}
        return known if self.dispatched is None else {**known, "dispatched": self.dispatched}


def gravity(kind: str, severity: str) -> tuple[int, int]:
    """The sort key that puts a worse `wrong` later."""
    return SEVERITIES.index(severity), KINDS.index(kind)


def shortened(message: str) -> str:
    """Cut the middle out of a long message: the cause is at its start or at its end."""
    if len(message) <= _MESSAGE_LIMIT:
        return message
    kept = _MESSAGE_LIMIT // 2 - 50  # leaves room for the note
    note = f"\n[{len(message) - 2 * kept:,} characters left out]\n"
    return message[:kept] + note + message[-kept:]


class Wrong(AssertionError):
    """The backend's results or behaviour are incorrect."""

    def __init__(
        self, *args: Any, kind: str = "value", severity: str = "", violates: Sequence[str] = ()
    ) -> None:
        super().__init__(*args)
        requirement, usual = _USUAL[kind]
        self.kind, self.severity, self.violates = kind, severity or usual, violates or [requirement]

    @classmethod
    def worst_of(cls, faults: Sequence["Wrong"], more: str = "") -> "Wrong":
        """The first of the worst faults, citing every requirement that any of them violates."""
        worst = max(faults, key=lambda fault: gravity(fault.kind, fault.severity))
        violates = sorted({number for fault in faults for number in fault.violates})
        merged = cls(f"{worst}{more}")
        vars(merged).update(vars(worst), violates=violates)
        return merged


class Unclaimed(unittest.SkipTest):
    """The case needs something that the backend does not claim."""


class FellBack(Exception):
    """The results were right, but PyTorch computed some that the backend should have."""


class Refused(Exception):
    """Raised by an adapter when its backend cleanly declines a model."""


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, then the one that it wraps, and so on."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__
