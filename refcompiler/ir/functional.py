"""`FunctionalGraph`: a model's graph with its in-place ops replaced by functional ones."""

import dataclasses

import torch
from torch.fx import Graph


@dataclasses.dataclass
class FunctionalGraph:
    graph: Graph  # returns the model's outputs, and the final value of each updated placeholder
    updated: list[int]  # positions of the placeholders that the model writes to
    state: list[torch.Tensor]  # copies of the mutated weights, passed in after the inputs
