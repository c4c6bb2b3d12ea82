"""Turns a write to some rows of a buffer or an input back into an in-place one.

Functionalization makes it a whole new tensor, which the epilogue copies over the old. For a KV
cache that would be two copies of the whole for each token.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from refcompiler.ir import graphs, ops, symbols
from refcompiler.ir.in_place import WRITE_ROWS
from refcompiler.ir.ops import aten

_RANGES = ops.family("arange")
_WRITES = ops.family("index_copy index_put select_scatter slice_scatter")


def write_in_place(body: Graph, epilogue: Graph, accepts: Callable[[Node, bool], bool]) -> None:
    """`accepts` gets each new node, and whether its rows are known to follow one another."""
    values = [*graphs.placeholders(body), *graphs.outputs(body)]
    passed: dict[Any, Node] = dict(zip(graphs.placeholders(epilogue), values, strict=True))
    for commit in epilogue.find_nodes(op="call_function", target=aten.copy_.default):
        cache, last = (passed[x] for x in commit.args)
        node = _whole(last)
        if node.target not in _WRITES or _whole(node.args[0]) is not cache:
            continue
        with body.inserting_before(last):
            if (arguments := _as_write(node)) is None:
                continue
            new = graphs.inherit(body.call_function(WRITE_ROWS, (cache, *arguments)), node)
        new.meta["val"] = graphs.value(cache)
        readers = set(cache.users) - graphs.only_for(last) - {new}
        is_unseen = all(map(graphs.is_size, readers)) and cache not in arguments
        if is_unseen and accepts(new, _is_consecutive(node, new.args[3])):
            graphs.replace(last, new)
        else:
            body.erase_node(new)
    graphs.remove_dead_code(body)


def _whole(node: Any) -> Node:
    """Look through slices that take everything, as the first two of `cache[:, :, 3:5]` do."""
    while node.target in (aten.slice.Tensor, aten.slice_scatter.default):
        inner = node.args[node.target is aten.slice_scatter.default]
        if not symbols.same_shape(*graphs.value([node, inner])):
            break
        node = inner
    return node


def _as_write(node: Node) -> tuple[Node, int, Node | None, Any] | None:
    """The arguments of `write_rows` after the cache, if it can do this node's work."""
    given: Any = graphs.arguments(node)
    cache = graphs.value(node)
    rows = given.get("source") or given.get("values") or given.get("src")
    dim, index, start = given.get("dim"), given.get("index"), given.get("start") or 0
    if "indices" in given:
        [(dim, index), *more] = [x for x in enumerate(given["indices"]) if x[1] is not None]
        if more or given["accumulate"]:
            return None
    if "src" in given:
        if node.target is aten.select_scatter.default:
            index, start = None, index
        if given.get("step", 1) != 1 or not symbols.expression(graphs.value(start)).is_nonnegative:
            return None
        shape = list(graphs.value(rows).shape)
        if rows.target is aten.copy.default and torch.is_tensor(graphs.value(rows.args[1])):
            rows = rows.args[1]  # the copy reads the old rows only for their shape
        rows = _with_rank(rows, len(shape))
        if node.target is aten.select_scatter.default:
            rows = _unsqueezed(rows, dim)
        count = shape[dim] if len(shape) == cache.dim() else 1
    else:
        positions, rows = graphs.value(index), _with_rank(rows, cache.dim())
        if positions.dim() != 1 or positions.dtype not in (torch.int32, torch.int64):
            return None
        count = positions.shape[0]
    example = graphs.value(rows)
    if 0 < example.dim() == cache.dim() and symbols.same_size(example.shape[dim], count):
        return rows, dim % cache.dim(), index, start
    return None


def _with_rank(node: Node, rank: int) -> Node:
    """An assignment drops its source's leading dimensions of size 1."""
    return _with_rank(_unsqueezed(node, 0), rank) if graphs.value(node).dim() < rank else node


def _unsqueezed(node: Node, dim: int) -> Node:
    view = graphs.inherit(node.graph.call_function(aten.unsqueeze.default, (node, dim)), node)
    view.meta.update({"val": graphs.value(node).unsqueeze(dim), graphs.STANDS_FOR: 0})
    return view


def _is_consecutive(node: Node, index: Any) -> bool:
    if index is None or symbols.same_size(graphs.value(index).shape[0], 1):
        return True
    # `index_put` wraps negative positions around, so that -1 and 0 are far apart.
    return node.target is aten.index_copy.default and _counts_up(index)


def _counts_up(node: Any) -> bool:
    """Whether it is `arange(n)` plus numbers."""
    if not isinstance(node, Node) or graphs.value(node).dtype != torch.int64:
        return False
    if node.target in _RANGES:
        return graphs.arguments(node).get("step", 1) == 1
    if node.target is not aten.add.Tensor or graphs.arguments(node)["alpha"] != 1:
        return False
    varying = [x for x in node.args[:2] if _has_several(graphs.value(x))]
    return len(varying) == 1 and _counts_up(varying[0])


def _has_several(example: Any) -> bool:
    return any(not symbols.same_size(size, 1) for size in getattr(example, "shape", ()))
