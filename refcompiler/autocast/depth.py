"""Computes an op's reduction depth: how many terms it sums for each output element."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from refcompiler.ir import graphs, symbols
from refcompiler.torch_compat import OpOverload

Arguments = dict[str, Any]  # by schema name, with each tensor as its largest shape
Depth = Callable[[Arguments, torch.Size], int]


def _last_of(name: str) -> Depth:
    return lambda given, result: given[name][-1] if given[name] else 1


def _convolution(given: Arguments, result: torch.Size) -> int:
    return _transposed(given, result) if given.get("transposed") else math.prod(given["weight"][1:])


def _transposed(given: Arguments, result: torch.Size) -> int:
    return given["weight"][0] // given["groups"] * math.prod(given["weight"][2:])


def _einsum(given: Arguments, result: torch.Size) -> int:
    operands, arrow, output = given["equation"].replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, shape in zip(operands.split(","), given["tensors"], strict=True):
        head, _, tail = letters.partition("...")
        for letter, size in [
            *zip(head, shape, strict=False),
            *zip(tail[::-1], shape[::-1], strict=False),
        ]:
            sizes[letter] = max(size, sizes.get(letter, 1))
    kept = output if arrow else [letter for letter in sizes if operands.count(letter) == 1]
    return math.prod(size for letter, size in sizes.items() if letter not in kept)


def _shrinkage(given: Arguments, result: torch.Size) -> int:
    """Input elements per output element, which is the depth of a plain reduction."""
    return math.ceil(math.prod(next(iter(given.values()))) / max(result.numel(), 1))


def _window(count: int) -> Depth:
    def depth(given: Arguments, result: torch.Size) -> int:
        window = given["kernel_size"]
        return math.prod(window) if len(window) > 1 else window[0] ** count

    return depth


def _group_norm(given: Arguments, result: torch.Size) -> int:
    return math.prod(result[1:]) // (given.get("num_groups") or given["group"])


def _batch_norm(given: Arguments, result: torch.Size) -> int:
    return result.numel() // result[1] if given.get("training") else 1


def _table(depths: dict[str, Depth]) -> dict[str, Depth]:
    return {name: depth for names, depth in depths.items() for name in names.split()}


_MATMULS = _table(
    {
        "matmul mm bmm mv dot inner": _last_of("self"),
        "linear": _last_of("input"),
        "addmm": _last_of("mat1"),
        "addmv": _last_of("mat"),
        "baddbmm": _last_of("batch1"),
        "einsum": _einsum,
        "conv1d conv2d conv3d convolution": _convolution,
        "conv_transpose1d conv_transpose2d conv_transpose3d": _transposed,
    }
)
_OTHERS = _table(
    {
        "scaled_dot_product_attention _native_multi_head_attention": lambda given, _: max(
            given["key"][-2:]
        ),
        "_transformer_encoder_layer_fwd": lambda given, _: max(
            *given["src"][-2:], given["ffn_weight_2"][-1]
        ),
        "sum nansum mean nanmean var std var_mean std_mean": _shrinkage,
        "norm linalg_norm linalg_vector_norm": _shrinkage,
        "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": _shrinkage,
        "_adaptive_avg_pool2d _adaptive_avg_pool3d": _shrinkage,
        **{f"avg_pool{count}d": _window(count) for count in (1, 2, 3)},
        "layer_norm native_layer_norm rms_norm": lambda given, _: math.prod(
            given["normalized_shape"]
        ),
        "group_norm native_group_norm": _group_norm,
        "instance_norm": lambda given, result: (
            math.prod(result[2:]) if given["use_input_stats"] else 1
        ),
        "batch_norm native_batch_norm": _batch_norm,
    }
)


def measure(node: Node, ranges: symbols.Ranges) -> tuple[int, int]:
    """A node's depth of reduction and its multiply-adds, with dynamic sizes at their largest."""
    assert isinstance(node.target, OpOverload)
    name = node.target.overloadpacket.__name__
    depth_of = _MATMULS.get(name) or _OTHERS.get(name)
    values = graphs.value([graphs.arguments(node), node])
    if depth_of is None or symbols.depends_on_data(values):
        return 1, 0

    def largest(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            return torch.Size(symbols.profile(item.shape, ranges)[2])
        return symbols.profile([item], ranges)[2][0] if isinstance(item, torch.SymInt) else item

    given, result = map_aggregate(values[0], largest), largest(graphs.tensors_in(values[1])[0])
    depth = max(depth_of(given, result), 1)
    if name == "scaled_dot_product_attention":
        per_key = given["query"][-1] + given["value"][-1]
        return depth, math.prod(result[:-1]) * given["key"][-2] * per_key
    return depth, depth * result.numel() if name in _MATMULS else 0
