"""Reads a stored graph. FX runs a graph as Python source, so names are generated or validated."""

import functools
import keyword
import math
import re
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from refcompiler.ir import graphs, symbols
from refcompiler.options import limits
from refcompiler.storage import expressions, operators, values
from refcompiler.storage.container import Blobs
from refcompiler.storage.values import typed
from refcompiler.torch_compat import FakeTensorMode, ValueRanges

_MAX_RANK = 64


class GraphReader:
    def __init__(
        self, device: torch.device, blobs: Blobs, ranges: symbols.Ranges, trusted: operators.Trusted
    ) -> None:
        self._device, self._blobs, self._trusted = device, blobs, trusted
        self._nodes = 0
        # Tracing never sees a dynamic size below 2.
        self._hints = {symbol: max(bounds.opt, 2) for symbol, bounds in ranges.items()}
        self._shape_env = ShapeEnv()
        for symbol, (low, _, high) in ranges.items():
            self._shape_env.var_to_range[symbol] = ValueRanges(max(low, 2), max(high, 3))
            self._shape_env.add_backed_var_to_val(symbol, self._hints[symbol])
        self._fake_mode = FakeTensorMode(shape_env=self._shape_env)
        self._examples: dict[str, Any] = {}

    def graph(self, records: list[Any], depth: int = 0) -> Graph:
        self._nodes += len(typed(records, list))
        limits.check(self._nodes, 2 * limits.MAX_NODES, "the file's count of nodes")
        limits.check(depth, limits.MAX_NESTING, "a graph's depth of nesting")
        if [record["kind"] for record in records].index("output") != len(records) - 1:
            raise ValueError("a graph does not end with its output")
        graph = Graph()
        nodes: list[Node] = []
        other = functools.partial(self._argument, nodes)
        for record in records:
            args = tuple(values.decode(typed(record.get("args", []), list), other))
            kwargs = {
                _keyword(name): values.decode(x, other)
                for name, x in record.get("kwargs", {}).items()
            }
            node = self._node(graph, record, args, kwargs, depth)
            for name, (low, high) in record.get("counts", {}).items():
                self._add_count(expressions.symbol(name), typed(low, int), typed(high, int))
            if "example" in record:
                node.meta["val"] = values.decode(record["example"], self._example)
            nodes.append(node)
        return graph

    def tensor(self, record: dict[str, Any]) -> torch.Tensor:
        """Read a stored tensor on the CPU. It may share its blob's memory: do not write to it."""
        dtype, shape = values.decode({"dtype": record["dtype"]}), _shape(record["shape"])
        content = self._blobs.by_name[record["blob"]]
        if math.prod(shape) * dtype.itemsize != content.nbytes:
            raise ValueError(f"a {dtype} weight of shape {shape} has {content.nbytes} bytes")
        tensor = torch.empty_permuted(shape, record["order"], dtype=dtype, device="cpu")
        if not content.nbytes:
            return tensor
        stored = torch.frombuffer(content, dtype=dtype).view(shape)
        return stored if stored.stride() == tensor.stride() else tensor.copy_(stored)

    def device(self, name: str) -> torch.device:
        return {"model": self._device, "cpu": torch.device("cpu")}[name]

    def _node(self, graph: Graph, record: Any, args: Any, kwargs: Any, depth: int) -> Node:
        kind = record["kind"]
        if kind == "input":
            return graph.placeholder(f"input{len(graph.nodes)}")
        if kind == "output":
            [results] = args
            return graph.output(results)
        if kind == "call":
            return graph.call_function(operators.find(record["op"], self._trusted), args, kwargs)
        if kind == "weight":
            weight, device = self.tensor(record), self.device(record["device"])
            with self._fake_mode:
                example = torch.empty(weight.shape, dtype=weight.dtype, device=device)
            return graphs.add_constant(graph, weight, example)
        if kind == "function":
            node = graph.create_node("get_attr", "function")
        elif kind == "segment" and re.fullmatch(r"_run_on_(acc|gpu)_[0-9]{1,9}", record["name"]):
            node = graph.create_node("call_module", record["name"], args)
        else:
            raise ValueError(f"a node has the unknown kind {kind!r:.80}, or a bad name")
        node.meta[graphs.ATTRIBUTE] = graphs.to_module(self.graph(record["graph"], depth + 1))
        return node

    def _add_count(self, count: Any, low: int, high: int) -> None:
        if not (count.name.startswith("u") and 1 <= low <= high <= symbols.MAX_SIZE):
            raise ValueError(f"the count {count} has the range {low} to {high}")
        self._shape_env.var_to_range[count] = ValueRanges(low, high)
        self._hints[count] = high

    def _argument(self, nodes: list[Node], tree: dict[str, Any]) -> Any:
        [(tag, content)] = tree.items()
        if tag == "node" and 0 <= content < len(nodes):
            return nodes[content]
        if tag == "device":
            return self.device(content)
        if tag == "op":
            return operators.find(content, self._trusted)
        raise ValueError(f"{tree!r:.80} is not an argument")

    def _example(self, tree: dict[str, Any]) -> Any:
        if "size" in tree:
            return self._size(tree["size"])
        if (key := repr(tree)) not in self._examples:  # a model has few shapes, and many nodes
            dtype, *lists = tree["tensor"]
            shape, strides = ([self._size(size) for size in sizes] for sizes in lists)
            _shape([symbols.hint(size) for size in shape])
            with self._fake_mode, self._shape_env.suppress_guards():
                self._examples[key] = torch.empty_strided(
                    shape, strides, dtype=values.decode({"dtype": dtype}), device=self._device
                )
        return self._examples[key]

    def _size(self, tree: Any) -> Any:
        size = expressions.decode(tree)
        kind: Any = (
            int if size.is_integer else bool if size.is_Boolean or size.is_Relational else float
        )
        hint = kind(symbols.evaluate(size, self._hints))
        if not size.free_symbols:
            return hint
        symbolic: Any = {int: torch.SymInt, float: torch.SymFloat, bool: torch.SymBool}[kind]
        is_count = bool(free_unbacked_symbols(size))  # tracing has no example value for one
        return symbolic(SymNode(size, self._shape_env, kind, None if is_count else hint))


def _keyword(name: str) -> str:
    if not (name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ValueError(f"{name!r:.80} is not an argument's name")
    return name


def _shape(sizes: list[Any]) -> list[int]:
    limits.check(len(typed(sizes, list)), _MAX_RANK, "a tensor's rank")
    if any(type(size) is not int or size < 0 for size in sizes):
        raise ValueError(f"{sizes!r:.80} is not a shape")
    count = math.prod(max(size, 1) for size in sizes)
    limits.check(count, limits.MAX_ELEMENTS, "a tensor's count of elements")
    return sizes
