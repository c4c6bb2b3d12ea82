"""Writes a graph as a JSON list of nodes, with its weights as blobs."""

import functools
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from refcompiler.ir import graphs, symbols
from refcompiler.runtime.segment import Segment
from refcompiler.storage import expressions, operators, values
from refcompiler.storage.container import Blobs
from refcompiler.torch_compat import OperatorBase


class GraphWriter:
    def __init__(self, device: torch.device, blobs: Blobs) -> None:
        self._device, self._blobs = device, blobs

    def module(self, module: Any) -> list[Any]:
        if isinstance(module, Segment):
            assert module.source is not None
            return self.graph(module.source, with_examples=True)
        if not isinstance(module, GraphModule):
            raise ValueError(f"the format cannot hold a {type(module).__name__}")
        return self.graph(graphs.from_module(module))

    def graph(self, graph: Graph, with_examples: bool = False) -> list[Any]:
        """Encode a graph. Only a graph that will be converted to TensorRT needs `with_examples`."""
        positions = {node: index for index, node in enumerate(graph.nodes)}
        other = functools.partial(self._argument, positions)
        nodes = []
        for node in graph.nodes:
            record = self._head(node)
            if node.args and node.op != "placeholder":
                record["args"] = values.encode(list(node.args), other)
            if node.kwargs:
                record["kwargs"] = {k: values.encode(x, other) for k, x in node.kwargs.items()}
            if with_examples and node.op in ("placeholder", "call_function"):
                record["example"] = values.encode(graphs.value(node), self._example)
            if with_examples and node.op == "placeholder":
                for count, (low, _, high) in symbols.count_ranges(graphs.value(node)).items():
                    record.setdefault("counts", {})[expressions.encode(count)] = [low, high]
            nodes.append(record)
        return nodes

    def tensor(self, tensor: torch.Tensor, device: torch.device) -> dict[str, Any]:
        if tensor.layout != torch.strided or tensor.is_quantized:
            raise ValueError("the format cannot hold a sparse or quantized weight")
        plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
        flat = plain.as_strided([plain.numel()], [1])
        return {
            "dtype": values.encode(tensor.dtype)["dtype"],
            "shape": list(tensor.shape),
            "order": sorted(range(tensor.dim()), key=lambda dim: -tensor.stride()[dim]),
            "device": self.device(device),
            "blob": self._blobs.add(flat.view(torch.uint8).numpy()),
        }

    def device(self, device: torch.device) -> str:
        if device.type == self._device.type and device.index in (None, self._device.index):
            return "model"
        if device.type != "cpu":
            raise ValueError(f"it uses a second device, {device}")
        return "cpu"

    def _head(self, node: Node) -> dict[str, Any]:
        held = node.meta.get(graphs.ATTRIBUTE)
        if node.op == "call_function":
            return {"kind": "call", "op": operators.name_of(node.target)}
        if node.op == "call_module":
            return {"kind": "segment", "name": node.target, "graph": self.module(held)}
        if node.op != "get_attr":
            return {"kind": {"placeholder": "input", "output": "output"}[node.op]}
        if not isinstance(held, torch.Tensor):
            return {"kind": "function", "graph": self.module(held)}
        # A segment keeps its weights on the CPU, so take the device from the example value.
        device = getattr(graphs.value(node), "device", held.device)
        return {"kind": "weight", **self.tensor(held, device)}

    def _argument(self, positions: dict[Node, int], value: Any) -> Any:
        if isinstance(value, Node):
            return {"node": positions[value]}
        if isinstance(value, torch.device):
            return {"device": self.device(value)}
        if isinstance(value, OperatorBase):
            return {"op": operators.name_of(value)}
        return values.encode(value)

    def _example(self, value: Any) -> Any:
        def sizes(given: Any) -> list[Any]:
            return [expressions.encode(symbols.expression(size)) for size in given]

        if isinstance(value, symbols.SYMBOLIC):
            return {"size": sizes([value])[0]}
        dtype = values.encode(value.dtype)["dtype"]
        # A stride may be made of a count that no size in the graph has. Conversion reads it as 0.
        strides = [0 if symbols.depends_on_data(x) else x for x in value.stride()]
        return {"tensor": [dtype, sizes(value.shape), sizes(strides)]}
