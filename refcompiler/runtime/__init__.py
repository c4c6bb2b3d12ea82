"""Last stage: run a compiled model, on the GPU's engines or on the simulator."""

from refcompiler.runtime.controls import (
    enable_cudagraphs,
    get_cudagraphs_mode,
    set_cudagraphs_mode,
    weight_streaming,
)
from refcompiler.runtime.warming import warm_up

__all__ = [
    "enable_cudagraphs",
    "get_cudagraphs_mode",
    "set_cudagraphs_mode",
    "warm_up",
    "weight_streaming",
]
