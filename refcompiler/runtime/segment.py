"""The module that stands in for one TensorRT segment."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from refcompiler.conversion.translate import Translation
from refcompiler.runtime.cuda_graphs import Replayer
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.simulator import Simulator


class Segment(nn.Module):
    """Adapts a segment's arguments to its network's inputs, and the outputs back."""

    def __init__(
        self, translation: Translation, runner: Engine | Simulator, device: torch.device
    ) -> None:
        super().__init__()
        self.runner = runner
        self._replayer: Replayer | None = None
        self._inputs, self._outputs, self._device = translation.inputs, translation.outputs, device

    def use_cuda_graphs(self) -> None:
        """For a model that cannot be captured whole."""
        self._replayer = Replayer(self._run, self._device)

    def forward(self, *args: Any) -> Sequence[torch.Tensor]:
        return (self._replayer or self._run)(*args)

    def _run(self, *args: Any) -> Sequence[torch.Tensor]:
        inputs = [
            torch.empty((args[binding.argument], 0), dtype=binding.dtype, device=self._device)
            if binding.is_size
            else args[binding.argument].to(binding.dtype).contiguous().resolve_neg()
            for binding in self._inputs
        ]
        return tuple(
            (output if binding.restore is None else output.permute(binding.restore)).to(
                binding.returned_dtype
            )
            for binding, output in zip(self._outputs, self.runner(inputs), strict=True)
        )

    def extra_repr(self) -> str:
        return f"executor={self.runner.executor}"
