"""Gives a newly captured program the shapes and layouts of a compiled module, or refuses it."""

import contextlib
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from refcompiler.errors import OptionError, first_line
from refcompiler.ir import graphs, symbols
from refcompiler.ir.program import Program, weight_shapes
from refcompiler.ir.signature import InputSpec, Signature
from refcompiler.lowering import subgraphs
from refcompiler.runtime.convention import CallingConvention
from refcompiler.storage import blueprint, nesting
from refcompiler.storage.blueprint import Blueprint
from refcompiler.torch_compat import OpOverload, ValueRanges, pytree
from refcompiler.tuning import replay


class OtherOps(OptionError):
    """The program's ops are not those that were compiled."""


def match(
    program: Program, old: CallingConvention, plan: Blueprint | None, is_own_trace: bool
) -> Program:
    """`program`, taking the calls that `old` takes. Older files have no blueprint.

    `is_own_trace` says that the program's symbols belong to no `ExportedProgram` of the caller's.
    """
    _check_weights(old.weight_shapes, program)
    assert program.call is not None
    assert old.call is not None
    for what, new, wanted in (
        ("inputs", program.call.spec, old.call.spec),
        ("outputs", program.out_spec, old.out_spec),
    ):
        if not _same_nesting(new, wanted):
            raise OptionError(f"refit needs the {what} nested and ordered as they were compiled")
    _check_accepts(program.signature, old.signature)
    if is_own_trace:
        _tie_sizes(program, old.signature)
    signature = _in_symbols_of(program, old.signature)
    if plan is not None:
        _check_steps(program, plan)
        with _without_cudnn():
            _lay_out(program, plan.strides)
    return dataclasses.replace(program, signature=signature, call=old.call, out_spec=old.out_spec)


def _check_weights(before: dict[str, int], program: Program) -> None:
    if found := replay.difference(Counter(before), Counter(weight_shapes(program.graph))):
        raise OtherOps(
            "refit needs the architecture that was compiled, but among its weights this module "
            + found
        )


def _check_steps(program: Program, plan: Blueprint) -> None:
    found = Blueprint.of(program.graph)
    for new, old in zip(found.steps, plan.steps, strict=False):  # each ends with its output
        if new[1:] == old[1:]:
            continue
        problem = (
            f"has {new.op} where that had {old.op}"
            if new.op != old.op
            else f"gives other arguments to {new.op} ({new.name})"
        )
        if found.strides != plan.strides:
            problem += "; its memory format may be the cause"
        raise OtherOps(f"refit needs the architecture that was compiled, but this module {problem}")


def _same_nesting(new: Any, old: Any) -> bool:
    with contextlib.suppress(ValueError):  # the format cannot hold it, so `old` was never loaded
        return bool(nesting.encode(new) == nesting.encode(old))  # a stand-in equals its class
    return bool(new == old)


def _check_accepts(new: Signature, old: Signature) -> None:
    """Raise unless every call that `old` accepts is valid for `new`."""
    values: dict[sympy.Symbol, sympy.Basic] = {}  # each new symbol, in terms of the old ones
    for spec, other in zip(old.specs, new.specs, strict=True):
        for dim, (size, given) in enumerate(zip(spec.sizes, other.sizes, strict=True)):
            (low,), _, (high,) = symbols.profile([size], old.ranges)
            (least,), _, (most,) = symbols.profile([given], new.ranges)
            if least > low or most < high:
                raise OptionError(
                    f"refit must keep {spec.place(dim)} from {low} to {high}, but this module "
                    f"allows only {least} to {most}"
                )
            if form := symbols.linear_form(given):
                values.setdefault(form[0], sympy.expand((size - form[2]) / form[1]))
    shape_env = ShapeEnv()
    shape_env.var_to_range.update({s: ValueRanges(r.min, r.max) for s, r in old.ranges.items()})
    known = {getattr(guard, "canonical", guard) for guard in old.guards}
    for guard in (guard.xreplace(values) for guard in new.guards):
        is_known = getattr(guard, "canonical", guard) in known
        if not is_known and shape_env.bound_sympy(guard).lower is not sympy.true:
            raise OptionError(
                f"refit must keep every shape that was compiled, but this module needs {guard}"
            )


def _tie_sizes(program: Program, old: Signature) -> None:
    """Make sizes depend on one another as they did. An `Input` cannot declare that."""
    free: dict[sympy.Basic, Any] = {}
    pairs = [
        (size, traced)
        for spec, node in zip(old.specs, graphs.placeholders(program.graph), strict=True)
        for size, traced in zip(spec.sizes, getattr(graphs.value(node), "shape", ()), strict=False)
    ]
    for size, traced in pairs:
        free.setdefault(size, traced)
    for size, traced in pairs:
        if (form := symbols.linear_form(size)) and form[0] in free:
            # Comparing adds a guard, from which the shape environment drops one of the symbols.
            bool(traced == free[form[0]] * form[1] + form[2])


def _in_symbols_of(program: Program, old: Signature) -> Signature:
    """The old signature, in the symbols that the program's graph uses."""
    traced = [InputSpec.like("", graphs.value(x)) for x in graphs.placeholders(program.graph)]
    names: dict[sympy.Symbol, sympy.Symbol] = {}
    for spec, other in zip(old.specs, traced, strict=True):
        for dim, (size, given) in enumerate(zip(spec.sizes, other.sizes, strict=True)):
            unnamed = size.free_symbols - names.keys(), given.free_symbols - set(names.values())
            names.update(zip(*unnamed, strict=False))
            if not size.free_symbols <= names.keys() or size.xreplace(names) != given:
                raise OptionError(
                    f"refit needs {spec.place(dim)} to be fixed, free or tied to other sizes as it "
                    "was compiled; give it an ExportedProgram with the same dynamic_shapes"
                )
    ranges, *profiles = ({names[s]: r for s, r in x.items()} for x in (old.ranges, *old.profiles))

    def renamed(sizes: Sequence[sympy.Basic]) -> tuple[sympy.Basic, ...]:
        return tuple(size.xreplace(names) for size in sizes)

    specs = [
        dataclasses.replace(spec, sizes=renamed(spec.sizes), strides=renamed(spec.strides))
        for spec in old.specs
    ]
    return Signature(tuple(specs), ranges, renamed(old.guards), tuple(profiles))


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """`torch.export` traces so, and that decides the layout of a convolution's result on a GPU."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def _lay_out(program: Program, strides: Sequence[Sequence[int]]) -> None:
    """Order the dimensions of inputs and weights in memory as before, and update later nodes."""
    tracer = subgraphs.SubgraphTracer(program.fake_mode)
    changed: set[Node] = set()
    for node, wanted in zip(blueprint.sources(program.graph), strides, strict=True):
        example, found = graphs.value(node), blueprint.strides_of(node)
        if found and (order := _order(example, wanted)) != _order(example, found):
            changed.add(node)
            with tracer.unguarded():
                node.meta["val"] = _permuted(example, order)
            if (weight := graphs.constant_of(node)) is not None:
                node.meta[graphs.ATTRIBUTE] = _permuted(weight, order).copy_(weight)
    for node in program.graph.nodes:
        is_op = isinstance(node.target, OpOverload) or graphs.is_getitem(node)
        if not is_op or changed.isdisjoint(node.all_input_nodes):
            continue
        if symbols.depends_on_data(graphs.value(node)):
            continue  # running it again would give its size another symbol
        changed.add(node)
        try:
            with tracer.unguarded():
                # An op such as `unsqueeze_` must not reshape its operand's own example.
                operands = graphs.value(list(node.all_input_nodes))
                operands = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, operands)
                node.meta["val"] = subgraphs.call(node)(*operands)
        except (RuntimeError, ValueError) as error:
            raise OptionError(
                f"refit needs the memory format that was compiled, in which {node.target} fails "
                f"({first_line(error)})"
            ) from None


def _order(example: torch.Tensor, strides: Sequence[int]) -> list[int]:
    """The dimensions from outermost to innermost. One of size 1 goes inside its equals."""
    is_one = list(map(symbols.same_size, example.shape, itertools.repeat(1)))
    return sorted(range(example.dim()), key=lambda dim: (-strides[dim], is_one[dim]))


def _permuted(like: torch.Tensor, order: list[int]) -> torch.Tensor:
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device=like.device)
