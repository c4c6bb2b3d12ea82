"""Forms that TensorRT-RTX 1.6 builds, and then gets wrong once it fuses them with their neighbours.

Whether it fuses them cannot be simulated, so the simulator refuses them wherever they stand.
"""

from collections.abc import Mapping
from typing import Any

from refcompiler.conversion.network import MAX_STRIDE, SHORT_REDUCTION


def find(kind: str, layer: Any, makers: Mapping[str, str]) -> str | None:
    """What is unsafe about a layer, given the kind of layer that makes each tensor."""
    if kind == "SLICE" and layer.mode.name == "FILL":
        return "a slice that fills"
    if kind == "DECONVOLUTION" and len(layer.kernel_size_nd) == 3:
        return "a 3-D deconvolution"
    if kind == "CONVOLUTION" and max(layer.stride_nd) > MAX_STRIDE:
        return f"a convolution with a stride above {MAX_STRIDE}"
    sources = list(map(layer.get_input, range(layer.num_inputs)))
    if (
        kind == "CONCATENATION"
        and layer.axis > 1
        and any(makers.get(x.name) == "CONVOLUTION" for x in sources)
    ):
        return "joining convolved images along their height or width"
    if kind == "SLICE" and makers.get(sources[0].name) == "REDUCE":
        is_fixed = len(sources) < 4 or sources[3] is None
        if not is_fixed or any(abs(step) > 1 for step in layer.stride):
            return "a slice with a step, of a reduction"
    if kind == "MATRIX_MULTIPLY" and layer.op0.name == "NONE" and sources[0].shape[-1] == 1:
        return "a product that sums one term"
    shape = tuple(layer.get_output(0).shape)
    if kind in ("SOFTMAX", "NORMALIZATION"):
        sizes = [size for dim, size in enumerate(shape) if layer.axes >> dim & 1]
        if any(0 <= size <= SHORT_REDUCTION for size in sizes):
            return f"a {kind.lower()} over a short dimension"
    if kind in ("ELEMENTWISE", "SELECT"):
        for source in sources:
            pairs = zip(source.shape, shape, strict=True)
            if makers.get(source.name) != "CONSTANT" and any(
                own == 1 != size for own, size in pairs
            ):
                return "an implicit broadcast of a computed tensor"
    return None
