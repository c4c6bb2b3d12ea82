"""`refit`: new weights for a compiled module."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch.export import ExportedProgram

from refcompiler import pipeline, torch_compat
from refcompiler.api import matching
from refcompiler.api.saving import exported_module
from refcompiler.errors import OptionError, RefCompilerError, boundary
from refcompiler.export import tracing
from refcompiler.ir import symbols
from refcompiler.ir.program import Program
from refcompiler.ir.signature import InputSpec, Signature
from refcompiler.options.inputs import Input
from refcompiler.runtime.module import CompiledModule
from refcompiler.storage import blueprint, template
from refcompiler.tuning import replay, variant_search


@boundary("refitting")
def refit(compiled: Any, module: Any) -> CompiledModule:
    """Give `compiled` the weights and buffers of `module`, in place, and return it.

    `module` is an `nn.Module` or an `ExportedProgram` of the same architecture, or a state dict.
    Weights are folded into the engines, so those are rebuilt, reusing their compiled kernels.
    If anything but the weights would change, it raises and leaves `compiled` as it was.
    """
    old = exported_module(compiled, "refit")
    if len(old.variants()) > 1 and _is_exported(module):
        raise OptionError(
            "the module has variants for several sizes, and an exported program is only one; "
            "give refit the model or its state dict"
        )
    capture = _from_state_dict if isinstance(module, Mapping) else _capture
    first, *others = [replay.compile_like(each, capture(each, module)) for each in old.variants()]
    first.hold(others)
    old.become(first)
    return old


def _is_exported(module: Any) -> bool:
    """`ep.module()` has the ranges and the symbols of its program."""
    return isinstance(module, ExportedProgram) or hasattr(module, "range_constraints")


def _from_state_dict(old: CompiledModule, state_dict: Mapping[str, Any]) -> Program:
    source, convention = old.body.meta.get(template.KEY), old.convention
    assert convention.call is not None
    if source is None:
        raise OptionError(
            "this module was loaded without its exported graph, which a state dict needs: the file "
            "has none, or it calls an op that is not in trusted_ops. Give refit the model"
        )
    program = _capture(
        old, source.filled(state_dict, convention.call, convention.out_spec, old.device)
    )
    source.label(program.graph, replay.old_names(old.body.meta[blueprint.KEY], program))
    return program


def _capture(old: CompiledModule, module: Any) -> Program:
    try:
        return _capture_once(old, module)
    except OptionError:
        # The compiled program may have been traced with fewer guards; see `tuning.variant_search`.
        if old.convention.signature.ranges and not _is_exported(module):
            with contextlib.suppress(RefCompilerError), torch_compat.size_oblivious():
                return _capture_once(old, module)
        raise


def _capture_once(old: CompiledModule, module: Any) -> Program:
    convention, plan = old.convention, old.body.meta.get(blueprint.KEY)
    assert convention.call is not None
    is_exported = _is_exported(module)
    leaves = [
        _example(spec, convention.signature, plan and plan.strides[index], is_exported)
        for index, spec in enumerate(convention.signature.specs)
    ]
    examples = convention.call.spec.unflatten(leaves)

    def matched(source: Any) -> Program:
        program = variant_search.capture_for(convention.signature, source, examples, old.device)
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
    # A symbol with only one size needs a second, or it would be traced as a constant.
    ranges = {
        symbol: symbols.Range(least, min(max(opt, 2), most), max(most, least + 1))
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
