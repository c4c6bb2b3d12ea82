"""`CallingConvention`: how a call's arguments reach the segments, and how results come back."""

import dataclasses

import torch
from torch.fx import Graph

from refcompiler.ir.functional import BufferView
from refcompiler.ir.signature import CallStructure, Signature
from refcompiler.torch_compat import pytree


@dataclasses.dataclass(frozen=True)
class CallingConvention:
    """A call is `epilogue(*inputs, *state, *body(*inputs, *state))`, on flattened inputs."""

    signature: Signature
    call: CallStructure | None  # how the arguments are nested; None if the caller passes them flat
    out_spec: pytree.TreeSpec | None  # how the outputs are nested
    epilogue: Graph
    state: list[torch.Tensor]  # the buffers that the model mutates
    mutated: list[int]  # positions of the inputs that it mutates
    is_capturable: bool  # whether the whole body can be one CUDA graph
    weight_shapes: dict[str, int]  # `refit` compares a new model's weights with these
    buffers: dict[str, BufferView] = dataclasses.field(default_factory=dict)  # by the model's names
    # Positions of the inputs that stay at one address from call to call, such as a KV cache.
    resident: tuple[int, ...] = ()
