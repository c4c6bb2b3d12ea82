"""`lower_graph_testing`: inspect a graph after lowering and partitioning, building no engine."""

import types
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from refcompiler import pipeline
from refcompiler.export.tracing import choose_device
from refcompiler.options.settings import Settings
from refcompiler.torch_compat import OpOverloadPacket
from refcompiler.torch_compile.dynamo_graph import DynamoGraph


def lower_graph_testing(
    gm: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    expected_ops: Collection[Any] = (),
    unexpected_ops: Collection[Any] = (),
    min_block_size: int = 5,
    torch_executed_ops: Collection[Any] = (),
    testing_partitioning: bool = False,
) -> tuple[Any, ...]:
    """Lower through `torch.compile`, and return (unexpected ops seen, expected ops not seen).

    With `testing_partitioning`, only ops inside accelerated segments are seen, and the list of
    partitioned graphs is returned too. The global partitioner makes them, so their children are
    exactly their accelerated segments.
    """
    options = {"min_block_size": min_block_size, "torch_executed_ops": torch_executed_ops}
    settings = Settings.from_options({**options, "use_fast_partitioner": False})
    partitioned: list[GraphModule] = []

    def backend(module: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        graph = DynamoGraph(module)

        def run(*args: Any) -> Any:
            program = graph.capture(args, [*graph.weights, *graph.floats], choose_device([], args))
            compilation = pipeline.Compilation(program, settings).run(through=pipeline.partition)
            partitioned.append(compilation.partitioned)
            return module(*args)

        return run

    def model(*args: Any) -> Any:
        return gm(*args)

    # Dynamo counts recompilations per code object, so use a fresh copy to stay under its limit.
    fresh = types.FunctionType(
        model.__code__.replace(), model.__globals__, closure=model.__closure__
    )
    with torch.no_grad():
        torch.compile(fresh, backend=backend, dynamic=False)(*inputs)

    parts = [
        part
        for graph in partitioned
        for part in (graph.children() if testing_partitioning else graph.modules())
    ]
    seen = {
        node.target
        for part in parts
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
        if node.op == "call_function"
    }

    def is_seen(op: Any) -> bool:
        if isinstance(op, str | OpOverloadPacket):
            return not seen.isdisjoint(Settings.parse("torch_executed_ops", op))
        return op in seen

    found = set(filter(is_seen, unexpected_ops)), {op for op in expected_ops if not is_seen(op)}
    return (*found, partitioned) if testing_partitioning else found
