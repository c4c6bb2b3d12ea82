"""`Template`: a model's exported graph with no weights, which `refit` fills from a state dict."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, Interpreter, Node

from refcompiler.errors import LimitError, OptionError, StorageError
from refcompiler.ir import graphs, quantized, subclasses
from refcompiler.ir.program import IN_STATE_DICT, WEIGHT_NAME
from refcompiler.ir.signature import CallStructure
from refcompiler.storage import values
from refcompiler.storage.graph_reader import GraphReader
from refcompiler.storage.graph_writer import GraphWriter
from refcompiler.storage.values import typed
from refcompiler.torch_compat import pytree

KEY = "template"  # where it is kept, in the `meta` of a compiled module's body


@dataclasses.dataclass(frozen=True)
class Template:
    graph: Graph  # takes the model's flat inputs, and then the `weights`
    weights: dict[str, Any]  # the dtype and shape under each key of the state dict
    regions: list[Any]  # for each node, `[dtype]` if it is in a `torch.autocast` block, or `[]`
    places: dict[str, Any]  # for each exported node's name, its modules and its source line

    @classmethod
    def of(cls, source: Graph) -> "Template":
        """Take an exported graph, before any pass has changed it."""
        graph, weights = Graph(), {}
        copies = {node: graph.placeholder(node.name) for node in graphs.placeholders(source)}
        named: dict[str, Node] = {}
        for node in source.find_nodes(op="get_attr"):
            if node.meta.get(IN_STATE_DICT):
                name, weight = node.meta[WEIGHT_NAME], node.meta[graphs.ATTRIBUTE]
                if name not in named:
                    named[name] = graph.placeholder(f"weight{len(named)}")
                copies[node], weights[name] = named[name], [weight.dtype, list(weight.shape)]
        regions: list[Any] = [[] for _ in graph.nodes]
        for node in source.nodes:
            if node not in copies:
                copies[node] = copy = graph.node_copy(node, copies.__getitem__)
                copy.meta = {k: x for k, x in node.meta.items() if k == graphs.ATTRIBUTE}
                if (constant := graphs.constant_of(node)) is not None:
                    stored = constant.to("cpu", copy=True)
                    copy.meta = {graphs.ATTRIBUTE: stored, "val": graphs.value(node)}
                regions.append([node.meta[graphs.AUTOCAST]] if graphs.AUTOCAST in node.meta else [])
        calls = [node for node in source.nodes if node.op == "call_function"]
        places = {x.name: [graphs.modules_around(x), graphs.source_line(x)] for x in calls}
        return cls(graph, weights, regions, places)

    def filled(
        self,
        state_dict: Mapping[str, Any],
        call: CallStructure,
        out_spec: Any,
        device: torch.device,
    ) -> nn.Module:
        """A module that traces as the model would, after `load_state_dict`."""
        if any(graphs.op_name(x) in quantized.WITH_LITERAL_SCALES for x in self.graph.nodes):
            raise OptionError(
                "this model's scales are in its graph, not in its state dict; give refit the model"
            )
        state_dict = subclasses.plain_tensors(state_dict)
        given = {name for name, x in state_dict.items() if torch.is_tensor(x)}
        for problem, names in (
            ("lacks", [name for name in self.weights if name not in given]),
            ("has the unknown key", sorted(given - self.weights.keys(), key=str)),
        ):
            if names:
                more = f" and {len(names) - 1} more" if len(names) > 1 else ""
                raise OptionError(f"the state dict {problem} {names[0]!r}{more}")
        for name, (dtype, shape) in self.weights.items():
            # Casting one of these would give numbers that do not fit their scales.
            if len(both := {dtype, state_dict[name].dtype}) > 1 and both & quantized.DTYPES:
                raise OptionError(
                    f"the state dict's {name!r} is {state_dict[name].dtype}, not {dtype}"
                )
            if (found := list(state_dict[name].shape)) != shape:
                raise OptionError(f"the state dict's {name!r} has shape {found}, not {shape}")
        weights = [state_dict[k].detach().to(device, x[0]) for k, x in self.weights.items()]
        return _Filled(self, weights, call, out_spec, device)

    def label(self, graph: Graph, old_names: Mapping[str, str]) -> None:
        """Give a trace of `filled` the modules and source lines that the model's nodes had."""
        for node in graph.nodes:
            modules, source = self.places.get(old_names.get(node.name, ""), ([], ""))
            file, _, line = source.rpartition(":")
            node.meta["nn_module_stack"] = dict(enumerate(modules))
            node.meta["stack_trace"] = source and f'File "{file}", line {line}'


class _Filled(nn.Module):
    def __init__(
        self,
        template: Template,
        weights: list[torch.Tensor],
        call: CallStructure,
        out_spec: pytree.TreeSpec,
        device: torch.device,
    ) -> None:
        super().__init__()
        graph = graphs.duplicate(template.graph)
        for node in graph.find_nodes(op="get_attr"):
            if (constant := graphs.constant_of(node)) is not None:
                node.meta[graphs.ATTRIBUTE] = constant.to(graphs.value(node).device, copy=True)
        self.body, self.weights = graphs.to_module(graph), nn.Module()
        for index, weight in enumerate(weights):
            self.weights.register_buffer(f"weight{index}", weight)
        regions = dict(zip(graph.nodes, template.regions, strict=True))

        class Runner(Interpreter):
            def run_node(self, node: Node) -> Any:
                run = functools.partial(super().run_node, node)
                for dtype in regions[node]:
                    run = torch.autocast(device.type, dtype, enabled=dtype is not None)(run)
                return run()

        def forward(*args: Any, **kwargs: Any) -> Any:
            held = [getattr(self.weights, f"weight{index}") for index in range(len(weights))]
            return out_spec.unflatten(Runner(self.body).run(*call.flatten(args, kwargs), *held))

        self.forward, self.training = forward, False


def encode(template: Template | None, writer: GraphWriter) -> Any:
    """None for a graph with a call that the format cannot hold, though it holds the lowered one."""
    if template is None:
        return None
    try:
        graph = writer.graph(template.graph)
    except ValueError:
        return None
    return {key: graph if key == "graph" else values.encode(x) for key, x in vars(template).items()}


def decode(record: Mapping[str, Any] | None, reader: GraphReader) -> Template | None:
    """None too if it calls a custom op that is not trusted. The module may run without that op."""
    if record is None:
        return None
    try:
        graph = reader.graph(record["graph"])
    except (StorageError, LimitError):
        return None
    weights, places = (typed(values.decode(record[key]), dict) for key in ("weights", "places"))
    return Template(graph, weights, values.decode(record["regions"]), places)
