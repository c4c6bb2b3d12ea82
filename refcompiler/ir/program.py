"""`Program`: a captured model in the form that the later stages take."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate, map_arg

from refcompiler import torch_compat
from refcompiler.errors import OptionError, warn
from refcompiler.ir import graphs, subclasses
from refcompiler.ir.ops import aten
from refcompiler.ir.signature import CallStructure, Signature
from refcompiler.options import limits
from refcompiler.torch_compat import FakeTensor, FakeTensorMode, OpOverload, pytree

_higher_order = torch.ops.higher_order

WEIGHT_NAME = "weight_name"  # in the `meta` of a weight's node: its path in the model
IN_STATE_DICT = "in_state_dict"  # likewise: whether the model's `state_dict()` has it
WEIGHT_VIEWS = "weight_views"  # on merged weights: each one's shape, strides and offset, by path
PASSED_ON = ("config", "dtype")  # the model's attributes that its compiled module has too

# These concern autograd or the exporter, not the values.
_DROPPED = {torch_compat.set_grad_enabled, aten._assert_tensor_metadata.default}


@dataclasses.dataclass(frozen=True)
class Program:
    graph: Graph  # ATen ops before decomposition; flat inputs and outputs; weights as constants
    fake_mode: FakeTensorMode  # owns the graph's example values
    device: torch.device
    signature: Signature
    call: CallStructure | None = None  # None: the caller passes the flat inputs
    out_spec: pytree.TreeSpec | None = None
    examples: Sequence[Any] | None = None  # the caller's flat inputs, if they were all real
    samples: Callable[[], Sequence[Any]] | None = None  # the same, with random data for `Input`s
    # Under `torch.compile`, a graph may be one of several, and its outputs may feed other code.
    is_whole_model: bool = True
    returns_to_caller: bool = True
    resident: Sequence[int] = ()  # positions of the inputs that are the same tensor on every call
    trained_weight: str | None = None  # names one that the caller may expect a gradient for
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # of the model, to keep


def warn_of_training(graph: Graph) -> None:
    """Warn of training mode. It reads the ops: an exported module's `training` is always True."""
    found = set()
    for node in graph.nodes:
        given = graphs.arguments(node) if isinstance(node.target, OpOverload) else {}
        is_training = given.get("training") or given.get("use_input_stats")
        if is_training and given.get("running_mean") is not None:
            found.add("its norms use and update each batch's statistics")
        elif given.get("train") and graphs.is_random(node):
            found.add("its dropout drops values, in PyTorch")
    if found:
        effects = ", and ".join(sorted(found))
        warn(f"the model is in training mode: {effects}. For inference, call eval() on it first")


def weight_shapes(graph: Graph) -> dict[str, int]:
    """How many weights of each dtype and shape the graph reads."""
    weights = [graphs.constant_of(node) for node in graph.find_nodes(op="get_attr") if node.users]
    return dict(Counter(f"{x.dtype}{list(x.shape)}" for x in weights if x is not None))


def fake_mode_of(graph: Graph) -> FakeTensorMode:
    for node in graph.nodes:
        for example in graphs.tensors_in(graphs.value(node)):
            if isinstance(example, FakeTensor):
                return example.fake_mode
    return FakeTensorMode(shape_env=ShapeEnv())


def flatten(traced: Graph, device: torch.device, autocast: torch.dtype | None = None) -> Graph:
    """Copy a graph, with `no_grad` and `autocast` regions inlined.

    Nodes in an autocast region are tagged. `autocast` is the dtype of a region around the graph.
    """
    limits.check(len(traced.nodes), limits.MAX_NODES, "the graph's count of nodes")
    graph = Graph()
    regions: list[dict[str, Any]] = [{} if autocast is None else {graphs.AUTOCAST: autocast}]

    def enter(kind: str, dtype: torch.dtype | None = None, enabled: bool = True, *_: Any) -> None:
        # Without a dtype, a region inherits the enclosing one's.
        dtype = dtype or regions[-1].get(graphs.AUTOCAST) or torch.get_autocast_dtype(kind)
        enabled = enabled and (kind != "cpu" or dtype in (torch.float16, torch.bfloat16))
        own = {graphs.AUTOCAST: dtype if enabled else None}
        # A region for another device changes no dtype, but its nodes are still tagged, so that our
        # own autocast leaves them alone.
        regions.append(own if kind == device.type else {graphs.AUTOCAST: None, **regions[-1]})

    def walk(source: Graph, inputs: list[Any] | None) -> Any:
        copies: dict[Node, Any] = {}
        for index, node in enumerate(graphs.placeholders(source)):
            copies[node] = graphs.add_placeholder(graph, node) if inputs is None else inputs[index]
        for node in source.nodes:
            if node.op in ("placeholder", "output") or node.target in _DROPPED:
                continue
            if node.op == "call_module" and not node.users:
                continue  # the exporter's own input check, which `Signature` replaces
            if node.target is _higher_order.wrap_with_autocast:
                enter(*node.args[:4])
                copies[node] = call(map_arg(node.args[4:], copies.__getitem__))
                regions.pop()
            elif node.target is _higher_order.wrap_with_set_grad_enabled:
                copies[node] = call(map_arg(node.args[1:], copies.__getitem__))
            elif node.target is torch_compat.enter_autocast:
                enter(*node.args)
            elif node.target is torch_compat.exit_autocast:
                regions.pop()
            else:
                size = len(graph.nodes)
                copies[node] = graphs.copy_node(graph, node, copies)
                if len(graph.nodes) > size:
                    copies[node].meta.update(regions[-1])
        return map_arg(graphs.outputs(source), copies.__getitem__)

    def call(arguments: Any) -> Any:
        return walk(graphs.from_module(arguments[0].meta[graphs.ATTRIBUTE]), list(arguments[1:]))

    results = walk(traced, None)
    graph.output(tuple(results) if isinstance(results, tuple | list) else (results,))
    fake_mode = fake_mode_of(graph)
    subclasses.unwrap_weights(graph, fake_mode, WEIGHT_NAME)
    for node in graph.find_nodes(op="get_attr"):
        if (tensor := graphs.constant_of(node)) is not None:
            node.meta[graphs.ATTRIBUTE] = tensor = tensor.detach()
            node.meta["val"] = fake_mode.from_tensor(tensor, static_shapes=True)
    return graph


def move(graph: Graph, source: torch.device, target: torch.device) -> None:
    """Make a graph that was traced on one device run on another."""
    fake_mode = fake_mode_of(graph)

    def moved(item: Any) -> Any:
        if isinstance(item, FakeTensor) and item.device == source:
            with fake_mode:
                return torch.empty_strided(
                    item.shape, item.stride(), dtype=item.dtype, device=target
                )
        if isinstance(item, torch.Tensor) and item.device == source:
            return item.to(target)
        is_source = isinstance(item, torch.device) and item.type == source.type
        return target if is_source else item

    for node in graph.nodes:
        if isinstance(node.meta.get(graphs.ATTRIBUTE), GraphModule):
            raise OptionError(
                f"a program with control flow must be exported on {target}, not {source}"
            )
        node.args, node.kwargs = map_aggregate((node.args, node.kwargs), moved)
        for key in node.meta.keys() & {"val", graphs.ATTRIBUTE}:
            node.meta[key] = pytree.tree_map(moved, node.meta[key])
