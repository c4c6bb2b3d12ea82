"""The module that stands in for one TensorRT segment."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.fx import Graph

from refcompiler.conversion.translate import Bindings
from refcompiler.ir import in_place, recurrence
from refcompiler.runtime.bypass import Bypass
from refcompiler.runtime.cuda_graphs import CudaGraphCache
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.simulator.interpreter import Simulator


class Built(NamedTuple):
    bindings: Bindings
    plan: Any  # the engine's bytes


class Segment(nn.Module):
    """Adapts a segment's arguments to its network's inputs, and the outputs back."""

    def __init__(
        self, source: Graph, bindings: Bindings, engine: Engine | Simulator, device: torch.device
    ) -> None:
        super().__init__()
        self.source: Graph | None = source  # with its weights on the host, for `save`
        self.bindings, self.engine, self._device = bindings, engine, device
        self.is_small = isinstance(engine, Engine) and engine.is_small
        self.has_dynamic_loop = recurrence.has_dynamic_loop(source)
        self._cuda_graphs: CudaGraphCache | None = None
        self._bypass = Bypass(source, device) if bindings.has_counts else None
        self._returns_as_is = all(
            x.restore is None and x.aliases is None and x.dtype == x.returned_dtype
            for x in bindings.outputs
        )

    def built(self) -> Built:
        return Built(self.bindings, self.engine.serialize())

    def use_cuda_graphs(self, resident: Collection[int]) -> None:
        """Give this segment its own CUDA graphs, for a model that cannot be captured whole."""
        if not self.is_small and self._bypass is None:
            self._cuda_graphs = CudaGraphCache(lambda *args: self.run(args), self._device, resident)

    def forward(self, *args: Any) -> Sequence[torch.Tensor]:
        return self.run(args) if self._cuda_graphs is None else self._cuda_graphs(*args)

    def run(self, args: Sequence[Any]) -> Sequence[torch.Tensor]:
        if self._bypass is not None and (results := self._bypass(args)) is not None:
            return results
        outputs = self.engine(self.bind(args))
        if self._returns_as_is:
            return outputs
        results = []
        for wanted, x in zip(self.bindings.outputs, outputs, strict=True):
            if wanted.aliases is not None:
                x = x.view(args[self.bindings.inputs[wanted.aliases].argument].shape)
            elif wanted.restore is not None:
                x = x.permute(wanted.restore)
            results.append(x.to(wanted.returned_dtype))
        return results

    def bind(self, args: Sequence[Any]) -> list[torch.Tensor]:
        """The engine's inputs."""
        inputs = []
        for binding in self.bindings.inputs:
            x = args[binding.argument]
            if binding.order is not None:
                x = x.permute(binding.order)
            if binding.is_size:
                x = torch.empty((x, 0), dtype=binding.dtype, device=self._device)
            elif x.dtype is not binding.dtype or not x.is_contiguous() or x.is_neg():
                x = x.to(binding.dtype).contiguous().resolve_neg()
            if binding.written_dim is not None:
                x = x.view(in_place.as_cache(x.shape, binding.written_dim))
            inputs.append(x)
        return inputs

    def extra_repr(self) -> str:
        return f"executor={self.engine.executor}"


def segments_of(module: nn.Module) -> dict[str, Segment]:
    """A module's segments by name, with those in its branches and loops. No two share a name."""
    parts = module.named_modules()
    return {path.rpartition(".")[2]: part for path, part in parts if isinstance(part, Segment)}
