"""The ways to run a compiled module's segments. `choose` picks one when the module is built."""

import contextlib
import operator
from collections.abc import Collection, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch.fx import Graph, GraphModule

from refcompiler.ir import graphs
from refcompiler.ir.ops import aten
from refcompiler.options.settings import Settings
from refcompiler.runtime import tf32
from refcompiler.runtime.convention import CallingConvention
from refcompiler.runtime.cuda_graphs import CudaGraphCache
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.segment import Segment
from refcompiler.torch_compat import OpOverload


class Runner(Protocol):
    def compute(self, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
        """Run the segments. Of writes, only `write_rows` happen. `key` stands for the shapes."""

    def write_back(self, inputs: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        """Copy results into the mutated inputs and buffers, and return the model's outputs."""


def choose(body: GraphModule, convention: CallingConvention, settings: Settings) -> Runner:
    """Pick the runner with the least host overhead per call."""
    segments = [child for child in body.modules() if isinstance(child, Segment)]
    if settings.use_cuda_graphs and segments and _may_capture(segments):
        if _is_one_small_engine(body, convention):
            return SingleEngineRunner(body)
        if convention.is_capturable:
            return CudaGraphRunner(body, convention, settings)
        _capture_each(body, _resident(convention))
    return GraphRunner(body, convention, settings)


def _resident(convention: CallingConvention) -> list[int]:
    """The body's arguments that a CUDA graph reads where they are, instead of from a copy."""
    count = len(convention.signature.specs)
    return [*convention.resident, *range(count, count + len(convention.state))]


def _capture_each(body: GraphModule, resident: Collection[int]) -> None:
    inputs = {graphs.placeholders(body.graph)[index] for index in resident}
    for call in (node for part in _graphs_in(body) for node in part.find_nodes(op="call_module")):
        if isinstance(segment := getattr(call.graph.owning_module, call.target), Segment):
            stays = [x in inputs or getattr(x, "op", "") == "get_attr" for x in call.args]
            segment.use_cuda_graphs([index for index, flag in enumerate(stays) if flag])


def _graphs_in(body: GraphModule) -> list[Graph]:
    return [part.graph for part in body.modules() if isinstance(part, GraphModule)]


def _may_capture(segments: Sequence[Segment]) -> bool:
    """A CUDA graph would hold a streaming engine's context, and so stop its budget changing."""
    return all(
        isinstance(x.engine, Engine) and not (x.engine.streamable_size or x.has_dynamic_loop)
        for x in segments
    )


class GraphRunner:
    """Calls the segments one after another, from Python."""

    def __init__(
        self, body: GraphModule, convention: CallingConvention, settings: Settings
    ) -> None:
        assert settings.device is not None
        self._body, self._state = body.forward, convention.state
        epilogue = graphs.duplicate(convention.epilogue)
        for node in epilogue.find_nodes(op="call_function", target=aten.copy_.default):
            node.target = torch.Tensor.copy_  # a third of the overload's overhead
        self._epilogue = graphs.to_module(epilogue).forward
        self._device_type = settings.device.type
        self._disables_tf32 = settings.disable_tf32 and self._device_type == "cuda"

    def compute(self, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
        return self._run_body(*inputs, *self._state)

    def write_back(self, inputs: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        with torch.no_grad():
            return self._epilogue(*inputs, *self._state, *results)

    def _run_body(self, *inputs: Any) -> Sequence[Any]:
        with contextlib.ExitStack() as stack:
            if torch.is_autocast_enabled(self._device_type):  # the graph already has its casts
                stack.enter_context(torch.autocast(self._device_type, enabled=False))
            if self._disables_tf32:
                stack.enter_context(tf32.full_precision)
            return self._body(*inputs)


class CudaGraphRunner(GraphRunner):
    """Replays all the segments, PyTorch's too, as one CUDA graph for each input shape."""

    def __init__(
        self, body: GraphModule, convention: CallingConvention, settings: Settings
    ) -> None:
        super().__init__(body, convention, settings)
        assert settings.device is not None
        nodes = [node for part in _graphs_in(body) for node in part.nodes]
        has_torch_ops = any(isinstance(node.target, OpOverload) for node in nodes)
        # A result that is only copied into a buffer or an input needs no copy of its own.
        results = graphs.placeholders(convention.epilogue)[len(graphs.placeholders(body.graph)) :]
        borrowed = [
            index
            for index, node in enumerate(results)
            if all(user.target is aten.copy_.default for user in node.users)
        ]
        self.cuda_graphs = CudaGraphCache(
            self._run_body, settings.device, _resident(convention), borrowed, has_torch_ops
        )

    def compute(self, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
        return self.cuda_graphs.call((*inputs, *self._state), key)


class SingleEngineRunner:
    """Enqueues a module's one small engine directly, which costs less than a CUDA graph."""

    def __init__(self, body: GraphModule) -> None:
        [call] = body.graph.find_nodes(op="call_module")
        self._run = getattr(body, call.target).run
        positions = list(map(graphs.placeholders(body.graph).index, call.args))
        # Where the segment's arguments are among the inputs; None if they come first, in order.
        self._positions = None if positions == list(range(len(positions))) else positions

    def compute(self, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
        if self._positions is not None:
            inputs = [inputs[index] for index in self._positions]
        return self._run(inputs)

    def write_back(self, inputs: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        return results


def _is_one_small_engine(body: GraphModule, convention: CallingConvention) -> bool:
    """Whether the model's outputs are just those of one small engine, in the same order."""
    calls = [n for n in body.graph.nodes if n.op.startswith("call_") and not _is_getitem(n)]
    segment = getattr(body, calls[0].target) if [n.op for n in calls] == ["call_module"] else None
    if not (isinstance(segment, Segment) and segment.is_small) or convention.state:
        return False
    results, epilogue = graphs.outputs(body.graph), convention.epilogue
    returned = graphs.placeholders(epilogue)[len(graphs.placeholders(body.graph)) :]
    return (
        all(node.op in ("placeholder", "output") for node in epilogue.nodes)
        and list(graphs.outputs(epilogue)) == returned
        and all(map(_is_getitem, results))
        and [node.args[1] for node in results] == list(range(len(segment.bindings.outputs)))
    )


def _is_getitem(node: Any) -> bool:
    return getattr(node, "target", None) is operator.getitem
