"""Finds a sample of each op that suits each variation, and makes one case of them all."""

import dataclasses
import unittest
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from refcompiler.testing import opinfo
from refcompiler.testing.cases import Case, Net
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.sweeps.trials import MOST_ELEMENTS, result_shapes
from refcompiler.testing.sweeps.variations import Specs, Variation
from refcompiler.testing.templates import bundles

Observer = Callable[..., Any]
_CPU = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class Part:
    label: str
    function: Callable[..., Any]
    calls: list[Specs]  # without the weights
    weights: Mapping[int, torch.Tensor]  # by their place among the operands
    observe: Observer | None

    @property
    def operand_count(self) -> int:
        return len(self.calls[0]) + len(self.weights)


def bundle(
    names: Mapping[str, Mapping[str, Sequence[str]]],
    variations: Sequence[Variation],
    observer_for: Callable[[str, Sample], Observer | None],
    case_id: str,
    device: torch.device,
    training: bool = False,
) -> Case:
    """One case for all the variations of some ops. `names` has their samples, by op and dtype."""
    found = (
        _first_accepted(op_name, by_dtype, variation, observer_for, device, training)
        for op_name, by_dtype in names.items()
        for variation in variations
    )
    parts = [part for part in found if part]
    if not parts:
        raise unittest.SkipTest(f"eager runs none of these ops so, on {device.type}")
    return case_of(case_id, parts, training)


def _first_accepted(
    op_name: str,
    names_by_dtype: Mapping[str, Sequence[str]],
    variation: Variation,
    observer_for: Callable[[str, Sample], Observer | None],
    device: torch.device,
    training: bool,
) -> Part | None:
    names = names_by_dtype.get(variation.dtype_name, ())
    samples = opinfo.samples(op_name, variation.dtype_name) if names else {}
    # Each variation prefers other samples, so that together they cover more arguments.
    order = sorted(samples.keys() & names, key=lambda x: opinfo.priority(x, variation.name))
    order.sort(key=lambda x: -variation.score(samples[x].tensors))
    for name, sample in ((x, edited) for x in order for edited in variation.edit(samples[x])):
        if variation.in_place:
            sample = dataclasses.replace(sample, op=opinfo.database()[op_name].inplace_variant)
        # An edited sample is described afresh, so that a failure shows the real arguments.
        shown = name if sample.args is samples[name].args else sample.described
        label = f"{op_name}/{variation.dtype_name}/{shown} [{variation.name}]"
        # The CPU goes first. It raises an error for an invalid value, which would poison a GPU.
        for each in dict.fromkeys([_CPU, device]):
            part = _part(label, sample, variation, observer_for(op_name, sample), each)
            if not (part and is_accepted(part, each, training)):
                break
        else:
            return part
    return None


def _part(
    label: str, sample: Sample, variation: Variation, observe: Observer | None, device: torch.device
) -> Part | None:
    if variation.may_be_invalid and result_shapes(*sample.as_function(_CPU)) is None:
        return None
    try:
        op, tensors = sample.runnable(device, may_alias=variation.may_alias)
    except unittest.SkipTest:
        return None
    is_small = tensors and all(x.numel() <= MOST_ELEMENTS for x in tensors)
    if not (is_small and (calls := variation.calls(tensors))):
        return None
    function = variation.surround(op, tensors)
    weights = {at: x for at, x in enumerate(tensors) if variation.is_weight(at)}
    # The observer knows only the op's arguments and its own results.
    if observe and (weights or function is not op):
        return None
    if variation.may_be_invalid and result_shapes(function, calls[0]) is None:
        return None
    calls = [[x for at, x in enumerate(specs) if at not in weights] for specs in calls]
    return Part(label, function, calls, weights, observe)


def is_accepted(part: Part, device: torch.device, training: bool) -> bool:
    if training and part.observe:
        return False
    return not bundles.why_eager_rejects(
        case_of("trial", [part], training), device, every_call=True
    )


def case_of(case_id: str, parts: Sequence[Part], training: bool) -> Case:
    names = [[f"x{n}_{at}" for at in range(x.operand_count)] for n, x in enumerate(parts)]
    first, *more = (
        [x for specs in call for x in specs] for call in zip(*(x.calls for x in parts), strict=True)
    )

    weights = {
        own[at]: weight
        for part, own in zip(parts, names, strict=True)
        for at, weight in part.weights.items()
    }

    def build() -> nn.Module:
        return bundles.module_of(
            parts, names, {k: nn.Buffer(x.clone()) for k, x in weights.items()}
        )

    def restore_dtypes(module: nn.Module) -> nn.Module:
        """`Net` casts all float weights to float32."""
        for name, x in weights.items():
            setattr(module, name, module.get_buffer(name).to(x.dtype))
        return module

    def observe(outputs: dict[str, Any], *args: torch.Tensor) -> dict[str, Any]:
        seen, remaining = dict(outputs), iter(args)
        for part in parts:
            own = [next(remaining) for _ in part.calls[0]]
            if part.observe:
                seen[part.label] = part.observe(outputs[part.label], *own)
        return seen

    return Case(
        case_id,
        Net(build, then=restore_dtypes),
        first,
        more=more,
        observe=observe if any(part.observe for part in parts) else None,
        may_fall_back=True,  # the `opinfo` area checks what a backend supports, op by op
        recompiles=any(spec.is_dynamic for spec in first),
        training=training,
        bundled=True,
        pieces=lambda: (case_of(case_id, some, training) for some in bundles.divided(parts)),
    )
