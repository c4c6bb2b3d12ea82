"""How a case can end."""

import dataclasses
import enum


class Outcome(str, enum.Enum):
    """From best to worst. Only `passed` scores."""

    PASSED = "passed"
    SKIPPED = "skipped"  # the adapter does not claim what the case needs
    FALLBACK = "fallback"  # right, but run by PyTorch where acceleration was expected
    UNSUPPORTED = "unsupported"  # a clean refusal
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


class Wrong(AssertionError):
    """The backend broke a promise."""


class FellBack(Exception):
    """The results were right, but PyTorch computed some that the backend should have."""


class Refused(Exception):
    """Raised by an adapter when its backend cleanly declines a model."""
