"""Variations that change a sample's Python numbers, or put one in a tensor's place."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch

from refcompiler.testing import opinfo
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.sweeps.variations import Variation, unchanged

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


def with_scalar(place: int, value: float) -> Variation:
    """A Python number in place of the first or the last of several tensors."""

    def edit(sample: Sample) -> list[Sample]:
        places = [at for at, x in enumerate(sample.leaves) if isinstance(x, torch.Tensor)]
        return [sample.with_leaf(places[place], value)] if len(places) > 1 else []

    name = f"{value} as the {'last' if place else 'first'} operand"
    return dataclasses.replace(unchanged(), name=name, edit=edit)
