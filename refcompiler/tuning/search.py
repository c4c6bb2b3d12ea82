"""Compiles a program: once, or repeatedly where an option asks for a search."""

import dataclasses
import gc

import torch

from refcompiler import pipeline
from refcompiler.autocast.planning import Plan
from refcompiler.calibration.batches import Data
from refcompiler.errors import OptionError, out_of_memory
from refcompiler.ir.program import Program
from refcompiler.options.settings import Settings
from refcompiler.runtime.module import CompiledModule
from refcompiler.runtime.runtime_cache import RuntimeCache
from refcompiler.storage import blueprint, template
from refcompiler.tuning import accuracy, budget, placement


def compile_program(
    program: Program,
    settings: Settings,
    data: Data | None,
    runtime_cache: RuntimeCache | None = None,
) -> CompiledModule:
    try:
        module = _compile(program, settings, data, runtime_cache)
    except torch.OutOfMemoryError as error:
        raise out_of_memory("compiling", error) from None
    if settings.placement == "measured" or module.graph.find_nodes(op="get_attr"):
        gc.collect()  # graphs have cycles, and those that we are done with hold merged weights
    return module


def _compile(
    program: Program, settings: Settings, data: Data | None, runtime_cache: RuntimeCache | None
) -> CompiledModule:
    if settings.autocast_tolerance is not None and data is None:
        raise OptionError(
            "autocast_tolerance needs data to measure on: give autocast_calibration_dataloader, "
            "or example tensors in place of Inputs"
        )
    # Only `refit` reads these, and it takes no graph of `torch.compile`'s.
    model = blueprint.Blueprint.of(program.graph) if program.call else None
    weightless = template.Template.of(program.graph) if program.call else None
    planned = pipeline.Compilation(program, settings, data, runtime_cache)
    planned.run(through=pipeline.plan_precisions)
    module, placed = _search(planned, data)
    if model is not None:
        model = dataclasses.replace(model, kept=_kept(planned.plan), placed=placed)
        module.body.meta[blueprint.KEY] = model
        module.body.meta[template.KEY] = weightless
    return module


def _search(
    planned: pipeline.Compilation, data: Data | None
) -> tuple[CompiledModule, list[int] | None]:
    """Finish the compilation, and leave the plan that was chosen in `planned.plan`."""
    tolerance = planned.settings.autocast_tolerance
    is_measured = planned.settings.placement == "measured"
    if tolerance is None or data is None:
        return placement.search(planned) if is_measured else (planned.run().module, None)
    found = budget.search(planned, data)
    planned.plan = found.plan
    if not is_measured:
        return found.module, None
    module, placed = placement.search(
        planned,
        found.module,
        lambda trial: accuracy.worst_error(planned, trial, data) <= max(tolerance, found.error),
    )
    module.precisions = found.module.precisions
    return module, placed


def _kept(plan: Plan | None) -> list[tuple[str, str, str]]:
    return [
        (choice.facts.name, str(choice.facts.op), choice.reason)
        for choice in (plan.choices.values() if plan else ())
        if choice.facts and choice.dtype == torch.float32
    ]
