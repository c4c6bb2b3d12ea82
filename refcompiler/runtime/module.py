"""The `nn.Module` that compilation returns."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import nn
from torch.fx import Graph, GraphModule
from torch.utils import _pytree as pytree

from refcompiler import graphs
from refcompiler.autocast.report import PrecisionReport
from refcompiler.errors import InputError, OptionError
from refcompiler.export.program import Program
from refcompiler.lowering import Lowered
from refcompiler.partitioning import SupportSummary
from refcompiler.runtime import cuda_graphs, tf32
from refcompiler.runtime.segment import Segment
from refcompiler.settings import Settings

_MAX_CHECKED_SHAPES = 1024


class CompiledModule(nn.Module):
    """Checks a call's arguments, runs the segments, and returns what the model would.

    Its children are its segments. It computes no gradients.
    """

    def __init__(
        self,
        program: Program,
        lowered: Lowered,
        body: GraphModule,
        summary: SupportSummary,
        precisions: PrecisionReport | None,
        settings: Settings,
    ) -> None:
        super().__init__()
        for name, child in body.named_children():
            self.add_module(name, child)
        self.train(False)
        self.summary, self.settings, self.device = summary, settings, program.device
        self.signature, self.precisions = program.signature, precisions
        self._call, self._out_spec = program.call, program.out_spec
        self._state, self.mutated = lowered.state, lowered.mutated
        self._checked: set[Hashable] = set()
        # Bound methods, so that these two do not become children.
        self._body: Callable[..., Sequence[Any]] = body.forward
        self._epilogue = graphs.to_module(lowered.epilogue).forward
        self._replayer = None
        segments = [child for child in self.children() if isinstance(child, Segment)]
        self.executor = segments[0].runner.executor if segments else "pytorch"
        if settings.use_cuda_graphs and self.executor == "tensorrt":
            if cuda_graphs.is_capturable(lowered.body, self.device):
                self._replayer = cuda_graphs.Replayer(self._run_body, self.device)
            else:
                for segment in segments:
                    segment.use_cuda_graphs()

    @property
    def graph(self) -> Graph:
        """The graph that calls the segments."""
        return self._body.__self__.graph  # type: ignore[attr-defined]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        assert self._call is not None
        assert self._out_spec is not None
        inputs = self._call.flatten(args, kwargs)
        key = self.check(inputs)
        if self.mutated and (pair := self.overlap(inputs)):
            written, other = (self.signature.slots[index].name for index in pair)
            raise InputError(
                f"the model writes to input {written!r}, which shares memory with input "
                f"{other!r}; pass a copy of one"
            )
        outputs = self.run(inputs, key)
        return (
            outputs[0]
            if self._out_spec.is_leaf()
            else pytree.tree_unflatten(outputs, self._out_spec)
        )

    def check(self, inputs: Sequence[Any]) -> Hashable:
        """Raise `InputError` unless the flat inputs fit, and return a key for their shapes."""
        key = cuda_graphs.shape_key(inputs)
        try:
            known = key in self._checked
        except TypeError:  # an unhashable argument, which the signature will name
            known = False
        if not known:
            self.signature.check(inputs)
            if len(self._checked) >= _MAX_CHECKED_SHAPES:
                self._checked.clear()
            self._checked.add(key)
        return key

    def run(self, inputs: Sequence[Any], key: Hashable) -> Sequence[Any]:
        """Run on flat inputs, given their key from `check`."""
        recording = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)
        try:
            if self._replayer is None:
                results = self._run_body(*inputs, *self._state)
            else:
                results = self._replayer(*inputs, *self._state, key=key)
            return self._epilogue(*inputs, *self._state, *results)
        finally:
            torch._C._set_grad_enabled(recording)

    def set_state(self, values: Sequence[torch.Tensor]) -> None:
        """Overwrite the buffers that the model mutates."""
        for buffer, value in zip(self._state, values, strict=True):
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
        for written, other in itertools.product(self.mutated, range(len(tensors))):
            if written != other and _overlap(tensors[written], tensors[other]):
                return written, other
        return None

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        """`to`, `cuda`, `half` and the like. Engines cannot follow them, so they must be idle."""
        dtypes = [slot.dtype for slot in self.signature.slots if slot.dtype is not None]
        for probe in (torch.empty(0, dtype=dtype, device=self.device) for dtype in dtypes):
            if ((moved := fn(probe)).dtype, moved.device) != (probe.dtype, probe.device):
                raise OptionError(
                    f"a compiled module cannot be converted to {moved.dtype} on {moved.device}; "
                    "convert the model, then compile it"
                )
        return self

    def extra_repr(self) -> str:
        return f"executor={self.executor}, device={self.device}"


def _overlap(first: torch.Tensor, second: Any) -> bool:
    if not isinstance(second, torch.Tensor) or not graphs.is_alias(first, second):
        return False
    return first.data_ptr() <= _last_address(second) and second.data_ptr() <= _last_address(first)


def _last_address(x: torch.Tensor) -> int:
    offset = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr() + offset * x.element_size()
