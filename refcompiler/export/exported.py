"""Turns a module or an `ExportedProgram` into a `Program`."""

import dataclasses
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from refcompiler import torch_compat
from refcompiler.errors import InputError, OptionError, warn
from refcompiler.export import ranges, tracing, unlifting
from refcompiler.export.attributes import Snapshot
from refcompiler.ir import graphs, symbols
from refcompiler.ir.program import PASSED_ON, WEIGHT_NAME, Program, fake_mode_of, flatten, move
from refcompiler.ir.signature import CallStructure, InputSpec, Signature
from refcompiler.ir.symbols import Range
from refcompiler.options.inputs import Input
from refcompiler.torch_compat import FakeTensor, pytree


def capture(model: Any, examples: tracing.Examples | None, device: torch.device | None) -> Program:
    """Export the model unless it is already exported, and return it as a `Program` on `device`."""
    given = pytree.tree_leaves(examples)
    if isinstance(model, ExportedProgram):
        traced = [graphs.value(node) for node in graphs.placeholders(model.graph)]
        device = device or tracing.choose_device([], [*given, *traced])
        program = _from_unlifted(unlifting.from_program(model), examples, device)
        if examples is None and model.example_inputs and program.call:
            return with_examples(program, program.call.flatten(*model.example_inputs))
        return program
    if not isinstance(model, nn.Module):
        raise OptionError(
            f"expected an nn.Module or an ExportedProgram, not {type(model).__name__}; "
            "compile a function with ir='torch_compile'"
        )
    if not needs_tracing(model):
        assert isinstance(model, GraphModule)
        traced = graphs.value(graphs.placeholders(model.graph))
        device = device or tracing.choose_device(tracing.weights_of(model), [*given, *traced])
        return _from_unlifted(unlifting.from_module(model), examples, device)
    if examples is None:
        raise OptionError("give example tensors or Inputs in inputs, arg_inputs or kwarg_inputs")
    device = device or tracing.choose_device(tracing.weights_of(model), given)
    return program_of(model, tracing.export(model, examples, device), examples, device)


def needs_tracing(model: Any) -> bool:
    """Whether this is a module that is not exported yet."""
    is_exported = isinstance(model, GraphModule) and unlifting.is_unlifted(model)
    return isinstance(model, nn.Module) and not is_exported


def program_of(
    model: nn.Module, exported: ExportedProgram, examples: tracing.Examples, device: torch.device
) -> Program:
    """The model's exported program, with what only the model itself can tell."""
    program = _from_unlifted(unlifting.from_program(exported), examples, device)
    assert program.call is not None
    _name_constants(program.graph, model)
    trained = [name for name, x in model.named_parameters() if x.requires_grad and model.training]
    defaults = {
        name: parameter.default
        for name, parameter in inspect.signature(model.forward).parameters.items()
        if type(parameter.default) in (type(None), bool, int, float, str)
    }
    return dataclasses.replace(
        program,
        call=CallStructure(program.call.spec, program.call.positional_names, defaults),
        trained_weight=next(iter(trained), None),
        attributes={name: getattr(model, name) for name in PASSED_ON if hasattr(model, name)},
    )


def _name_constants(graph: Graph, model: nn.Module) -> None:
    """Export makes up a name for a tensor that the model keeps in a list or in another object."""
    unnamed = [x for x in graph.nodes if "lifted_tensor" in x.meta.get(WEIGHT_NAME, "")]
    for name, x in reversed(Snapshot(self=model).values.items()) if unnamed else ():
        if name.startswith("self.") and torch.is_tensor(x) and x.layout == torch.strided:
            for node in unnamed:
                if torch_compat.is_alias(held := node.meta[graphs.ATTRIBUTE], x) and held.is_set_to(
                    x
                ):
                    node.meta[WEIGHT_NAME] = re.sub(r"\['?(.*?)'?\]", r".\1", name[len("self.") :])


def _from_unlifted(
    source: unlifting.Unlifted, examples: tracing.Examples | None, device: torch.device
) -> Program:
    traced = graphs.value([n for n in source.graph.nodes if n.op in ("placeholder", "get_attr")])
    traced_on = tracing.choose_device([], traced) if graphs.tensors_in(traced) else device
    graph = flatten(source.graph, traced_on)
    if traced_on != device:
        move(graph, traced_on, device)
    fake_mode = fake_mode_of(graph)
    call = CallStructure(source.in_spec, source.argument_names)
    try:
        given = None if examples is None else call.flatten(*examples)
        signature = _signature(source.range_constraints, graph, call.leaf_names, given)
        if given is not None:
            check_examples(signature, given)
    except InputError as error:
        raise OptionError(f"the example inputs do not fit the exported program: {error}") from None
    program = Program(graph, fake_mode, device, signature, call, source.out_spec)
    return program if given is None else with_examples(program, given)


def with_examples(program: Program, given: Sequence[Any]) -> Program:
    def samples() -> list[Any]:
        drawn = [x.example_tensor() if isinstance(x, Input) else x for x in given]
        return [x.detach().to(program.device) if torch.is_tensor(x) else x for x in drawn]

    if any(isinstance(x, FakeTensor) for x in given):
        return program
    is_data = not any(isinstance(x, Input) or hasattr(x, tracing.DRAWN) for x in given)
    return dataclasses.replace(program, examples=samples() if is_data else None, samples=samples)


def _signature(
    constraints: Mapping[Any, Any], graph: Graph, names: list[str], given: Sequence[Any] | None
) -> Signature:
    traced = graphs.value(graphs.placeholders(graph))
    examples = given or [None] * len(traced)
    specs = [
        InputSpec.like(example.name if isinstance(example, Input) and example.name else name, fake)
        for name, example, fake in zip(names, examples, traced, strict=True)
    ]
    ranges.check_dynamic(specs, examples)
    hints, asked = ranges.hints_of(traced), ranges.requested(specs, examples)
    bounds = {}
    for symbol, hint in hints.items():
        allowed = constraints[symbol]
        wanted = asked.get(symbol)
        if wanted is None:
            bounded = allowed.upper <= symbols.MAX_SIZE
            wanted = Range(1, hint, int(allowed.upper) if bounded else ranges.headroom(hint))
            if not bounded:
                place = next(
                    spec.place(dim)
                    for spec in specs
                    for dim, size in enumerate(spec.sizes)
                    if size.has(symbol)
                )
                warn(
                    f"{place} has no upper bound, and TensorRT needs one: using {wanted.max}. "
                    "To choose it, pass an Input with max_shape"
                )
        # Export turns a lower bound of 0 or 1 into 2, so ignore a bound of 2, as `ep.module()`
        # does.
        bounds[symbol] = ranges.clamp(
            wanted, allowed.lower if allowed.lower > 2 else 0, allowed.upper
        )
    guards = ranges.allow_ones(ranges.extract_guards(graph, fake_mode_of(graph).shape_env), graph)
    return Signature(tuple(specs), ranges.buildable(bounds, guards, hints), tuple(guards))


def check_examples(signature: Signature, given: Sequence[Any]) -> None:
    """Check the examples' dtypes, ranks and fixed sizes against the graph's."""
    for spec, example in zip(signature.specs, given, strict=True):
        if isinstance(example, torch.Tensor | Input):
            shape = example.opt_shape if isinstance(example, Input) else example.shape
            stand_in = torch.empty((), dtype=example.dtype, device=spec.device)
            example = stand_in.expand([symbols.hint(size) for size in shape])
        for dim, (wanted, got) in enumerate(zip(spec.sizes, spec.measure(example), strict=True)):
            if wanted.is_Integer and wanted != got:
                raise InputError(f"{spec.place(dim)} is {got}, but must be {wanted}")
