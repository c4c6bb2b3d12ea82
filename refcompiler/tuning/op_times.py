"""What each group of like ops costs in the default module's engines, and alone in PyTorch."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from refcompiler.conversion import translate
from refcompiler.ir import graphs, symbols
from refcompiler.ir.ops import aten
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.module import CompiledModule
from refcompiler.runtime.segment import Segment, segments_of
from refcompiler.tuning import channels_last, placement_rewrites, timing

_RUNS = 8
_LAUNCHES = 8  # at least this many ops are timed together

# For each group that has been timed in this process: one op's seconds, and those of a pass over its
# result.
cache: dict[Hashable, tuple[float, float]] = {}


@dataclasses.dataclass
class Group:
    """Nodes with the same op, shapes, dtypes and settings."""

    key: Hashable
    label: str
    nodes: list[Node] = dataclasses.field(default_factory=list)
    in_engine: float = 0.0  # seconds, for all its nodes
    # The passes over a result that moving would add, as for pointwise ops that are now fused.
    passes: int = 0
    alone: tuple[float, float] = (0.0, 0.0)  # its entry in `cache`

    @property
    def in_pytorch(self) -> float:
        return len(self.nodes) * self.alone[0] + self.passes * self.alone[1]


def measure(
    graph: Graph, nodes: Sequence[Node], module: CompiledModule, inputs: Sequence[Any], gelu: bool
) -> list[Group]:
    """Time the `nodes` of a lowered graph, which `module` runs in TensorRT.

    An engine's layers are timed where they are, so no further engine is built, and their fusions
    count. With `gelu`, a linear layer may take an exact GELU after it into its kernel.
    """
    sizes = module.convention.signature.sizes_in(inputs)
    groups: dict[Hashable, Group] = {}
    group_of = {}
    for node in nodes:
        op, args, kwargs = placement_rewrites.in_pytorch(node, gelu)
        args = [x.shape if torch.is_tensor(x) else x for x in args]  # a weight that was repacked
        described = map_arg((args, kwargs), lambda x: _describe(x, sizes))
        key = torch.cuda.get_device_name(module.device), op, repr(described)
        shapes = " ".join(str(_describe(x, sizes)[1]) for x in node.all_input_nodes[:2])
        label = f"{graphs.op_name(node).split('.')[1]} {shapes}"
        group_of[node] = groups.setdefault(key, Group(key, label))
        group_of[node].nodes.append(node)
        # An engine may have to lay the result out again for its own convolutions.
        group_of[node].passes += op is aten.convolution.default
    _share_out(_layer_times(module, inputs), graph, group_of, gelu)
    for group in groups.values():
        group.alone = cache.get(group.key) or _time_alone(group.nodes, sizes, gelu)
    return list(groups.values())


def _describe(node: Node, sizes: Mapping[sympy.Symbol, int]) -> tuple[Any, list[int]]:
    x = graphs.value(node)
    return x.dtype, [int(symbols.evaluate(symbols.expression(size), sizes)) for size in x.shape]


def _layer_times(module: CompiledModule, inputs: Sequence[Any]) -> list[tuple[str, float]]:
    """Each layer's metadata and seconds."""
    runs = collections.defaultdict(list)

    def record(segment: Segment, args: Any) -> None:
        assert isinstance(segment.engine, Engine)
        for name, metadata, time in segment.engine.time_layers(segment.bind(args), _RUNS):
            runs[segment, name, metadata].append(time / 1e3)

    [whole] = timing.seconds([lambda: module.compute(inputs, module.check(inputs))])
    hooks = [x.register_forward_pre_hook(record) for x in segments_of(module.body).values()]
    try:
        module.body(*inputs, *module.convention.state)
    finally:
        for hook in hooks:
            hook.remove()
    times = [(metadata, min(x)) for (_, _, metadata), x in runs.items()]
    # Timing a layer adds a few microseconds to it, which is much for a small one.
    overhead = max(sum(time for _, time in times) - whole, 0) / max(len(times), 1)
    return [(metadata, max(time - overhead, 0)) for metadata, time in times]


def _share_out(
    layers: list[tuple[str, float]], graph: Graph, group_of: Mapping[Node, Group], gelu: bool
) -> None:
    """Add each layer's time to the groups whose work it does."""
    owners = collections.defaultdict(list)
    for node in group_of:
        parts = filter(None, [node, placement_rewrites.fused_gelu(node, gelu)])
        for name in node.meta.get(graphs.MERGED) or map(graphs.origin_name, parts):
            owners[name].append(node)
    calls = (x for x in graph.nodes if x.op == "call_function")
    others = {graphs.origin_name(x) for x in calls if not graphs.only_rearranges(x)} - owners.keys()
    for metadata, time in layers:
        names = translate.nodes_named_in(metadata)
        nodes = list(dict.fromkeys(node for name in names for node in owners.get(name, ())))
        is_mixed = not others.isdisjoint(names)
        if is_mixed and translate.PRODUCT not in metadata:
            continue  # it only adds a bias on its way, and would remain
        for node in nodes:
            group_of[node].in_engine += time / len(nodes)
            group_of[node].passes += is_mixed


def _time_alone(
    nodes: Sequence[Node], sizes: Mapping[sympy.Symbol, int], gelu: bool
) -> tuple[float, float]:
    """Each node runs on its own weights, since in the model they are not in the GPU's cache."""
    example, made = graphs.value(nodes[0]), dict[int, torch.Tensor]()
    device = example.device

    def operand(position: int, node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        if (weight := graphs.constant_of(node)) is None and position not in made:
            dtype, shape = _describe(node, sizes)
            dtype = example.dtype if dtype == torch.bool else dtype  # a mask will be additive
            made[position] = torch.rand(shape, device=device).to(dtype)
        x = made[position] if weight is None else weight
        return channels_last.laid_out(x) if nodes[0].target is aten.convolution.default else x

    def calls() -> Iterator[Any]:
        for node in nodes:
            op, args, kwargs = placement_rewrites.in_pytorch(node, gelu)
            yield op, [operand(*pair) for pair in enumerate(args)], kwargs

    every = list(calls()) * -(-_LAUNCHES // len(nodes))
    op, args, kwargs = every[0]
    other = (result := op(*args, **kwargs)).clone()

    def run_ops() -> None:
        for op, args, kwargs in every:
            op(*args, **kwargs)

    def run_passes() -> None:
        for _ in every:
            result + other

    ops, passes = (timing.replayed_seconds(x, device) / len(every) for x in (run_ops, run_passes))
    return ops, passes
