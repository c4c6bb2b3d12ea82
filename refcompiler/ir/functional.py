"""`FunctionalGraph`: a model's graph with its in-place ops replaced by functional ones."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Graph


class BufferView(NamedTuple):
    """Where one of the model's buffers lies in a module's state."""

    position: int
    layout: Sequence[Any]  # its shape, strides and offset, if it shares a tensor with others

    def of(self, state: Sequence[torch.Tensor]) -> torch.Tensor:
        whole = state[self.position]
        return whole.as_strided(*self.layout) if self.layout else whole


@dataclasses.dataclass
class FunctionalGraph:
    graph: Graph  # returns the model's outputs, and the final value of each updated placeholder
    updated: list[int]  # positions of the placeholders that the model writes to
    state: list[torch.Tensor]  # copies of the mutated weights, passed in after the inputs
    buffers: dict[str, BufferView] = dataclasses.field(default_factory=dict)  # by the model's names
