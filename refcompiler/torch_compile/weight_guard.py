"""Tells whether weights have changed, whoever wrote to them.

A weight's checksum decides. On a GPU that is too slow to take on each call, so the weight's storage
is marked copy-on-write. PyTorch clears that mark whenever it hands out a writable pointer: to an
in-place op, through `.data`, to a batch norm or to a Triton kernel. Only a weight without its mark
is summed again. Version counters would miss all of these writers but the first.
"""

import contextlib
import functools
import threading
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from refcompiler import torch_compat

# NumPy and mapped files write to host memory without asking PyTorch, so it is summed on each call.
MARKED_DEVICES = {"cuda"}

_guards: weakref.WeakSet["WeightGuard"] = weakref.WeakSet()
_marking = threading.RLock()


class WeightGuard:
    """Remembers the state of some tensors, without keeping them alive."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._addresses, self._offsets = _places(weights)
        self._checksums = list(map(_checksum, weights))
        self._remarked: set[int] = set()  # addresses that were marked since we last looked
        with _marking:
            _guards.add(self)
            self._mark(weights)

    def changed(self, weights: Sequence[torch.Tensor]) -> set[int]:
        """The positions of those whose values have changed."""
        # In this order, so that another thread cannot mark a weight unnoticed.
        marks, places = [*map(torch_compat.is_copy_on_write, weights)], _places(weights)
        if all(marks) and places == (self._addresses, self._offsets) and not self._remarked:
            return set()
        with _marking:
            known = zip(self._addresses, self._offsets, strict=True)
            suspects = [
                index
                for index, (now, before) in enumerate(zip(zip(*places), known, strict=True))  # noqa: B905
                if not marks[index] or now != before or now[0] in self._remarked
            ]
            found = {i for i in suspects if _checksum(weights[i]) != self._checksums[i]}
            if not found:
                self._addresses, self._offsets = places
                self._mark([weights[index] for index in suspects])
        return found

    def _mark(self, weights: Sequence[torch.Tensor]) -> None:
        marked = set()
        for weight in weights:
            if weight.device.type in MARKED_DEVICES and not torch_compat.is_copy_on_write(weight):
                _unmark_before_list_ops()
                with contextlib.suppress(RuntimeError):  # memory that another library owns
                    torch_compat.mark_copy_on_write(weight)
                    marked.add(torch_compat.storage_address(weight))
        # Other graphs may read the same weights, and have yet to see that the mark was gone.
        for guard in _guards if marked else ():
            guard.suspect(marked)
        self._remarked = set()

    def suspect(self, addresses: set[int]) -> None:
        """Sum the weights at these addresses again, although they are marked."""
        self._remarked |= addresses.intersection(self._addresses)


@functools.cache
def _unmark_before_list_ops() -> torch.library.Library:
    """Make every op that writes to a list of tensors ask for write access, as all other ops do.

    On CUDA the kernels of `_foreach_mul_`, the fused optimizers and their like take read-only
    pointers, and write through them. The cache keeps the library, and so its kernels, alive.
    """

    def unmark(op: Any, places: list[int], keys: Any, *args: Any, **kwargs: Any) -> Any:
        for place in places:
            for tensor in filter(torch_compat.is_copy_on_write, args[place]):
                tensor.data_ptr()
        return op.redispatch(keys.remove(torch.DispatchKey.BackendSelect), *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    for op, places in torch_compat.ops_that_write_lists():
        kernel = torch.compiler.disable(functools.partial(unmark, op, places))
        # Each call passes this dispatch key just before its device's kernel.
        library.impl(op, kernel, "BackendSelect", with_keyset=True)
    return library


def _places(weights: Sequence[torch.Tensor]) -> tuple[list[int], list[int]]:
    """Where each tensor starts. `data_ptr` would clear the mark. `map` is for speed."""
    offsets: list[int] = [*map(torch.Tensor.storage_offset, weights)]  # type: ignore[list-item]
    return [*map(torch_compat.storage_address, weights)], offsets


def _checksum(weight: torch.Tensor) -> int:
    # A copy, since NumPy would stop the weight's own storage from being resized.
    flat = torch.empty(weight.numel(), dtype=weight.dtype, device="cpu")
    flat.view(weight.shape).copy_(weight.detach())
    return zlib.crc32(flat.view(torch.uint8).numpy().data)
