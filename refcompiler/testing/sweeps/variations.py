"""What a variation is, and those that change a sample's tensors: layouts, sizes, dtypes, values."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from refcompiler.testing import opinfo
from refcompiler.testing.cases import Guarded, Random
from refcompiler.testing.opinfo import Sample
from refcompiler.testing.sweeps.trials import MOST_ELEMENTS, results, writes_to_an_operand
from refcompiler.testing.templates import operands
from refcompiler.torch_compat import pytree

Specs = list[Random]
Function = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Variation:
    """A change to a sample. It is tried on an op's samples until eager accepts one."""

    name: str
    # Maps the tensors to the operands of each call. No calls: it does not suit this sample.
    calls: Callable[[list[torch.Tensor]], list[Specs]] = lambda xs: as_they_are(xs)
    dtype_name: str = "float32"  # of the samples that it starts from
    in_place: bool = False  # call `add_` for `add`
    may_alias: bool = False  # a view op gets the operand itself, and not a copy
    may_be_invalid: bool = False  # the shapes or the numbers may no longer fit together
    # Whether the operand at this place is stored in the module, and not an argument.
    is_weight: Callable[[int], bool] = lambda _: False
    # Scores a sample by its tensors. Those with the highest score are tried first.
    score: Callable[[list[torch.Tensor]], Any] = lambda _: 0
    # Maps a sample to those that are tried in its place, in turn.
    edit: Callable[[Sample], Iterable[Sample]] = lambda sample: [sample]
    # Maps the op and the sample's tensors to what is compiled in the op's place.
    surround: Callable[[Function, list[torch.Tensor]], Function] = lambda function, _: function


def fixed(tensor: torch.Tensor, layout: str | None = None) -> Random:
    """An operand that has this tensor's values on every call."""
    shape, view = operands.laid_out(tuple(tensor.shape), layout)

    def fill(memory: torch.Tensor) -> torch.Tensor:
        return eval(f"x{view}", {"x": memory}).copy_(tensor)

    # The gaps hold values that are no valid index, and that spoil a sum.
    within = None if tensor.dtype == torch.bool else (100, 120)
    return Random(*shape, dtype=tensor.dtype, within=within, then=fill)


def as_they_are(tensors: list[torch.Tensor]) -> list[Specs]:
    """One call, with the values of these tensors."""
    return [[*map(fixed, tensors)]]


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
        return [[*map(fixed, tensors, layouts)]] * changes

    name = f"{first or 'dense'} and {others or 'dense'}" + ", in place" * in_place
    return Variation(name, calls, in_place=in_place, may_alias=in_place)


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
        return [specs] * all(math.prod(x.shape_at("max")) <= MOST_ELEMENTS for x in specs)

    what = "dynamic" if isinstance(size, Guarded) else size
    return Variation(f"size {what} in dimension {dim}", calls, may_be_invalid=True)


def unchanged() -> Variation:
    return Variation("dense", lambda xs: as_they_are(xs) * (xs[0].numel() > 1))


def trivial(name: str, holds: Callable[[torch.Tensor], bool]) -> Variation:
    """OpInfo's own samples with an empty or a 0-dim operand, which other variations take last."""
    return Variation(name, lambda xs: as_they_are(xs) * any(map(holds, xs)))


def in_shape(*shape: int) -> Variation:
    """The first operand gets this shape, and so do the others that had the same shape as it."""

    def edit(sample: Sample) -> Iterable[Sample]:
        tensors, generator = sample.tensors, torch.Generator().manual_seed(0)

        def redraw(x: torch.Tensor) -> torch.Tensor:
            return _like(x, shape, False).draw("opt", generator, x.device)

        if tensors and all(x.numel() > 1 and x.isfinite().all() for x in tensors):
            yield sample.mapped(lambda x: redraw(x) if x.shape == tensors[0].shape else x)

    return Variation(f"shape {shape}", may_be_invalid=True, edit=edit)


def preferably_in_shape(*shape: int) -> Variation:
    """Like `in_shape`, but a sample that cannot take the shape stays as it is."""
    base = in_shape(*shape)
    return dataclasses.replace(base, edit=lambda sample: [*base.edit(sample), sample])


def with_equal_sizes(size: int = 4) -> Variation:
    """All dimensions but those of size 1 get one size, so that taking the wrong one is no error."""

    def redraw(x: torch.Tensor) -> torch.Tensor:
        shape = [size if length > 1 else 1 for length in x.shape]
        indices = x.remainder(size) if x.dtype in (torch.int32, torch.int64) else x
        return _like(indices, shape, False).draw("opt", generator, x.device)

    def edit(sample: Sample) -> Iterable[Sample]:
        tensors = sample.tensors
        if (
            tensors
            and tensors[0].dim() > 1
            and all(x.numel() and x.isfinite().all() for x in tensors)
        ):
            generator.manual_seed(0)
            yield from filter(results, [sample.mapped(redraw)])

    def score(tensors: list[torch.Tensor]) -> int:
        return min(sum(length > 1 for x in tensors[:1] for length in x.shape), 3)

    generator = torch.Generator()
    return Variation("equal sizes", score=score, edit=edit)


def as_long_vector(size: int) -> Variation:
    """One row, longer than any one thread or tile takes. No result may grow much longer."""
    base = in_shape(size)
    return dataclasses.replace(base, edit=lambda sample: filter(results, base.edit(sample)))


def broadcast() -> Variation:
    """Each float operand repeats one row, with a stride of 0. A write to one is undefined."""

    def spec(x: torch.Tensor) -> Random:
        dims = [dim for dim, size in enumerate(x.shape) if size > 1]
        if not (dims and x.is_floating_point()):
            return fixed(x)
        row = x.narrow(dims[0], 0, 1)
        return Random(*row.shape, dtype=x.dtype, then=lambda y: y.copy_(row).expand(x.shape))

    return Variation(
        "broadcast",
        lambda xs: [[*map(spec, xs)]] * (xs[0].numel() > 1),
        score=lambda xs: any(x.dim() > 1 and x.numel() > 1 for x in xs[:1]),
        edit=lambda sample: [] if writes_to_an_operand(sample) else [sample],
    )


def channels_last() -> Variation:
    """Images and volumes with their channels last. Samples of a lower rank become images."""

    def is_image(x: torch.Tensor) -> bool:
        return x.dim() in (4, 5) and 1 < x.shape[1] < math.prod(x.shape[1:])

    def edit(sample: Sample) -> Iterable[Sample]:
        has_image = any(map(is_image, sample.tensors[:1]))
        return [sample] if has_image else in_shape(2, 3, 4, 5).edit(sample)

    return Variation(
        "channels_last",
        lambda xs: [[fixed(x, "channels_last" if is_image(x) else None) for x in xs]],
        may_be_invalid=True,
        score=lambda xs: max((x.dim() for x in xs[:1] if is_image(x)), default=0),
        edit=edit,
    )


def in_dtype(dtype: torch.dtype) -> Variation:
    source = "float32" if dtype.is_floating_point else "int32"

    def cast(x: torch.Tensor) -> torch.Tensor:
        if x.dtype != opinfo.DTYPES[source]:  # an index or a mask
            return x
        # A third of a float32 is no float32, so rounding to that shows.
        return x.double() * (1 - 2**-30 / 3) if source == "float32" else _as_integers(x, dtype)

    def edit(sample: Sample) -> list[Sample]:
        """One `dtype=torch.float32` would hold the whole case to that precision only."""
        for at, leaf in enumerate(sample.leaves):
            if leaf is torch.float32 and source == "float32":
                sample = sample.with_leaf(at, dtype)
        return [sample]

    name = str(dtype).removeprefix("torch.")
    return Variation(name, lambda xs: [[fixed(cast(x)) for x in xs]], source, edit=edit)


def in_complex() -> Variation:
    return Variation("complex64", lambda xs: unchanged().calls([*map(with_imaginary_part, xs)]))


def with_imaginary_part(x: torch.Tensor) -> torch.Tensor:
    return torch.complex(x, (x * 3).cos()) if x.dtype == torch.float32 else x


def _as_integers(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return (x if dtype.is_signed else x.abs()).to(dtype)


def with_one_operand_in(dtype: torch.dtype, place: int) -> Variation:
    """The float operand at this place gets another dtype than the rest, which promotes or not."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        floats = [x for x in tensors if x.is_floating_point()]
        if len(floats) < 2 or not all(map(torch.numel, tensors)):
            return []
        return [[fixed(x.to(dtype) if x is floats[place] else x) for x in tensors]]

    name = f"{'last' if place else 'first'} operand in {str(dtype).removeprefix('torch.')}"
    return Variation(name, calls, score=len)  # the optional operands are the likeliest to be missed


def with_weights(dtype_name: str, first: bool = False, zero_dim: bool = False) -> Variation:
    """The first operand, or all the others, are weights. Backends convert constants apart."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        suits = len(tensors) > 1 and not (zero_dim and tensors[-1].dim())
        return unchanged().calls(tensors) * suits

    name = f"{'a 0-dim weight' if zero_dim else 'weights'} {'first' if first else 'last'}"
    return Variation(name, calls, dtype_name, is_weight=lambda place: (place == 0) == first)


def beyond_32_bits() -> Variation:
    """Integers that neither int32 nor a float holds exactly, for ops with integer results."""

    def widen(x: torch.Tensor) -> torch.Tensor:
        return x.long() * (2**54 + 2**33 + 1) // 4 if x.dtype == torch.int32 else x

    def edit(sample: Sample) -> Iterable[Sample]:
        function, tensors = sample.as_function(torch.device("cpu"), copying=True)
        results = filter(torch.is_tensor, pytree.tree_leaves(function(*tensors)))
        return [] if any(x.is_floating_point() for x in results) else [sample.mapped(widen)]

    return Variation("wide int64", dtype_name="int32", edit=edit)


def on_values(*kinds: str) -> Variation:
    """One call for each kind of values that templates have."""

    def spec(x: torch.Tensor, kind: str) -> Random:
        if not x.is_floating_point():
            return fixed(x)
        return operands.Operand(tuple(x.shape)).spec(x.dtype, kind, None)

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        return [[spec(x, kind) for x in tensors] for kind in kinds] * (tensors[0].numel() >= 20)

    return dataclasses.replace(preferably_in_shape(4, 9), name="values", calls=calls)


def with_other_signs() -> Variation:
    """In one call the last float operand, such as a weight, is negative; in another, the rest."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        floats = [x for x in tensors if x.is_floating_point()]
        if len(floats) < 2 or floats[0].numel() < 2:
            return []
        return [
            [fixed(-x.abs() if any(x is y for y in some) else x) for x in tensors]
            for some in (floats[-1:], floats[:-1])
        ]

    return Variation("negative operands", calls, score=len)


def on_one_element(shape: tuple[int, ...], *values: float) -> Variation:
    """One call for each value. A short cut for a single element tends to assume a finite one."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        first, *others = tensors
        filled = (torch.full_like(first, value) for value in values)
        return [[*map(fixed, [x, *others])] for x in filled] * first.is_floating_point()

    return dataclasses.replace(in_shape(*shape), name=f"one element in {shape}", calls=calls)


def in_bands(dtype: torch.dtype, *bands: tuple[float, float]) -> Variation:
    """One call for each interval. The bound follows a result's size, so each needs its own call."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        def spec(x: torch.Tensor, band: tuple[float, float]) -> Random:
            return Random(*x.shape, dtype=dtype, within=band) if x.is_floating_point() else fixed(x)

        return [[spec(x, band) for x in tensors] for band in bands] * (tensors[0].numel() >= 20)

    name = f"bands of {str(dtype).removeprefix('torch.')}"
    return dataclasses.replace(preferably_in_shape(4, 9), name=name, calls=calls)


def beyond_float32() -> Variation:
    """Doubles that are too large for float32, and then too small. Their squares still fit."""

    def calls(tensors: list[torch.Tensor]) -> list[Specs]:
        scaled = ([x * k if x.is_floating_point() else x for x in tensors] for k in (1e60, 1e-60))
        return [[*map(fixed, each)] for each in scaled] * (tensors[0].numel() > 1)

    def edit(sample: Sample) -> Iterable[Sample]:
        widened = sample.mapped(lambda x: x.double() if x.is_floating_point() else x)
        return in_dtype(torch.float64).edit(widened)

    return Variation("beyond float32", calls, edit=edit)


def on_all_pairs(*values: float) -> Variation:
    """Two operands that pair each of these values with each. Random draws seldom meet (0, 0)."""
    column = torch.tensor(values)[:, None].expand(-1, len(values))
    return on_operands(column, column.T)


def on_operands(first: torch.Tensor, second: torch.Tensor | float) -> Variation:
    """A binary op gets these operands, whatever its sample had."""

    def edit(sample: Sample) -> list[Sample]:
        is_binary = len(sample.args) == len(sample.tensors) == 2
        return [dataclasses.replace(sample, args=(first, second))] * is_binary

    kinds = [getattr(x, "dtype", x) for x in (first, second)]
    name = "{} with {}".format(*kinds).replace("torch.", "")
    return Variation(
        name, dtype_name="float32" if first.is_floating_point() else "int32", edit=edit
    )
