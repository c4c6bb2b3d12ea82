"""Decides, before anything is built, whether a node can run in TensorRT, and if not, why."""

import operator
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from refcompiler.errors import warn
from refcompiler.ir import graphs, ops, symbols
from refcompiler.options.settings import Settings
from refcompiler.support import registry
from refcompiler.support.registry import MAX_RANK, network_dtype
from refcompiler.torch_compat import OpOverload, OpOverloadPacket, pytree

DATA_DEPENDENT = "a size or scalar depends on tensor data"
_LISTED_OP = "listed in torch_executed_ops"
_LISTED_MODULE = "inside a module listed in torch_executed_modules"
_EMPTY = "has an empty tensor"
UNSURPRISING = (_LISTED_OP, _LISTED_MODULE, _EMPTY)

# The operations on sizes that conversion can express, by SymPy class name.
EXACT_SIZE_OPS = frozenset(
    {"Add", "Mul", "Max", "Min", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Pow", "PowByNatural"}
)
FLOAT_SIZE_OPS = frozenset(
    {"ToFloat", "IntTrueDiv", "FloatTrueDiv", "FloatPow", "OpaqueUnaryFn_sqrt"}
)

_ATEN_NAMES = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "and_": "__and__",
               "or_": "__or__", "invert": "bitwise_not"}  # fmt: skip


def overloads(node: Node) -> list[OpOverload]:
    """The ops that a node may stand for: one for an ATen node, several for `x + y`."""
    target: Any = node.target
    if isinstance(target, OpOverload):
        return [target]
    if not isinstance(target, OpOverloadPacket):
        name = graphs.op_name(node)
        homes: list[Any] = [operator, torch, torch.nn.functional]
        known = any(getattr(home, name, None) is target for home in homes)
        if not (known or node.op == "call_method"):
            return []
        target = getattr(ops.aten, _ATEN_NAMES.get(name, name), None)
    if not isinstance(target, OpOverloadPacket):
        return []
    return [getattr(target, name) for name in target.overloads()]


def exclusion(node: Node, settings: Settings) -> str | None:
    """Why the user, or an earlier stage, wants this node left to PyTorch."""
    if graphs.PINNED in node.meta:
        return str(node.meta[graphs.PINNED])
    if settings.torch_executed_ops.intersection(overloads(node)):
        return _LISTED_OP
    if settings.torch_executed_modules:
        for names in graphs.modules_around(node):
            if settings.torch_executed_modules.intersection(names):
                return _LISTED_MODULE
    return None


def warn_of_absent_modules(graph: Graph, settings: Settings) -> None:
    absent = set(settings.torch_executed_modules)
    for node in graph.nodes if absent else ():
        absent.difference_update(*graphs.modules_around(node))
    if absent:
        warn(f"no op of the model runs in these torch_executed_modules: {sorted(absent)}")


def refusal(node: Node, settings: Settings) -> str | None:
    """Why a node cannot run in TensorRT; None if it can."""
    if graphs.is_getitem(node):
        return refusal(node.all_input_nodes[0], settings)
    if reason := exclusion(node, settings):
        return reason
    if graphs.is_random(node):
        return "draws random numbers"
    if not any(op in registry.CONVERTERS for op in overloads(node)):
        return str(node.meta.get(graphs.OBSTACLE, "no converter"))
    if "val" not in node.meta:
        # Without example values only the op itself can be judged.
        return "writes to its argument" if graphs.may_write(node) else None
    if not isinstance(node.target, OpOverload):
        return "not an ATen overload"
    return _check(node, registry.CONVERTERS[node.target], settings)


def _check(node: Node, converter: registry.Converter, settings: Settings) -> str | None:
    arguments = graphs.value(list(graphs.arguments(node).values()))
    result = graphs.value(node)
    if converter.results is not None:
        used = graphs.used_results(node)
        if used is None or max(used) >= converter.results:
            return "its auxiliary results are used"
        result = result[: converter.results]
    operands, results = graphs.tensors_in(arguments), graphs.tensors_in(result)
    if not results:
        return "returns no tensor"
    # Ignore the empty results of a split: constant folding has replaced their uses.
    results = [tensor for tensor in results if not symbols.is_empty(tensor)] or results
    if symbols.depends_on_data([arguments, result]):
        if graphs.COUNTED not in node.meta:
            return DATA_DEPENDENT
        if max(map(symbols.most_elements, operands + results)) > symbols.MAX_SIZE:
            return "at the largest count that the data allows, a tensor has over 2^31 elements"
    if reason := _check_sizes([arguments, result], converter):
        return reason
    # PyTorch itself narrows a 0-dim float64 operand when it is combined with a float tensor.
    narrows = any(x.dim() and x.dtype in registry.FLOATS for x in operands)
    for index, tensor in enumerate(operands + results):
        is_narrowed = narrows and index < len(operands) and not tensor.dim()
        if reason := _check_tensor(tensor, is_narrowed or settings.truncate_double):
            return reason
    if reason := _check_float8(results):
        return reason
    if any(tensor.device != results[0].device for tensor in operands):
        return "mixes devices"
    if settings.device is not None and results[0].device != settings.device:
        return f"runs on {results[0].device}, not on {settings.device}"
    dtype = network_dtype((operands or results)[0].dtype)
    if dtype not in converter.dtypes:
        return f"not supported for {dtype}"
    if converter.is_matmul and settings.disable_tf32 and dtype == torch.float32:
        return "disable_tf32 is set, and TensorRT-RTX multiplies float32 at TF32 precision"
    return converter.check(*arguments) if converter.check else None


def _check_tensor(tensor: torch.Tensor, may_narrow: bool) -> str | None:
    if tensor.layout != torch.strided:
        return f"TensorRT has no {tensor.layout} tensors"
    if tensor.dtype == torch.float64 and not may_narrow:
        return "TensorRT has no float64; truncate_double computes it in float32"
    if network_dtype(tensor.dtype) not in registry.ANY:
        return f"TensorRT cannot compute in {tensor.dtype}"
    if tensor.dim() > MAX_RANK:
        return f"TensorRT allows at most {MAX_RANK} dimensions"
    if symbols.is_empty(tensor):
        return _EMPTY
    return None


def _check_float8(results: list[torch.Tensor]) -> str | None:
    """Operands need no check, since they can be widened."""
    for tensor in results:
        if tensor.dtype == registry.FLOAT8 and not registry.has_float8(tensor.device):
            return "float8 needs a GPU of compute capability 8.9 or later"
        if tensor.dtype in registry.FLOAT8S - {registry.FLOAT8}:
            return f"TensorRT cannot compute in {tensor.dtype}"
    return None


def _check_sizes(values: Any, converter: registry.Converter) -> str | None:
    dims = [size for x in graphs.tensors_in(values) for size in x.shape]
    numbers = [x for x in pytree.tree_leaves(values) if isinstance(x, symbols.SYMBOLIC)]
    if any(map(symbols.can_overflow, dims + numbers)):
        return "a size or an integer argument can pass 2^31, and TensorRT's sizes have 32 bits"
    sizes = [size for size in symbols.expressions_in(values) if size.free_symbols]
    if not sizes:
        return None
    if not converter.dynamic_shapes:
        return "not supported with dynamic shapes"
    for size in sizes:
        # float32 is close enough for a scale factor, but not for an integer derived from one.
        allowed = EXACT_SIZE_OPS if size.is_integer else EXACT_SIZE_OPS | FLOAT_SIZE_OPS
        for part in sympy.preorder_traversal(symbols.in_integers(size)):
            power = type(part).__name__ in ("Pow", "PowByNatural") and part.is_integer
            if not part.is_Atom and (
                type(part).__name__ not in allowed or (power and not part.args[1].is_Integer)
            ):
                return f"TensorRT cannot compute the size {size}"
    return None
