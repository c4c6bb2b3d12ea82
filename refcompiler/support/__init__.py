"""Says which nodes can run in TensorRT, and why the others cannot. It does not load TensorRT."""

from refcompiler.support.checks import (
    DATA_DEPENDENT,
    UNSURPRISING,
    exclusion,
    overloads,
    refusal,
    warn_of_absent_modules,
)

__all__ = [
    "DATA_DEPENDENT",
    "UNSURPRISING",
    "exclusion",
    "overloads",
    "refusal",
    "warn_of_absent_modules",
]
