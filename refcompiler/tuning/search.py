"""Compiles a program: once, or repeatedly where an option asks for a search."""

import torch

from refcompiler import pipeline
from refcompiler.calibration.batches import Data
from refcompiler.errors import OptionError, out_of_memory
from refcompiler.ir.program import Program
from refcompiler.options.settings import Settings
from refcompiler.runtime.module import CompiledModule
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.tuning import accuracy, budget, placement


def compile_program(
    program: Program,
    settings: Settings,
    data: Data | None,
    runtime_cache: RuntimeCache | None = None,
) -> CompiledModule:
    try:
        return _compile(program, settings, data, runtime_cache)
    except torch.OutOfMemoryError as error:
        raise out_of_memory("compiling", error) from None


def _compile(
    program: Program, settings: Settings, data: Data | None, runtime_cache: RuntimeCache | None
) -> CompiledModule:
    tolerance, is_measured = settings.autocast_tolerance, settings.placement == "measured"
    if tolerance is not None and data is None:
        raise OptionError(
            "autocast_tolerance needs data to measure on: give autocast_calibration_dataloader, "
            "or example tensors in place of Inputs"
        )
    planned = pipeline.Compilation(program, settings, data, runtime_cache)
    planned.run(through=pipeline.plan_precisions)
    if tolerance is None or data is None:
        return placement.search(planned) if is_measured else planned.run().module
    found = budget.search(planned, data)
    if not is_measured:
        return found.module
    planned.plan = found.plan
    module = placement.search(
        planned,
        found.module,
        lambda trial: accuracy.worst_error(planned, trial, data) <= max(tolerance, found.error),
    )
    module.precisions = found.module.precisions
    return module
