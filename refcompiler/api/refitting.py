"""`refit`: new weights for a compiled module."""

import contextlib
from typing import Any

import torch
from torch.export import ExportedProgram

from refcompiler import pipeline
from refcompiler.api import matching
from refcompiler.api.saving import exported_module
from refcompiler.errors import OptionError, boundary
from refcompiler.export import exported, tracing
from refcompiler.ir import symbols
from refcompiler.ir.program import Program
from refcompiler.ir.signature import InputSpec, Signature
from refcompiler.options.inputs import Input
from refcompiler.runtime.module import CompiledModule
from refcompiler.storage import blueprint
from refcompiler.tuning import replay


@boundary("refitting")
def refit(compiled: Any, module: Any) -> CompiledModule:
    """Give `compiled` the weights and buffers of `module`, in place, and return it.

    `module` is an `nn.Module` or an `ExportedProgram` of the same architecture. Weights are folded
    into the engines, so the engines are rebuilt, reusing the kernels that are already compiled.
    If anything but the weights would change, it raises and leaves `compiled` as it was.
    """
    old = exported_module(compiled, "refit")
    old.become(replay.compile_like(old, _capture(old, module)))
    return old


def _capture(old: CompiledModule, module: Any) -> Program:
    convention, plan = old.convention, old.body.meta.get(blueprint.KEY)
    assert convention.call is not None
    # `ep.module()` has the ranges and the symbols of its program.
    is_exported = isinstance(module, ExportedProgram) or hasattr(module, "range_constraints")
    leaves = [
        _example(spec, convention.signature, plan and plan.strides[index], is_exported)
        for index, spec in enumerate(convention.signature.specs)
    ]
    examples = convention.call.spec.unflatten(leaves)

    def matched(source: Any) -> Program:
        program = exported.capture(source, examples, old.device)
        with pipeline.plain_torch(old.device):
            return matching.match(program, convention, plan, is_own_trace=not is_exported)

    try:
        return matched(module)
    except matching.OtherOps:
        # The compiled program may have been through `run_decompositions`.
        with contextlib.suppress(Exception):  # if not, the first error says what differs
            is_program = isinstance(module, ExportedProgram)
            program = module if is_program else tracing.export(module, examples, old.device)
            return matched(program.run_decompositions())
        raise


def _example(
    spec: InputSpec, signature: Signature, strides: list[int] | None, is_exported: bool
) -> Any:
    # Sizes are traced as at least 2, and those that are tied must agree in the trace too.
    ranges = {
        symbol: symbols.Range(least, min(max(opt, 2), most), most)
        for symbol, (least, opt, most) in signature.ranges.items()
    }
    low, usual, high = symbols.profile(spec.sizes, ranges)
    if spec.dtype is None:
        if spec.sizes and not is_exported:
            raise OptionError(
                f"input {spec.name!r} is an integer that varies, which only torch.export can "
                "declare; give refit an ExportedProgram"
            )
        return usual[0] if spec.sizes else spec.fixed
    if strides and low == high:  # which ops are traced can depend on an input's layout
        return torch.empty_strided(usual, strides, dtype=spec.dtype, device=spec.device)
    return Input(min_shape=low, opt_shape=usual, max_shape=high, dtype=spec.dtype, name=spec.name)
