"""Finds the layers in a network that a workaround should have replaced.

Whether TensorRT will fuse such a layer wrongly cannot be known beforehand, so the build is refused
if one appears anywhere. This also covers converters that users write.
"""

from collections.abc import Callable, Collection, Iterable

from refcompiler.conversion.workarounds.producers import Producer
from refcompiler.conversion.workarounds.table import MAX_STRIDE, SHORT_REDUCTION, is_row_statistic


def _broadcasts_computed_tensor(producer: Producer) -> bool:
    layer = producer.layer
    shape = layer.get_output(0).shape
    return any(
        own == 1 != size
        for index, source in enumerate(producer.inputs)
        if source.kind != "CONSTANT"
        for dim, (own, size) in enumerate(zip(layer.get_input(index).shape, shape, strict=True))
        if not (dim == len(shape) - 1 and is_row_statistic(source))
    )


def _reduces_short_dimension(producer: Producer) -> bool:
    layer = producer.layer
    sizes = [size for dim, size in enumerate(layer.get_output(0).shape) if layer.axes >> dim & 1]
    return any(0 <= size <= SHORT_REDUCTION for size in sizes)


def _steps_through_reduction(producer: Producer) -> bool:
    layer = producer.layer
    if producer.inputs[0].kind != "REDUCE":
        return False
    is_dynamic = layer.num_inputs > 3 and layer.get_input(3) is not None
    return is_dynamic or any(abs(step) > 1 for step in layer.stride)


# The workaround, the kind of layer, what the unsafe form is called, and how to recognise it.
_HAZARDS: list[tuple[str, str, str, Callable[[Producer], bool]]] = [
    *(
        (
            "implicit-broadcast",
            kind,
            "an implicit broadcast of a computed tensor",
            _broadcasts_computed_tensor,
        )
        for kind in ("ELEMENTWISE", "SELECT")
    ),
    *(
        (
            "short-reduction",
            kind,
            f"a {kind.lower()} over a short dimension",
            _reduces_short_dimension,
        )
        for kind in ("SOFTMAX", "NORMALIZATION")
    ),
    (
        "matmul-of-one-term",
        "MATRIX_MULTIPLY",
        "a matmul that sums one term",
        lambda x: x.layer.op0.name == "NONE" and x.layer.get_input(0).shape[-1] == 1,
    ),
    ("strided-slice", "SLICE", "a slice with a step, of a reduction", _steps_through_reduction),
    ("filling-slice", "SLICE", "a slice that fills", lambda x: x.layer.mode.name == "FILL"),
    (
        "image-concatenation",
        "CONCATENATION",
        "joining convolved images along their height or width",
        lambda x: x.layer.axis > 1 and any(part.kind == "CONVOLUTION" for part in x.inputs),
    ),
    (
        "long-stride",
        "CONVOLUTION",
        f"a convolution with a stride above {MAX_STRIDE}",
        lambda x: max(x.layer.stride_nd) > MAX_STRIDE,
    ),
    (
        "deconvolution",
        "DECONVOLUTION",
        "a 3-D deconvolution",
        lambda x: len(x.layer.kernel_size_nd) == 3,
    ),
]


def find(producers: Iterable[Producer], workarounds: Collection[str]) -> tuple[str, str] | None:
    """The name of the first unsafe layer and what is unsafe about it; None if there is none."""
    hazards = [hazard for hazard in _HAZARDS if hazard[0] in workarounds]
    for producer in producers:
        for _, kind, description, is_unsafe in hazards:
            if producer.kind == kind and is_unsafe(producer):
                return producer.layer.name, description
    return None
