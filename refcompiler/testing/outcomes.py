"""How a case can end."""

import dataclasses
import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

_MESSAGE_LIMIT = 8_000  # characters. An exception can quote a whole graph, or a whole tensor.


class Outcome(str, enum.Enum):
    """Ordered from best to worst. Only `passed` counts towards the score."""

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

    def __post_init__(self) -> None:
        object.__setattr__(self, "message", shortened(self.message))


def shortened(message: str) -> str:
    """Cut the middle out of a long message: the cause is at its start or at its end."""
    if len(message) <= _MESSAGE_LIMIT:
        return message
    kept = _MESSAGE_LIMIT // 2 - 50  # leaves room for the note
    note = f"\n[{len(message) - 2 * kept:,} characters left out]\n"
    return message[:kept] + note + message[-kept:]


class Wrong(AssertionError):
    """The backend's results or behaviour are incorrect."""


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
