"""Varies OpInfo samples along one axis, so that every op meets each layout, size and dtype.

Templates vary the common ops in depth. A sweep varies all ops a little, several to a graph.
"""

import dataclasses
import logging
import math
import unittest
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch

from refcompiler.testing import opinfo
from refcompiler.testing.cases import Case, Guarded, Random
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.templates import bundles, operands
from refcompiler.torch_compat import FakeTensorMode

Specs = list[Random]
Observer = Callable[..., Any]
Function = Callable[..., Any]
_MOST_ELEMENTS = 40_000  # in one operand
_FAKE_TENSOR_LOG = logging.getLogger(FakeTensorMode.__module__)  # logs each rejected call


@dataclasses.dataclass(frozen=True)
class Variation:
    """A change to a sample's tensors. It is tried on an op's samples until eager accepts one."""

    name: str
    # Maps the tensors to the operands of each call. No calls: it does not suit this sample.
    calls: Callable[[list[torch.Tensor]], list[Specs]]
    dtype_name: str = "float32"  # of the samples that it starts from
    in_place: bool = False  # call `add_` for `add`
    resizes: bool = False
    # Maps the op and the sample's tensors to what is compiled in the op's place.
    surround: Callable[[Function, list[torch.Tensor]], Function] = lambda function, _: function


@dataclasses.dataclass(frozen=True)
class _Part:
    label: str
    function: Callable[..., Any]
    calls: list[Specs]
    observe: Observer | None


def _fixed(tensor: torch.Tensor, layout: str | None = None) -> Random:
    """An operand that has this tensor's values on every call."""
    shape, view = operands.laid_out(tuple(tensor.shape), layout)

    def fill(memory: torch.Tensor) -> torch.Tensor:
        return eval(f"x{view}", {"x": memory}).copy_(tensor)

    # The gaps hold values that are no valid index, and that spoil a sum.
    within = None if tensor.dtype == torch.bool else (100, 120)
    return Random(*shape, dtype=tensor.dtype, within=within, then=fill)


def _like(tensor: torch.Tensor, shape: Sequence[Any], only_zeros: bool) -> Random:
    """An operand with new values from this tensor's range. It is sorted if the tensor is."""
    low, high = float(tensor.min()), float(tensor.max()) + (not tensor.is_floating_point())
    if only_zeros:
        low, high = 0, 1
    is_sorted = tensor.dim() and tensor.shape[-1] > 2 and torch.equal(tensor, tensor.sort().values)
    then = (lambda x: x.sort().values) if is_sorted else None
    return Random(*shape, dtype=tensor.dtype, within=(low, high), then=then)


def in_layouts(first: str | None, others: str | None, in_place: bool = False) -> Variation:
    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        layouts = [first, *[others] * (len(tensors) - 1)]
        changes = any(layout and x.numel() > 1 for x, layout in zip(tensors, layouts, strict=True))
        return [[*map(_fixed, tensors, layouts)]] * changes

    name = f"{first or 'dense'} and {others or 'dense'}" + ", in place" * in_place
    return Variation(name, calls, in_place=in_place)


def resized(dim: int, size: int | Guarded) -> Variation:
    """Resizes a dimension of the first operand, and those that eager needs to match it."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        if not tensors[0].dim() or not all(x.numel() and x.isfinite().all() for x in tensors):
            return []
        first, *others = (list[Any](x.shape) for x in tensors)
        old, first[dim] = first[dim], size
        # In another operand, the same size is likeliest to belong at the same place.
        for shape in others:
            places = [at for at in (dim, *range(len(shape))) if shape and shape[at] == old]
            if places:
                shape[places[0]] = size
        # The integer operands are indices, and a dimension of size 1 has only the index 0.
        zeros = [size == 1 and x.dtype in (torch.int32, torch.int64) for x in tensors]
        specs = [*map(_like, tensors, [first, *others], zeros)]
        return [specs] * all(math.prod(x.shape_at("max")) <= _MOST_ELEMENTS for x in specs)

    what = "dynamic" if isinstance(size, Guarded) else size
    return Variation(f"size {what} in dimension {dim}", calls, resizes=True)


def as_constants() -> Variation:
    """The operands are literals in the program, so a backend may compute the op as it compiles."""

    def surround(function: Function, tensors: list[torch.Tensor]) -> Function:
        literals = [
            f"torch.tensor({x.tolist()}, dtype={x.dtype}, device=x.device)" for x in tensors
        ]
        scope = {"op": function, "torch": torch, "inf": math.inf, "nan": math.nan}
        return eval(f"lambda x: op({', '.join(literals)})", scope)

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        return [[Random(1)]] * all(0 < x.numel() <= 125 for x in tensors)

    return Variation("constants", calls, surround=surround)


def between_transposes(base: Variation) -> Variation:
    """Backends move transposes through an op to cancel them, and must renumber its dimensions."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        found = base.calls(tensors) if tensors[0].dim() > 1 else []
        return [[_rotated(first), *others] for first, *others in found]

    def surround(function: Function, _: list[torch.Tensor]) -> Function:
        def run(x: torch.Tensor, *others: torch.Tensor) -> Any:
            y = function(x.movedim(0, -1), *others)
            return y.movedim(-1, 0).clone() if torch.is_tensor(y) and y.dim() > 1 else y

        return run

    name = f"{base.name}, between transposes"
    return dataclasses.replace(base, name=name, calls=calls, surround=surround)


def _rotated(spec: Random) -> Random:
    def then(x: torch.Tensor) -> torch.Tensor:
        return (spec.then(x) if spec.then else x).movedim(-1, 0).contiguous()

    return Random(*spec.shape_at("opt"), dtype=spec.dtype, within=spec.within, then=then)


def unchanged() -> Variation:
    return Variation("dense", lambda xs: [[*map(_fixed, xs)]] * (xs[0].numel() > 1))


def summed() -> Variation:
    """The op's gradient then arrives as one number, expanded with strides of 0."""

    def surround(function: Function, _: list[torch.Tensor]) -> Function:
        def run(*operands: torch.Tensor) -> Any:
            y = function(*operands)
            return (y[0] if isinstance(y, tuple | list) else y).sum()

        return run

    return dataclasses.replace(unchanged(), name="summed", surround=surround)


def in_dtype(dtype: torch.dtype) -> Variation:
    source = "float32" if dtype.is_floating_point else "int32"

    def cast(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != opinfo.DTYPES[source]:  # an index or a mask
            return x
        # A third of a float32 is no float32, so rounding to that shows.
        return x.double() * (1 - 2**-30 / 3) if source == "float32" else _as_integers(x, dtype)

    name = str(dtype).removeprefix("torch.")
    return Variation(name, lambda xs: [[_fixed(cast(x)) for x in xs]], source)


def _as_integers(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (x if dtype.is_signed else x.abs()).to(dtype)


def on_values(*kinds: str) -> Variation:
    """One call for each kind of values that templates have."""

    def spec(x: torch.Tensor, kind: str) -> Random:
        if not x.is_floating_point():
            return _fixed(x)
        return operands.Operand(tuple(x.shape)).spec(x.dtype, kind, None)

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        return [[spec(x, kind) for x in tensors] for kind in kinds] * (tensors[0].numel() >= 20)

    return Variation("values", calls)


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
    return _case(case_id, parts, training)


def _first_accepted(
    op_name: str,
    names_by_dtype: Mapping[str, Sequence[str]],
    variation: Variation,
    observer_for: Callable[[str, Sample], Observer | None],
    device: torch.device,
    training: bool,
) -> _Part | None:
    names = names_by_dtype.get(variation.dtype_name, ())
    samples = opinfo.samples(op_name, variation.dtype_name) if names else {}
    # Each variation prefers other samples, so that together they cover more arguments.
    for name in sorted(samples.keys() & names, key=lambda x: opinfo.priority(x, variation.name)):
        sample = samples[name]
        if variation.in_place:
            sample = dataclasses.replace(sample, op=opinfo.database()[op_name].inplace_variant)
        label = f"{op_name}/{variation.dtype_name}/{name} [{variation.name}]"
        # The CPU goes first. It raises an error for an invalid value, which would poison a GPU.
        for each in dict.fromkeys([torch.device("cpu"), device]):
            part = _part(label, sample, variation, observer_for(op_name, sample), each)
            if not (part and _is_accepted(part, each, training)):
                break
        else:
            return part
    return None


def _part(
    label: str, sample: Sample, variation: Variation, observe: Observer | None, device: torch.device
) -> _Part | None:
    try:
        op, tensors = sample.runnable(device, may_alias=variation.in_place)
    except unittest.SkipTest:
        return None
    is_small = tensors and all(x.numel() <= _MOST_ELEMENTS for x in tensors)
    if not (is_small and (calls := variation.calls(tensors))):
        return None
    function = variation.surround(op, tensors)
    if observe and function is not op:  # the observer knows only the op's operands and results
        return None
    if variation.resizes and not _has_valid_shapes(function, calls[0]):
        return None
    return _Part(label, function, calls, observe)


def _has_valid_shapes(function: Function, specs: Specs) -> bool:
    """Some eager kernels check no sizes, and would read past a resized operand. Fake ones check."""
    try:
        with FakeTensorMode(), mock.patch.object(_FAKE_TENSOR_LOG, "disabled", True):
            empty = [torch.empty(spec.shape_at("opt"), dtype=spec.dtype) for spec in specs]
            function(
                *(spec.then(x) if spec.then else x for spec, x in zip(specs, empty, strict=True))
            )
    except (RuntimeError, ValueError, IndexError, AssertionError, ZeroDivisionError):
        return False
    return True


def _is_accepted(part: _Part, device: torch.device, training: bool) -> bool:
    if training and part.observe:
        return False
    return not bundles.why_eager_rejects(_case("trial", [part], training), device, every_call=True)


def _case(case_id: str, parts: Sequence[_Part], training: bool) -> Case:
    scope = {f"op{number}": part.function for number, part in enumerate(parts)}
    names = [[f"x{n}_{at}" for at in range(len(x.calls[0]))] for n, x in enumerate(parts)]
    # Written out as source, since Dynamo is slow to trace loops over lists.
    entries = [f"{x.label!r}: op{n}({', '.join(names[n])})" for n, x in enumerate(parts)]
    arguments = ", ".join(name for own in names for name in own)
    function = eval(f"lambda {arguments}: {{{', '.join(entries)}}}", scope)
    first, *more = (
        [x for specs in call for x in specs] for call in zip(*(x.calls for x in parts), strict=True)
    )

    def observe(outputs: dict[str, Any], *args: torch.Tensor) -> dict[str, Any]:
        seen, remaining = dict(outputs), iter(args)
        for part in parts:
            own = [next(remaining) for _ in part.calls[0]]
            if part.observe:
                seen[part.label] = part.observe(outputs[part.label], *own)
        return seen

    # `WithGradients` names each gradient by these.
    owners = (f"operand {at} of {x.label}" for x in parts for at in range(len(x.calls[0])))
    function.labels = {f"args[{number}]": owner for number, owner in enumerate(owners)}
    return Case(
        case_id,
        function,
        first,
        more=more,
        observe=observe if any(part.observe for part in parts) else None,
        may_fall_back=True,  # the `opinfo` area checks what a backend supports, op by op
        recompiles=any(spec.is_dynamic for spec in first),
        training=training,
    )
