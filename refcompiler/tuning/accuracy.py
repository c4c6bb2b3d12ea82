"""Measures a compiled graph against the same graph in PyTorch, at the model's own precision."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from refcompiler import pipeline
from refcompiler.calibration.batches import Data
from refcompiler.calibration.recorder import Recorder
from refcompiler.errors import InputError, OptionError
from refcompiler.runtime import tf32
from refcompiler.runtime.module import CompiledModule


def errors(
    planned: pipeline.Compilation, module: CompiledModule, data: Data
) -> Iterator[list[float]]:
    """For each batch, the relative error of each output."""
    recorder, device = Recorder(planned.functional.graph, lambda *_: None), planned.program.device
    with pipeline.plain_torch(device):
        for number, inputs in enumerate(data(), start=1):
            try:
                key = module.check(inputs)
            except InputError as error:
                raise OptionError(f"calibration batch {number}: {error}") from None
            # `plain_torch` restores the random state, so the module then draws the same numbers.
            with pipeline.plain_torch(device), tf32.full_precision:
                expected = recorder.run(*inputs, *planned.functional.state)[0]
            # The module may write to its inputs, which `expected` may view, and to its state.
            copies = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
            found = list(map(relative_error, module.run(copies, key), expected))
            module.set_state(planned.functional.state)
            yield found


def worst_error(planned: pipeline.Compilation, module: CompiledModule, data: Data) -> float:
    return max(max(batch, default=0.0) for batch in errors(planned, module, data))


def relative_error(actual: Any, expected: Any) -> float:
    """`norm(actual - expected) / norm(expected)`. For integers, the fraction that differ."""
    if not isinstance(expected, torch.Tensor):
        if not isinstance(expected, float):
            return 0.0 if actual == expected else math.inf
        actual, expected = (torch.tensor(x, dtype=torch.float64) for x in (actual, expected))
    if actual.shape != expected.shape:
        return math.inf
    if not (expected.is_floating_point() or expected.is_complex()):
        return float((actual != expected).sum() / max(expected.numel(), 1))
    wide = torch.complex128 if expected.is_complex() else torch.float64
    actual, expected = actual.to(wide), expected.to(wide)
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = float(torch.where(same, 0, actual - expected).norm())
    size = float(torch.where(expected.isfinite(), expected, 0).norm())
    if not math.isfinite(difference):
        return math.inf
    return difference / size if size else math.inf if difference else 0.0
