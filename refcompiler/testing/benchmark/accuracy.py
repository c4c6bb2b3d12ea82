"""Checks a compiled workload with the conformance oracle, and measures its error."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from refcompiler.testing.adapters import Adapter, Compiled, Eager
from refcompiler.testing.cases import Case
from refcompiler.testing.oracle.records import Record, record
from refcompiler.testing.runner import execution


def checked_error(
    case: Case, compiled: Compiled, adapter: Adapter, device: torch.device
) -> float | None:
    """The last call's error against float64. Raises `Wrong` if the oracle refuses any call."""
    if isinstance(adapter, Eager):
        with contextlib.suppress(Exception):  # every variant needs eager's time, if not its error
            oracle = execution.oracle_for(case, adapter, device)
            return relative_error(oracle.eager[-1], oracle.exact[-1])
        return None
    oracle, records = execution.oracle_for(case, adapter, device), []

    def recorded(run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        made, outputs = record(run, (args, kwargs), case.observe, device != oracle.device)
        records.append(made)
        return outputs

    # A backend may reuse its output buffers here; that is for conformance/ to judge.
    execution.check_calls(case, compiled, oracle, device, reuses_outputs=True, last_call=recorded)
    return relative_error(records[0], oracle.exact[-1])


def relative_error(actual: Record, exact: Record) -> float | None:
    """The RMS error over the RMS of the reference, for the worst float output."""
    errors = []
    for name, expected in exact.values.items():
        if name.startswith("output") and torch.is_tensor(expected) and expected.is_floating_point():
            got = actual.values[name]
            if got.shape == expected.shape:  # rounding may change a data-dependent shape
                finite = got.isfinite() & expected.isfinite()
                size, error = (x.where(finite, 0).norm() for x in (expected, got - expected))
                errors += [float(error / size)] if size else []
    return max(errors, default=None)
