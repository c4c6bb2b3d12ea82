"""Random changes to a sample's arguments, shapes and dtypes. Eager may reject any of them."""

import dataclasses
import math
import zlib
from collections.abc import Sequence
from random import Random
from typing import Any

import torch

from refcompiler.testing.opinfo import Sample
from refcompiler.testing.sweeps.trials import MOST_ELEMENTS

# Backends have code paths of their own for 1, and on each side of vector widths and tile sizes.
_SIZES = (1, 1, 1, 1, 2, 2, 3, 4, 4, 6, 7, 8, 8, 9, 16, 16, 17, 32, 33, 64, 130, 1031)
_ROOM = 3000  # the most elements that a change of one size may give an operand


def with_other_numbers(sample: Sample, random: Random) -> Sample:
    """One or two Python numbers change. Floats stay exact in half precision."""
    numbers = [(at, x) for at, x in enumerate(sample.leaves) if type(x) in (bool, int, float)]
    first = sample.tensors[0].shape if sample.tensors else ()
    size = random.choice([*first] or [1])
    for at, x in random.sample(numbers, min(len(numbers), random.choice([1, 1, 2]))):
        choices: list[Any] = [not x]
        if type(x) is int:
            choices = [0, 1, 2, -1, -2, -x, x + 1, x - 1, x - len(first), size, -size, size + 2]
        elif type(x) is float:
            choices = [0.0, 1.0, 0.5, 2.0, 3.0, 1.5, 0.25, 1, 2]
            if not 0 <= x < 1:  # eager does not check the sign of every probability or epsilon
                choices += [-1.0, -0.5, -2.0]
        sample = sample.with_leaf(at, random.choice(choices))
    return sample


def crossed(sample: Sample, others: Sequence[Sample], random: Random) -> Sample:
    """Takes some arguments that are no tensors from another sample, or leaves some out."""

    def taken(own: Any, other: Any) -> Any:
        has_tensors = Sample(sample.op, (own, other), {}).tensors
        return own if has_tensors or random.random() < 0.5 else other

    other, missing = random.choice(others), object()
    args = (*map(taken, sample.args, other.args), *sample.args[len(other.args) :])
    kwargs = {
        name: taken(sample.kwargs.get(name, missing), other.kwargs.get(name, missing))
        for name in {**sample.kwargs, **other.kwargs}
    }
    return Sample(sample.op, args, {k: x for k, x in kwargs.items() if x is not missing})


def reshaped(sample: Sample, random: Random) -> Sample:
    """Changes a size or a rank, in one operand or in all that seem to share it."""
    old = [tuple(x.shape) for x in sample.tensors]
    one, size = random.randrange(len(old)), random.choice(_SIZES)
    shape = old[one]
    dim = random.randrange(-len(shape), 0) if shape else None
    how = random.choice(["place", "place", "value", "value", "rank", "rank", "broadcast", "all"])
    if how == "all":  # an elementwise op takes any shape
        other = tuple(random.choices(_SIZES, k=random.choice([0, 1, 1, 2, 2, 3, 4, 4, 5])))
        new = [other if each == shape else each for each in old]
    elif how == "rank" or dim is None:
        other = shape[1:] if shape and random.random() < 0.3 else (min(size, 4), *shape)
        new = [other if each == shape else each for each in old]
    elif how == "broadcast":
        other = random.choice([_with(shape, dim, 1), shape[1:], (1,) * len(shape), ()])
        new = [*old[:one], other, *old[one + 1 :]]
    elif how == "place":
        shared = [len(each) >= -dim and each[dim] == shape[dim] for each in old]
        new = [_with(x, dim, size) if is_so else x for x, is_so in zip(old, shared, strict=True)]
    else:  # wherever this size stands, as in `layer_norm(x, [size], weight)`
        new = [tuple(size if n == shape[dim] else n for n in each) for each in old]
        for at, x in enumerate(sample.leaves):
            if type(x) is int and x == shape[dim] > 2:
                sample = sample.with_leaf(at, size)
    if any(math.prod(a) > max(math.prod(b), _ROOM) for a, b in zip(new, old, strict=True)):
        return sample
    shapes = iter(new)
    return sample.mapped(lambda x: _redrawn(x, next(shapes)))


def _with(shape: tuple[int, ...], dim: int, size: int) -> tuple[int, ...]:
    return (*shape[:dim], size, *shape[dim:][1:])


def _redrawn(x: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """New values from the range of `x`. They are sorted if it is, as boundaries must be."""
    if x.shape == shape:
        return x
    generator = torch.Generator().manual_seed(zlib.crc32(repr((x.shape, shape)).encode()))
    finite = x[x.isfinite()].double()
    low, high = map(float, finite.aminmax()) if finite.numel() > 1 else (0.0, 1.0)
    drawn = torch.rand(shape, generator=generator, dtype=torch.float64)
    y = drawn * (high - low) + low
    y = (y if x.is_floating_point() else y.round()).to(x.dtype)
    is_sorted = x.dim() and x.shape[-1] > 2 and torch.equal(x, x.sort().values)
    return y.sort().values if is_sorted and shape else y


def cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.bool:
        return x > 0
    return (x if dtype.is_signed or x.dtype == torch.bool else x.abs()).to(dtype)


def in_dtypes(
    sample: Sample, source: torch.dtype, dtypes: Sequence[torch.dtype], random: Random
) -> Sample:
    """The operands in `source` get the first of `dtypes`, but for one, which gets the last."""
    places = [at for at, x in enumerate(sample.leaves) if getattr(x, "dtype", None) == source]
    odd = random.choice(places) if len(places) > 1 else None
    for at in places:
        sample = sample.with_leaf(at, cast(sample.leaves[at], dtypes[-1 if at == odd else 0]))
    return sample


def with_a_scalar(sample: Sample, random: Random) -> Sample:
    """A Python number stands for one of several tensors."""
    places = [at for at, x in enumerate(sample.leaves) if torch.is_tensor(x)]
    if len(places) < 2:
        return sample
    value = random.choice([0, 1, 1, -1, 2, 3, -2, 0.0, 1.0, 0.5, -0.5, 2.0, -1.5, 8, True])
    return sample.with_leaf(random.choice([*places, *places[1:]]), value)


def in_place(sample: Sample, variant: Any) -> Sample:
    return dataclasses.replace(sample, op=variant) if variant else sample


def is_small(sample: Sample) -> bool:
    return bool(sample.tensors) and all(x.numel() <= MOST_ELEMENTS // 8 for x in sample.tensors)
