"""Turns whatever a data loader yields into inputs that a graph can take."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from tqdm import tqdm

from refcompiler.errors import OptionError
from refcompiler.ir import symbols
from refcompiler.ir.program import Program
from refcompiler.ir.signature import InputSpec
from refcompiler.torch_compat import pytree

_QUIET_SECONDS = 2  # the progress bar appears only after this long

# Calibration data. Each call starts a new pass over it, and each item is a program's flat inputs.
Data = Callable[[], Iterable[Sequence[Any]]]


def source(loader: Iterable[Any] | None, program: Program) -> Data | None:
    """Calibration data from the loader, or else from the example tensors; None with neither."""
    signature, examples = program.signature, program.examples
    if loader is not None:
        return lambda: read(loader, signature.specs, signature.ranges)
    if examples is None:
        return None
    return lambda: [examples]


def read(
    loader: Iterable[Any], specs: Sequence[InputSpec], ranges: symbols.Ranges
) -> Iterator[list[Any]]:
    """Yield each batch as flat inputs. A batch of the wrong size is split, or repeats its rows."""
    tensor_specs = [spec for spec in specs if spec.dtype is not None]
    usual = {symbol: bounds.opt for symbol, bounds in ranges.items()}
    number = 0
    with tqdm(
        loader, "refcompiler: calibrating", unit="batch", delay=_QUIET_SECONDS, leave=False
    ) as bar:
        for number, batch in enumerate(bar, start=1):
            try:
                tensors = list(map(_convert, _pick(batch, tensor_specs), tensor_specs))
                pieces = _pieces(tensors, tensor_specs, ranges)
            except ValueError as error:
                raise OptionError(f"calibration batch {number}: {error}") from None
            for piece in pieces:
                yield [
                    piece.pop(0)
                    if spec.dtype is not None
                    else int(symbols.evaluate(spec.sizes[0], usual))
                    if spec.sizes
                    else spec.fixed
                    for spec in specs
                ]
    if not number:
        spent = "; an iterator can be read only once" if isinstance(loader, Iterator) else ""
        raise OptionError(f"autocast_calibration_dataloader is empty{spent}")


def _pick(batch: Any, specs: Sequence[InputSpec]) -> list[torch.Tensor]:
    """The batch's tensor for each input spec, by name or position. Extras (labels) are ignored."""
    is_named = isinstance(batch, Mapping)
    leaves = pytree.tree_flatten_with_path(dict(batch) if is_named else batch)[0]
    tensors = {path: leaf for path, leaf in leaves if isinstance(leaf, torch.Tensor)}
    picked = []
    for position, spec in enumerate(specs):
        named = [leaf for path, leaf in tensors.items() if _names(path, spec)]
        if len(named) == 1:
            picked += named
        elif position < len(tensors) and (not is_named or len(tensors) == len(specs) == 1):
            picked.append(list(tensors.values())[position])
        else:
            has = f"its keys are {list(batch)}" if is_named else f"it holds {len(tensors)} tensors"
            raise ValueError(f"no tensor for input {spec.name!r}; {has}")
    return picked


def _names(path: Sequence[Any], spec: InputSpec) -> bool:
    """Whether a pytree path into a batch has a dict key that matches the input spec's name."""
    for start, step in enumerate(path):
        if isinstance(step, pytree.MappingKey):
            rest = pytree.keystr(tuple(path[start + 1 :]))
            return spec.name == f"{step.key}{rest}" or spec.name.endswith(f"{step}{rest}")
    return False


def _convert(tensor: torch.Tensor, spec: InputSpec) -> torch.Tensor:
    assert spec.dtype is not None
    if tensor.is_floating_point() != spec.dtype.is_floating_point:
        raise ValueError(f"input {spec.name!r} is {tensor.dtype}, but the model takes {spec.dtype}")
    fits = tensor.dim() == len(spec.sizes) and all(
        got == wanted or not wanted.is_Integer
        for got, wanted in zip(tensor.shape[1:], spec.sizes[1:], strict=True)
    )
    if not fits or not tensor.numel():
        raise ValueError(
            f"input {spec.name!r} has shape {tuple(tensor.shape)}, but the model takes {spec.sizes}"
        )
    # A copy, since the model may write to it.
    return tensor.detach().to(spec.device, spec.dtype, copy=True)


def _pieces(
    tensors: list[torch.Tensor], specs: Sequence[InputSpec], ranges: symbols.Ranges
) -> Iterable[list[torch.Tensor]]:
    """Split or repeat a batch along its first dimension, into sizes that the graph accepts."""
    resized = {}
    for index, (tensor, spec) in enumerate(zip(tensors, specs, strict=True)):
        if spec.sizes:
            low, _, high = (shape[0] for shape in symbols.profile(spec.sizes[:1], ranges))
            if not low <= len(tensor) <= high:
                resized[index] = len(tensor), min(max(len(tensor), low), high)
    if not resized:
        return [tensors]
    if len(set(resized.values())) > 1:
        sizes = {specs[index].name: given for index, (given, _) in resized.items()}
        raise ValueError(f"the inputs do not share one batch size: {sizes}")
    given, wanted = next(iter(resized.values()))
    return (
        [
            x[torch.arange(start, start + wanted) % given] if index in resized else x.clone()
            for index, x in enumerate(tensors)
        ]
        for start in range(0, given, wanted)
    )
