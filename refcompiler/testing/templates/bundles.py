"""Makes one case of many programs, since compiling costs more for each graph than for each op.

The case returns a dict with each program's text as a key, so that a failure names the program.
"""

import dataclasses
import functools
import math
import unittest
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from refcompiler.errors import first_line
from refcompiler.testing.cases import Case, Cases, Net
from refcompiler.testing.gradients import WithGradients
from refcompiler.testing.templates.parsing import Template, Variant, with_other_readers
from refcompiler.testing.templates.programs import Program, Setting
from refcompiler.torch_compat import pytree

T = TypeVar("T")
_MOST_PIECES = 8  # of a case that a backend refuses. Each costs one more compilation.


@dataclasses.dataclass(frozen=True)
class Axis:
    """Which variants of a template a case has, at which settings, and on which values."""

    settings: Sequence[Setting] = (Setting(),)
    values: Sequence[str] = ("normal",)  # each costs one more call, and no compilation
    changes: bool = False  # each single change of a `vary` too
    other_readers: bool = False  # see `with_other_readers`
    twins: bool = False  # only the programs with weights, each beside a twin; see `Program`
    training: bool = False
    # Programs that take alike inputs get the same tensors, which compiles faster. They must then
    # write to none. A pattern must not share, or a compiler may merge its variants and fuse none.
    shares_inputs: bool = False

    def variants(self, template: Template) -> list[Variant]:
        found = [variant for variant in template.variants() if variant.is_base or self.changes]
        bases = [variant for variant in found if variant.is_base and self.other_readers]
        return found + [other for variant in bases for other in with_other_readers(variant)]


def add(cases: Cases, template: Template, name: str, axis: Axis, tier: str = "standard") -> None:
    if "full_tier" in template.flags and not axis.training:
        tier = "full"
    make = functools.partial(bundle, template, axis)
    cases.defer(f"{template.name}/{name}", make, tier, training=axis.training)


def programs_of(template: Template, axis: Axis, device: torch.device) -> list[Program]:
    variants = axis.variants(template)
    found = [Program(variant, setting, device) for setting in axis.settings for variant in variants]
    if not axis.twins:
        return found
    weighted = [x for x in found if any(map(x.is_weight, range(len(x.operands))))]
    return [y for x in weighted for y in (x, Program(x.variant, x.setting, device, is_twin=True))]


def bundle(template: Template, axis: Axis, case_id: str, device: torch.device) -> Case:
    """A program that eager rejects, such as for its dtype, is left out."""
    programs = [x for x in programs_of(template, axis, device) if not why_left_out(x, axis, device)]
    if not programs:
        raise unittest.SkipTest(f"eager runs none of its programs on {device.type}")
    return _case(case_id, programs, axis, template.flags)


def why_left_out(program: Program, axis: Axis, device: torch.device) -> str | None:
    first_call = dataclasses.replace(axis, values=axis.values[:1])
    return why_eager_rejects(_case("trial", [program], first_call, frozenset()), device)


def why_eager_rejects(case: Case, device: torch.device, every_call: bool = False) -> str | None:
    """Why eager cannot make a case's first call, or gets nothing to compare; None if it can."""
    try:
        model = case.build(device)
        # The first call's arguments come again in the second call and the last.
        for args, _ in case.calls(device)[1:-1] if every_call else case.calls(device, count=1):
            with torch.no_grad():
                result = WithGradients(model)(*args)["gradients"] if case.training else model(*args)
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        return first_line(error)
    return None if pytree.tree_leaves(result) else "nothing in it has a gradient"


def _case(case_id: str, programs: Sequence[Program], axis: Axis, flags: frozenset[str]) -> Case:
    different = max(program.call_count for program in programs)
    names = _names(programs, axis.shares_inputs)
    calls = []
    for call in range(max(different, len(axis.values))):
        arguments: dict[str, Any] = {}
        for program, own in zip(programs, names, strict=True):
            inputs = [name for index, name in enumerate(own) if not program.is_weight(index)]
            values = axis.values[call % len(axis.values)]
            arguments.update(zip(inputs, program.arguments(call, values), strict=True))
        calls.append(list(arguments.values()))
    dtype = axis.settings[0].dtype
    return Case(
        case_id,
        Net(
            functools.partial(_module, programs, names),
            dtype if dtype.is_floating_point else torch.float32,
        ),
        calls[0],
        more=calls[1:],
        recompiles=different > 1,
        exact_casts="exact_casts" in flags,
        may_fall_back="may_fall_back" in flags,
        captures_data="captures_data" in flags,
        training=axis.training,
        bundled=True,
        pieces=lambda: (_case(case_id, some, axis, flags) for some in divided(programs)),
    )


def divided(programs: Sequence[T]) -> list[Sequence[T]]:
    """Runs of neighbours, which tend to use the same ops. A single program has none."""
    size = math.ceil(len(programs) / _MOST_PIECES)
    return [programs[at : at + size] for at in range(0, len(programs), size) if len(programs) > 1]


def _names(programs: Sequence[Program], shares_inputs: bool) -> list[list[str]]:
    """A name for each operand of each program. Operands that are one tensor get one name."""
    known: dict[Any, str] = {}

    def name(program: Program, index: int) -> str:
        is_shared = shares_inputs and not program.is_weight(index)
        # A twin has the same text as its program, so they share inputs but not weights.
        reader = program if program.is_weight(index) else program.variant.text
        key = index, program.setting, program.operands[index] if is_shared else reader
        return known.setdefault(key, f"t{len(known)}")

    return [[name(each, index) for index in range(len(each.operands))] for each in programs]


def _module(programs: Sequence[Program], names: Sequence[Sequence[str]]) -> nn.Module:
    weights = {}
    for program, own in zip(programs, names, strict=True):
        for index in filter(program.is_weight, range(len(own))):
            operand = program.operands[index]
            wrap = nn.Parameter if operand.role == "parameter" else nn.Buffer
            weights[own[index]] = wrap(operand.weight())
    return module_of(programs, names, weights)


def module_of(
    parts: Sequence[Any], names: Sequence[Sequence[str]], weights: Mapping[str, torch.Tensor]
) -> nn.Module:
    """A module that calls each part's `function` on its named operands, and keys it by `label`.

    A name that is not among the weights is an argument. `forward` is written out as source, since
    Dynamo is slow to trace loops over lists.
    """
    scope: dict[str, Any] = {}
    inputs: dict[str, str] = {}  # each one's name in `forward`, and its name in a failure
    labels, entries = {}, []
    for number, (part, own) in enumerate(zip(parts, names, strict=True)):
        for index, name in enumerate(own):
            if name not in weights:
                inputs.setdefault(name, f"args[{len(inputs)}]")
            labels[inputs.get(name, name)] = f"operand {index} of {part.label}"
        given = [f"self.{name}" if name in weights else name for name in own]
        scope[f"program{number}"] = part.function
        entries.append(f"{part.label!r}: program{number}({', '.join(given)})")
    forward = eval(f"lambda {', '.join(['self', *inputs])}: {{{', '.join(entries)}}}", scope)
    module: nn.Module = type("Bundle", (nn.Module,), {"forward": forward, "labels": labels})()
    for name, weight in weights.items():
        setattr(module, name, weight)
    return module
