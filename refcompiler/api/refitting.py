"""`refit`: new weights for a compiled module."""

import dataclasses
from collections import Counter
from typing import Any

import torch
from torch.export import ExportedProgram

from refcompiler.api.saving import exported_module
from refcompiler.errors import OptionError
from refcompiler.export import exported
from refcompiler.ir import symbols
from refcompiler.ir.program import Program, weight_shapes
from refcompiler.ir.signature import InputSpec, Signature
from refcompiler.options.inputs import Input
from refcompiler.options.settings import Settings
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.module import CompiledModule
from refcompiler.tuning import search


def refit(compiled: Any, module: Any) -> CompiledModule:
    """Give `compiled` the weights and buffers of `module`, in place, and return it.

    `module` is an `nn.Module` or an `ExportedProgram` of the same architecture. Weights are folded
    into the engines, so the engines are rebuilt, reusing the kernels that are already compiled.
    """
    old = exported_module(compiled, "refit")
    assert old.convention.call is not None
    signature = old.convention.signature
    leaves = [_example(spec, signature, module) for spec in signature.specs]
    program = exported.capture(module, old.convention.call.spec.unflatten(leaves), old.device)
    _check_weights(old.convention.weight_shapes, program)
    engines = [getattr(child, "engine", None) for child in old.children()]
    runtime_cache = next(
        (engine.runtime_cache for engine in engines if isinstance(engine, Engine)), None
    )
    old.become(search.compile_program(program, _keeping_precisions(old), None, runtime_cache))
    return old


def _example(spec: InputSpec, signature: Signature, module: Any) -> Any:
    low, usual, high = symbols.profile(spec.sizes, signature.ranges)
    if spec.dtype is not None:
        return Input(
            min_shape=low, opt_shape=usual, max_shape=high, dtype=spec.dtype, name=spec.name
        )
    if spec.sizes and not isinstance(module, ExportedProgram):
        raise OptionError(
            f"input {spec.name!r} is an integer that varies, which only torch.export can declare; "
            "give refit an ExportedProgram"
        )
    return usual[0] if spec.sizes else spec.fixed


def _check_weights(before: dict[str, int], program: Program) -> None:
    old, new = Counter(before), Counter(weight_shapes(program.graph))
    differences = [
        f"{verb} {', '.join(list(shapes)[:3]).replace('torch.', '')}"
        for verb, shapes in (("lacks", old - new), ("adds", new - old))
        if shapes
    ]
    if differences:
        raise OptionError(
            "refit needs the architecture that was compiled, but among its weights this module "
            + " and ".join(differences)
        )


def _keeping_precisions(module: CompiledModule) -> Settings:
    """Settings that keep the same nodes in float32 as before: refit has no calibration data."""
    if (report := module.precisions) is None:
        return module.settings
    reasons = {row.name: row.reason for row in report.rows if row.dtype == torch.float32}
    return dataclasses.replace(
        module.settings,
        autocast_rules=(lambda node: reasons.get(node.name),),
        autocast_tolerance=None,
    )
