"""Fourth stage: write a segment as a TensorRT network, and build it.

Importing this package registers the converters. It does not load TensorRT.
"""

from refcompiler.conversion.converters import (
    attention,
    convolution,
    creation,
    indexing,
    linear,
    normalization,
    pointwise,
    reduction,
    shape,
)

__all__ = [
    "attention",
    "convolution",
    "creation",
    "indexing",
    "linear",
    "normalization",
    "pointwise",
    "reduction",
    "shape",
]
