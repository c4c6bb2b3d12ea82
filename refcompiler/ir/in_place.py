"""`write_rows`: the one op of a lowered graph that writes in place, as into a KV cache.

Nothing else in the graph reads the tensor that it is given. So the rows that it overwrites are
never seen, and running the graph twice on the same inputs gives what running it once does. Warm-up
runs and CUDA graph capture rely on that.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

_library = torch.library.Library("refcompiler", "DEF")
# It writes along `dim`: at the positions `index`, or with none, from `start` on.
_library.define(
    "write_rows(Tensor(a!) cache, Tensor rows, int dim, Tensor? index, SymInt start) -> Tensor(a!)"
)
WRITE_ROWS = torch.ops.refcompiler.write_rows.default


def _write_rows(
    cache: torch.Tensor, rows: torch.Tensor, dim: int, index: torch.Tensor | None, start: int
) -> torch.Tensor:
    if index is None:
        torch.ops.aten.slice(cache, dim, start, start + rows.shape[dim]).copy_(rows)
    else:
        torch.ops.aten.index_put_(cache, [*[None] * dim, index], rows)
    return cache


_library.impl("write_rows", _write_rows, "CompositeExplicitAutograd")


def written_dim(node: Node) -> int | None:
    """The dimension along which the graph writes to this input in place, if it does."""
    writes = (x.args[2] for x in node.users if x.target is WRITE_ROWS and x.args[0] is node)
    return next(writes, None)  # type: ignore[return-value]


def as_cache(shape: Sequence[Any], dim: int) -> list[Any]:
    """The same memory as TensorRT's cache layer wants it: batch, heads, rows and width."""
    batch = shape[0] if dim else 1
    return [batch, math.prod(shape[1:dim]), shape[dim], math.prod(shape[dim + 1 :])]
