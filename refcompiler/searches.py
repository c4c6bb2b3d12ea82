"""Compiles a program: once, or repeatedly where an option asks for a search."""

import dataclasses

import torch

from refcompiler import accuracy, budget, pipeline, placement
from refcompiler.autocast.calibration import Data
from refcompiler.errors import OptionError, out_of_memory
from refcompiler.export.program import Program
from refcompiler.runtime.kernels import Kernels
from refcompiler.runtime.module import CompiledModule
from refcompiler.settings import Settings


def compile_program(
    program: Program, settings: Settings, data: Data | None, kernels: Kernels | None = None
) -> CompiledModule:
    try:
        return _compile(program, settings, data, kernels)
    except torch.OutOfMemoryError as error:
        raise out_of_memory("compiling", error) from None


def _compile(
    program: Program, settings: Settings, data: Data | None, kernels: Kernels | None
) -> CompiledModule:
    tolerance, is_measured = settings.autocast_tolerance, settings.placement == "measured"
    if tolerance is not None and data is None:
        raise OptionError(
            "autocast_tolerance needs data to measure on: give autocast_calibration_dataloader, "
            "or example tensors in place of Inputs"
        )
    draft = pipeline.draft(program, settings, data)
    draft = dataclasses.replace(draft, kernels=kernels or draft.kernels)
    if tolerance is None or data is None:
        return placement.search(draft) if is_measured else pipeline.finish(draft)
    found = budget.search(draft, data)
    if not is_measured:
        return found.module
    module = placement.search(
        dataclasses.replace(draft, plan=found.plan),
        found.module,
        lambda trial: accuracy.worst_error(draft, trial, data) <= max(tolerance, found.error),
    )
    module.precisions = found.module.precisions
    return module
