"""Follows float dtypes through an eager run, to tell which of them can have rounded each result."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from refcompiler.testing.oracle.references import rounding_dtypes
from refcompiler.torch_compat import OpOverload, TorchDispatchMode, pytree, schema


class Lineage(TorchDispatchMode):
    """Marks memory, and not tensors, so that a write through one view marks all the others."""

    supports_higher_order_operators = True

    def __init__(self, exact_casts: bool) -> None:
        super().__init__()
        self._exact_casts = exact_casts
        self._by_memory = WeakIdKeyDictionary()
        self._escaped: set[torch.dtype] = set()  # into Python numbers, which any later op may read

    def of(self, x: torch.Tensor) -> set[torch.dtype]:
        """The dtypes in which a tensor, or anything that it was computed from, was rounded."""
        return set(self._by_memory.get(_memory(x), ()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given, results = _tensors((args, kwargs)), _tensors(result)
        dtypes = rounding_dtypes(func, args, result, self._exact_casts)
        dtypes = dtypes.union(self._escaped, *map(self.of, given))
        may_write = not isinstance(func, OpOverload) or schema(func).is_mutable
        if isinstance(result, int | float):
            self._escaped = dtypes
        for x in results + given * may_write:
            self._by_memory[_memory(x)] = dtypes | self.of(x)
        return result


def _memory(x: torch.Tensor) -> Any:
    return x.untyped_storage() if x.layout == torch.strided else x


def _tensors(nest: Any) -> list[torch.Tensor]:
    return list(filter(torch.is_tensor, pytree.tree_leaves(nest)))
