"""Variations that put other ops around a sample's op, for a backend to fuse or fold with it."""

import dataclasses
import math
from typing import Any

import torch

from refcompiler.testing.cases import Random
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.sweeps.variations import (
    Function,
    Specs,
    Variation,
    fixed,
    in_complex,
    unchanged,
)
from refcompiler.torch_compat import is_alias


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


def as_integer_constants(dtype: torch.dtype) -> Variation:
    """A backend folds constants with other code than its kernels', which may lack a dtype."""

    def edit(sample: Sample) -> list[Sample]:
        return [sample.mapped(lambda x: x.to(dtype) if x.dtype == torch.int32 else x)]

    name = f"{str(dtype).removeprefix('torch.')} constants"
    return dataclasses.replace(as_constants(), name=name, dtype_name="int32", edit=edit)


def on_a_fill() -> Variation:
    """The first operand is one number throughout. A backend may keep it as that, with no memory."""

    def surround(function: Function, _: list[torch.Tensor]) -> Function:
        def run(x: torch.Tensor, *others: torch.Tensor) -> Any:
            return [y + y for y in _tensors(function(torch.full_like(x, 0.5), *others))]

        return run

    return dataclasses.replace(unchanged(), name="on a fill", surround=surround)


def after_a_flip() -> Variation:
    """The op reads an input backwards. A backend may put that off until the input has changed."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        first, *others = tensors
        return unchanged().calls([first.flip(-1), *others]) if first.dim() else []

    def surround(function: Function, _: list[torch.Tensor]) -> Function:
        def run(x: torch.Tensor, *others: torch.Tensor) -> Any:
            result = function(x.flip(-1), *others)
            x.add_(True)
            return result

        return run

    return Variation("after a flip, then written", calls, surround=surround)


def on_conjugates() -> Variation:
    """`conj` only sets a flag on a view. An op that reads the memory itself misses it."""

    def surround(function: Function, _: list[torch.Tensor]) -> Function:
        return lambda *operands: function(*[x.conj() for x in operands])

    return dataclasses.replace(in_complex(), name="on conjugates", surround=surround)


def as_views() -> list[Variation]:
    """For the ops that return views: each sees a later write to its base, and causes none."""

    def edit(sample: Sample) -> list[Sample]:
        function, tensors = sample.as_function(torch.device("cpu"))
        copies = [x.clone() for x in tensors]
        found = filter(torch.is_tensor, _tensors(function(*copies)))
        return [sample] * any(is_alias(x, y) for y in found for x in copies[:1])

    def of_an_input(function: Function, _: list[torch.Tensor]) -> Function:
        def run(x: torch.Tensor, *others: torch.Tensor) -> Any:
            views = function(x, *others)
            x.mul_(2)
            return views

        return run

    def of_an_intermediate(function: Function, _: list[torch.Tensor]) -> Function:
        def run(x: torch.Tensor, *others: torch.Tensor) -> Any:
            base = x + 1
            return -_tensors(function(base, *others))[0], base * 3

        return run

    base = dataclasses.replace(unchanged(), may_alias=True, edit=edit)
    return [
        dataclasses.replace(base, name="of an input, then written", surround=of_an_input),
        dataclasses.replace(base, name="of a value read again", surround=of_an_intermediate),
    ]


def between_transposes(base: Variation) -> Variation:
    """Backends move transposes through an op to cancel them, and must renumber its dimensions."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        found = base.calls(tensors) if tensors[0].dim() > 1 else []
        return [[_rotated(first), *others] for first, *others in found]

    def surround(function: Function, tensors: list[torch.Tensor]) -> Function:
        inner = base.surround(function, tensors)

        def run(x: torch.Tensor, *others: torch.Tensor) -> Any:
            y = inner(x.movedim(0, -1), *others)
            return y.movedim(-1, 0).clone() if torch.is_tensor(y) and y.dim() > 1 else y

        return run

    name = f"{base.name}, between transposes"
    return dataclasses.replace(base, name=name, calls=calls, surround=surround)


def _rotated(spec: Random) -> Random:
    def then(x: torch.Tensor) -> torch.Tensor:
        return (spec.then(x) if spec.then else x).movedim(-1, 0).contiguous()

    return Random(*spec.shape_at("opt"), dtype=spec.dtype, within=spec.within, then=then)


def on_slices() -> Variation:
    """The graph takes each operand out of a larger tensor, so the op's kernel meets an offset."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        longer = (torch.cat([x[-1:], x[:1], x]) if x.dim() else x for x in tensors)
        return [[*map(fixed, longer)]] * (tensors[0].numel() > 1 and all(map(torch.numel, tensors)))

    def surround(function: Function, _: list[torch.Tensor]) -> Function:
        return lambda *operands: function(*[x[2:] if x.dim() else x for x in operands])

    return Variation("on slices", calls, surround=surround)


def through_a_view() -> Variation:
    """The op's in-place form writes to a part of a computed tensor, which is then read whole."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        first, *others = tensors
        return unchanged().calls([torch.stack([first, first]), *others]) * (first.numel() > 1)

    def surround(function: Function, _: list[torch.Tensor]) -> Function:
        def run(x: torch.Tensor, *others: torch.Tensor) -> Any:
            base = x.clone()
            function(base[1], *others)
            return base

        return run

    return Variation("through a view", calls, in_place=True, may_alias=True, surround=surround)


def between_pointwise_ops(base: Variation) -> Variation:
    """The op reads a sum of two tensors in different layouts, and its results are doubled.

    A backend that fuses these into the op's loop picks the order of that loop by the layouts.
    The second tensor is all zeros, so that nothing is rounded.
    """

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        first, *others = tensors
        return [[fixed(first, "transposed"), fixed(torch.zeros_like(first)), *map(fixed, others)]]

    def surround(function: Function, tensors: list[torch.Tensor]) -> Function:
        inner = base.surround(function, tensors)

        def run(x: torch.Tensor, zeros: torch.Tensor, *others: torch.Tensor) -> Any:
            return [y + y for y in _tensors(inner(x + zeros, *others))]

        return run

    name = f"{base.name}, between pointwise ops"
    return dataclasses.replace(base, name=name, calls=calls, surround=surround)


def then_written(base: Variation) -> Variation:
    """The operand and the result are both written to later. Only a view sees the other's write."""

    def surround(function: Function, tensors: list[torch.Tensor]) -> Function:
        inner = base.surround(function, tensors)

        def run(x: torch.Tensor, *others: torch.Tensor) -> Any:
            results = _tensors(inner(x, *others))
            x.mul_(2)
            results[0].add_(True)
            return results

        return run

    name = f"{base.name}, then written"
    return dataclasses.replace(base, name=name, may_alias=True, surround=surround)


def on_one_tensor() -> Variation:
    """One tensor stands for all the operands of its shape and dtype, as in `x * x`."""

    def twins(tensors: list[torch.Tensor]) -> list[bool]:
        return [(x.shape, x.dtype) == (tensors[0].shape, tensors[0].dtype) for x in tensors]

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        return unchanged().calls(tensors) * (sum(twins(tensors)) > 1)

    def surround(function: Function, tensors: list[torch.Tensor]) -> Function:
        places = [0 if is_twin else at for at, is_twin in enumerate(twins(tensors))]
        return lambda *operands: function(*[operands[at] for at in places])

    return Variation("one tensor twice", calls, surround=surround)


def summed(base: Variation) -> Variation:
    """The op's gradient then arrives as one number, expanded with strides of 0."""

    def surround(function: Function, tensors: list[torch.Tensor]) -> Function:
        inner = base.surround(function, tensors)
        return lambda *operands: _tensors(inner(*operands))[0].sum()

    return dataclasses.replace(base, name=f"{base.name}, summed", surround=surround)


def partly_frozen(first: bool) -> Variation:
    """The first operand, or all the others, need no gradient. A backward kernel then skips work."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        return unchanged().calls(tensors) * (sum(x.is_floating_point() for x in tensors) > 1)

    def surround(function: Function, _: list[torch.Tensor]) -> Function:
        return lambda *operands: function(
            *[x.detach() if (at == 0) == first else x for at, x in enumerate(operands)]
        )

    name = f"{'first operand' if first else 'other operands'} frozen"
    return Variation(name, calls, score=len, surround=surround)


def _tensors(result: Any) -> list[torch.Tensor]:
    return list(result) if isinstance(result, tuple | list) else [result]
