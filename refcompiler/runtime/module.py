"""The `nn.Module` that compilation returns."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule
from torch.utils import _pytree as pytree

from refcompiler import graphs
from refcompiler.autocast.report import PrecisionReport
from refcompiler.errors import InputError, OptionError, out_of_memory, warn
from refcompiler.export.signature import CallStructure, Signature
from refcompiler.partitioning import SupportSummary
from refcompiler.runtime import cuda_graphs, tf32
from refcompiler.runtime.segment import Segment
from refcompiler.settings import Settings

_MAX_CHECKED_SHAPES = 1024


@dataclasses.dataclass(frozen=True)
class Frame:
    """All that surrounds the segments. A call is `epilogue(*inputs, *state, *body(...))`."""

    signature: Signature
    call: CallStructure | None  # None: the caller passes the flat inputs
    out_spec: pytree.TreeSpec | None
    epilogue: Graph
    state: list[torch.Tensor]  # the buffers that the model mutates
    mutated: list[int]  # positions of the inputs that it mutates
    is_capturable: bool  # as one CUDA graph
    weight_shapes: dict[str, int]  # the model's, which `refit` holds another against


class CompiledModule(nn.Module):
    """Checks a call's arguments, runs the segments, and returns what the model would.

    Its children are its segments. It computes no gradients.
    """

    def __init__(
        self,
        frame: Frame,
        body: GraphModule,
        summary: SupportSummary,
        precisions: PrecisionReport | None,
        settings: Settings,
    ) -> None:
        super().__init__()
        for name, child in body.named_children():
            self.add_module(name, child)
        self.train(False)
        assert settings.device is not None
        self.frame, self.summary, self.precisions = frame, summary, precisions
        self.settings, self.device = settings, settings.device
        self._returns_one = frame.out_spec is not None and frame.out_spec.is_leaf()
        self._has_warned = False
        self._checked: set[Hashable] = set()
        # Bound methods, so that these two do not become children.
        self._body: Callable[..., Sequence[Any]] = body.forward
        self._epilogue = graphs.to_module(frame.epilogue).forward
        self._replayer = None
        self._shortcut = _shortcut(body, frame) if settings.use_cuda_graphs else None
        segments = [child for child in self.children() if isinstance(child, Segment)]
        self.executor = segments[0].runner.executor if segments else "pytorch"
        if settings.use_cuda_graphs and self.executor == "tensorrt" and not self._shortcut:
            if frame.is_capturable:
                self._replayer = cuda_graphs.Replayer(self._run_body, self.device)
            else:
                for segment in segments:
                    segment.use_cuda_graphs()
        # Engines alone can neither fail on their data nor leave a trace.
        self.is_harmless = self._replayer is not None and not summary.fallbacks

    @property
    def body(self) -> GraphModule:
        return self._body.__self__  # type: ignore[attr-defined]

    @property
    def graph(self) -> Graph:
        """The graph that calls the segments."""
        return self.body.graph

    # Hooks still run. Only the layer for `Module.compile` is skipped, which a small call feels.
    __call__ = nn.Module._call_impl

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        frame = self.frame
        assert frame.call is not None
        inputs = frame.call.flatten(args, kwargs)
        key = self.check(inputs)
        if frame.mutated and (pair := self.overlap(inputs)):
            written, other = (frame.signature.slots[index].name for index in pair)
            raise InputError(
                f"the model writes to input {written!r}, which shares memory with input "
                f"{other!r}; pass a copy of one"
            )
        outputs = self.run(inputs, key)
        if self._returns_one:
            return outputs[0]
        assert frame.out_spec is not None
        return frame.out_spec.unflatten(outputs)

    def check(self, inputs: Sequence[Any]) -> Hashable:
        """Raise `InputError` unless the flat inputs fit, and return a key for their shapes."""
        key = cuda_graphs.shape_key(inputs)
        try:
            known = key in self._checked
        except TypeError:  # an unhashable argument, which the signature will name
            known = False
        if not known:
            self.frame.signature.check(inputs)
            if len(self._checked) >= _MAX_CHECKED_SHAPES:
                self._checked.clear()
            self._checked.add(key)
        return key

    def run(self, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
        """Run on flat inputs, given their key from `check`."""
        results = self.compute(inputs, key)
        return results if self._shortcut is not None else self.deliver(inputs, results)

    def compute(self, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
        """The half of `run` that writes to no input and no buffer."""
        if torch.is_grad_enabled():
            self._warn_of_gradients(inputs)
            with torch.no_grad():
                return self.compute(inputs, key)
        try:
            if self._shortcut is not None:
                return self._shortcut(inputs)
            if self._replayer is None:
                return self._run_body(*inputs, *self.frame.state)
            return self._replayer.call((*inputs, *self.frame.state), key)
        except torch.OutOfMemoryError as error:
            raise out_of_memory("running the module", error) from None

    def deliver(self, inputs: Sequence[Any], results: Sequence[Any]) -> Sequence[Any]:
        """The other half."""
        with torch.no_grad():
            return self._epilogue(*inputs, *self.frame.state, *results)

    def module(self) -> "CompiledModule":
        """Itself, for Torch-TensorRT's `load(path).module()`."""
        return self

    def become(self, other: "CompiledModule") -> None:
        """Take over another's segments and state, and keep this one's hooks."""
        own = vars(nn.Module()).keys() - {"_modules"}
        vars(self).update({name: x for name, x in vars(other).items() if name not in own})

    def _warn_of_gradients(self, inputs: Sequence[Any]) -> None:
        for slot, x in zip(self.frame.signature.slots, inputs, strict=False):
            if getattr(x, "requires_grad", False) and not self._has_warned:
                self._has_warned = True
                warn(
                    f"input {slot.name!r} requires a gradient, but a compiled module computes "
                    "none: its outputs are detached. Call it under torch.no_grad()"
                )

    def set_state(self, values: Sequence[torch.Tensor]) -> None:
        """Overwrite the buffers that the model mutates."""
        for buffer, value in zip(self.frame.state, values, strict=True):
            buffer.copy_(value)

    def _run_body(self, *inputs: Any) -> Sequence[Any]:
        with contextlib.ExitStack() as stack:
            if torch.is_autocast_enabled(self.device.type):  # the graph has its casts written out
                stack.enter_context(torch.autocast(self.device.type, enabled=False))
            if self.settings.disable_tf32 and self.device.type == "cuda":
                stack.enter_context(tf32.full_precision)
            return self._body(*inputs)

    def overlap(self, inputs: Sequence[Any], weights: Sequence[Any] = ()) -> tuple[int, int] | None:
        """A mutated input and another tensor in the same memory, which tracing took to be apart."""
        tensors = [*inputs, *weights]
        for written, other in itertools.product(self.frame.mutated, range(len(tensors))):
            if written != other and _overlap(tensors[written], tensors[other]):
                return written, other
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to`, `cuda`, `half` and the like. Engines cannot follow them, so they must be idle."""
        dtypes = [slot.dtype for slot in self.frame.signature.slots if slot.dtype is not None]
        for probe in (torch.empty(0, dtype=dtype, device=self.device) for dtype in dtypes):
            if ((moved := fn(probe)).dtype, moved.device) != (probe.dtype, probe.device):
                raise OptionError(
                    f"a compiled module cannot be converted to {moved.dtype} on {moved.device}; "
                    "convert the model, then compile it"
                )
        return self

    def extra_repr(self) -> str:
        return f"executor={self.executor}, device={self.device}"


def _shortcut(
    body: GraphModule, frame: Frame
) -> Callable[[Sequence[Any]], Sequence[torch.Tensor]] | None:
    """`run`, for a module that is one small engine and nothing else."""
    calls = [n for n in body.graph.nodes if n.op.startswith("call_") and not _is_pick(n)]
    segment = getattr(body, calls[0].target) if [n.op for n in calls] == ["call_module"] else None
    if not (isinstance(segment, Segment) and segment.is_small) or frame.state:
        return None
    inputs, results = graphs.placeholders(body.graph), graphs.outputs(body.graph)
    returned = graphs.placeholders(frame.epilogue)[len(inputs) :]
    is_plain = (
        all(node.op in ("placeholder", "output") for node in frame.epilogue.nodes)
        and list(graphs.outputs(frame.epilogue)) == returned
        and all(map(_is_pick, results))
        and [node.args[1] for node in results] == list(range(len(segment.bindings.outputs)))
    )
    if not is_plain:
        return None
    positions, run = [inputs.index(node) for node in calls[0].args], segment.run
    if positions == list(range(len(positions))):
        return run
    return lambda given: run([given[index] for index in positions])


def _is_pick(node: Any) -> bool:
    return getattr(node, "target", None) is operator.getitem


def _overlap(first: torch.Tensor, second: Any) -> bool:
    if not isinstance(second, torch.Tensor) or not graphs.is_alias(first, second):
        return False
    return first.data_ptr() <= _last_address(second) and second.data_ptr() <= _last_address(first)


def _last_address(x: torch.Tensor) -> int:
    offset = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr() + offset * x.element_size()
