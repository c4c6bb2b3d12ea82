"""Variations that change a sample's Python numbers, or put one in a tensor's place."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from refcompiler.testing import opinfo
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.oracle.records import is_unchanged
from refcompiler.testing.sweeps.trials import results, writes_to_an_operand
from refcompiler.testing.sweeps.variations import Variation, unchanged, with_imaginary_part

# Each maps a number, and the rank of the first operand, to a value that backends treat apart.
_CHANGES: dict[str, Callable[[Any, int], Any]] = {
    "counted from the other end": lambda x, rank: (
        (x - rank if x >= 0 else x + rank) if type(x) is int else x
    ),
    "0": lambda x, _: type(x)(0),
    "1": lambda x, _: type(x)(1),
    "larger": lambda x, _: x if type(x) is bool else x + 7,  # often past the end of a dimension
}


def with_changed_numbers() -> list[Variation]:
    return [_with_one_number(name, change) for name, change in _CHANGES.items()]


def _with_one_number(name: str, change: Callable[[Any, int], Any]) -> Variation:
    def edit(sample: Sample) -> Iterator[Sample]:
        rank = sample.tensors[0].dim() if sample.tensors else 0
        numbers = {at: x for at, x in enumerate(sample.leaves) if type(x) in (bool, int, float)}
        for at in sorted(numbers, key=lambda at: opinfo.digest(f"{name}/{numbers}/{at}")):
            if (new := change(numbers[at], rank)) != numbers[at]:
                yield sample.with_leaf(at, new)

    return dataclasses.replace(unchanged(), name=f"a number {name}", edit=edit, may_be_invalid=True)


def with_negated_floats() -> Variation:
    """Each float argument is negated if eager allows it. Many a formula assumes a positive one."""

    def edit(sample: Sample) -> Iterator[Sample]:
        floats = {at: x for at, x in enumerate(sample.leaves) if type(x) is float}
        changed, before = sample, results(sample) if floats else []
        for at, x in floats.items():
            other = changed.with_leaf(at, -x)
            if _differs(after := results(other), before):
                changed, before = other, after
        if changed is not sample:
            yield changed

    return dataclasses.replace(unchanged(), name="negated floats", edit=edit)


def beside_its_siblings(most: int = 3) -> Variation:
    """The op also runs on the same tensors with one number changed, for each of a few numbers.

    A backend that merges, batches or caches calls must tell these apart. A number is negated if
    the op allows that, since a negative argument often has a code path of its own.
    """

    def edit(sample: Sample) -> Iterator[Sample]:
        numbers = {at: x for at, x in enumerate(sample.leaves) if type(x) in (bool, int, float)}
        wanted = results(sample) if numbers and not writes_to_an_operand(sample) else []
        family = [sample]
        for at in sorted(numbers, key=lambda at: opinfo.digest(f"{numbers}/{at}")):
            if not wanted or len(family) > most:
                break
            x = numbers[at]
            changed = (sample.with_leaf(at, y) for y in ([not x] if x is bool(x) else [-x, x + 1]))
            family += itertools.islice((y for y in changed if _differs(results(y), wanted)), 1)
        if family[1:]:
            functions = [member.as_function(torch.device("cpu"))[0] for member in family]
            yield Sample(lambda *xs: [f(*xs) for f in functions], tuple(sample.tensors), {})

    return dataclasses.replace(unchanged(), name="beside its siblings", edit=edit)


def _differs(found: list[torch.Tensor], wanted: list[torch.Tensor]) -> bool:
    """A result that is not finite shows an argument outside the op's domain."""
    is_same = len(found) == len(wanted) and all(map(is_unchanged, found, wanted))
    return bool(found) and not is_same and all(x.isfinite().all() for x in found)


def with_scalar(place: int, value: float) -> Variation:
    """A Python number in place of the first or the last of several tensors."""

    def edit(sample: Sample) -> list[Sample]:
        places = [at for at, x in enumerate(sample.leaves) if isinstance(x, torch.Tensor)]
        return [sample.with_leaf(places[place], value)] if len(places) > 1 else []

    name = f"{value} as the {'last' if place else 'first'} operand"
    return dataclasses.replace(unchanged(), name=name, edit=edit)


def with_complex_numbers() -> Variation:
    """The operands are complex, and so is each Python number that eager accepts so."""

    def edit(sample: Sample) -> Iterator[Sample]:
        changed = base = sample.mapped(with_imaginary_part)
        for at, x in enumerate(sample.leaves):
            if type(x) in (int, float) and results(other := changed.with_leaf(at, x + 0.5j)):
                changed = other
        if changed is not base:
            yield changed

    return dataclasses.replace(unchanged(), name="complex numbers", edit=edit)


def with_negative_dims() -> Variation:
    """Every dimension counts from the end. An integer is one if that leaves the results alone."""

    def edit(sample: Sample) -> Iterator[Sample]:
        rank = sample.tensors[0].dim() if sample.tensors else 0
        dims = {at: x for at, x in enumerate(sample.leaves) if type(x) is int and 0 <= x < rank}
        wanted, changed = results(sample) if dims else [], sample
        for at, dim in dims.items() if wanted else ():
            for length in (rank, rank + 1):  # `stack` counts in its result
                found = results(other := changed.with_leaf(at, dim - length))
                if len(found) == len(wanted) and all(map(is_unchanged, found, wanted)):
                    changed = other
                    break
        if changed is not sample:
            yield changed

    def score(tensors: list[torch.Tensor]) -> int:
        return max((min(x.dim(), 3) for x in tensors[:1] if x.numel()), default=0)

    return dataclasses.replace(unchanged(), name="negative dimensions", score=score, edit=edit)


def with_wide_number() -> Variation:
    """An integer op's last number, or else its last operand, is an integer beyond 32 bits."""

    def edit(sample: Sample) -> Iterator[Sample]:
        places = [at for at, x in enumerate(sample.leaves) if at and type(x) in (int, float)]
        places = places or [at for at, x in enumerate(sample.leaves) if at and torch.is_tensor(x)]
        for at in places[-1:]:
            changed = sample.with_leaf(at, 2**33 + 3)
            if (found := results(changed)) and not any(x.is_floating_point() for x in found):
                yield changed

    return dataclasses.replace(unchanged(), name="a wide number", dtype_name="int64", edit=edit)


def on_its_own_numbers(dtype: torch.dtype) -> Variation:
    """The first operand holds the op's float arguments, and the floats on both sides of each.

    There `>` differs from `>=`. In float32 the arguments are exact. In half precision they are
    not, so that it shows if a backend rounds them before it compares.
    """

    def edit(sample: Sample) -> Iterator[Sample]:
        numbers = {at: x for at, x in enumerate(sample.leaves) if type(x) is float and abs(x) < 99}
        if not (any(numbers.values()) and len(sample.tensors) == 1):
            return
        for at, x in numbers.items():
            numbers[at] = round(x * 16) / 16 + (dtype != torch.float32) * math.copysign(1 / 8191, x)
            sample = sample.with_leaf(at, numbers[at])
        near = torch.tensor([*numbers.values()], dtype=dtype)
        near = torch.cat([near, -near])
        step = (near.abs() + 1) * torch.finfo(dtype).eps
        yield sample.mapped(lambda _: torch.stack([near - step, near, near + step]))

    name = f"its own numbers in {str(dtype).removeprefix('torch.')}"
    return Variation(name, edit=edit)
