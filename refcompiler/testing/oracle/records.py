"""What one call did, in a form that later calls cannot change."""

import collections
import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch

from refcompiler.torch_compat import pytree

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass(frozen=True)
class Record:
    """A call's outputs and its arguments afterwards, copied, by name."""

    values: dict[str, Any]
    structure: str
    sharing: frozenset[tuple[str, str]]  # the pairs of tensors that share memory


def record(
    function: Callable[..., Any],
    call: Call,
    observe: Callable[..., Any] | None = None,
    on_cpu: bool = False,
) -> tuple[Record, Any]:
    """Make a call, and return its record and its live outputs. `on_cpu` puts the copies there."""
    args, kwargs = call
    seen = outputs = function(*args, **kwargs)
    if observe is not None:
        given = (outputs, *args)
        seen = observe(
            *(pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, given) if on_cpu else given)
        )
    values = named_leaves(output=seen, args=args, kwargs=kwargs)
    tensors = {name: x for name, x in values.items() if isinstance(x, torch.Tensor)}
    by_memory = collections.defaultdict(list)
    for name, x in tensors.items():
        if x.numel():
            storage = x.untyped_storage()  # it has no address on some devices
            by_memory[storage.data_ptr() or id(storage)].append(name)
    sharing = frozenset(
        pair for names in by_memory.values() for pair in itertools.combinations(names, 2)
    )
    copies = {name: copy_of(x, on_cpu) for name, x in tensors.items()}
    return Record({**values, **copies}, repr(pytree.tree_structure(outputs)), sharing), outputs


def named_leaves(**nests: Any) -> dict[str, Any]:
    return {
        name + pytree.keystr(path): leaf
        for name, nest in nests.items()
        for path, leaf in pytree.tree_flatten_with_path(nest)[0]
    }


def copy_of(x: torch.Tensor, on_cpu: bool) -> torch.Tensor:
    """For the CPU, this asks nothing of `x`'s device but the transfer."""
    return (x.to("cpu", copy=True) if on_cpu else x.clone()).detach()


def is_float8(dtype: object) -> bool:
    return isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype.itemsize == 1


def identical(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    if is_float8(first.dtype):
        first, second = first.float(), second.float()
    return (first == second) | (first.isnan() & second.isnan())


def is_unchanged(now: torch.Tensor, before: torch.Tensor) -> bool:
    if (now.dtype, now.shape) != (before.dtype, before.shape):
        return False
    if type(now) is type(before) and hasattr(now, "__tensor_flatten__"):  # such as torchao's
        parts = now.__tensor_flatten__()[0]
        return all(is_unchanged(getattr(now, name), getattr(before, name)) for name in parts)
    return now.device == before.device and (
        torch.equal(now, before) or bool(identical(now, before).all())
    )
