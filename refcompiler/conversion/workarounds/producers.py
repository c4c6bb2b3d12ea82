"""Records which layer makes each tensor of a network, and what that layer's inputs come from."""

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any

# Stands in a producer's `upstream` for a shuffle layer that reorders dimensions.
TRANSPOSE = "TRANSPOSE"
PRODUCTS = ("MATRIX_MULTIPLY", "CONVOLUTION", "DECONVOLUTION")


@dataclasses.dataclass(frozen=True, eq=False)
class Producer:
    """The layer that computes a tensor, linked to the producers of its inputs."""

    kind: str  # the name of a `LayerType`, or "INPUT"
    layer: Any = None  # the `ILayer`, if there is one
    inputs: tuple["Producer", ...] = dataclasses.field(default=(), repr=False)
    upstream: frozenset[str] = frozenset()  # its own kind, and those of all layers upstream

    def follows(self, kinds: Collection[str]) -> bool:
        """Whether this layer, or any layer upstream of it, is of one of these kinds."""
        return not self.upstream.isdisjoint(kinds)

    @property
    def transposes(self) -> bool:
        return self.kind == "SHUFFLE" and _transposes(self.layer)

    @property
    def origin(self) -> "Producer":
        """The producer of the same data before any reshapes and transposes."""
        return list(self.chain(through=["SHUFFLE"]))[-1]

    def chain(self, through: Collection[str]) -> Iterator["Producer"]:
        """Yield this producer, then follow first inputs for as long as the kind is in `through`."""
        producer = self
        yield producer
        while producer.kind in through:
            producer = producer.inputs[0]
            yield producer


CONSTANT = Producer("CONSTANT")  # of a value that no layer has read yet


class Producers:
    """The `Producer` of each tensor in one network."""

    def __init__(self, trt: Any) -> None:
        # Some layers, such as activations, hide this property behind a `type` of their own.
        self._type_of = trt.ILayer.type.fget
        self._by_tensor: dict[str, Producer] = {}

    def record(self, layer: Any) -> None:
        """Call it when a layer is added, and again whenever it is given another input."""
        kind = self._type_of(layer).name
        tensors = map(layer.get_input, range(layer.num_inputs))
        inputs = tuple(self.of(tensor) for tensor in tensors if tensor is not None)
        upstream = {kind}
        if kind != "SHAPE":  # a shape layer reads none of its input's data
            upstream.update(*(producer.upstream for producer in inputs))
        if kind == "SHUFFLE" and _transposes(layer):
            upstream.add(TRANSPOSE)
        producer = Producer(kind, layer, inputs, frozenset(upstream))
        for index in range(layer.num_outputs):
            self._by_tensor[layer.get_output(index).name] = producer

    def of(self, tensor: Any) -> Producer:
        if tensor.name not in self._by_tensor:
            self._by_tensor[tensor.name] = Producer("INPUT", upstream=frozenset(["INPUT"]))
        return self._by_tensor[tensor.name]

    def __iter__(self) -> Iterator[Producer]:
        return (producer for producer in self._by_tensor.values() if producer.layer is not None)


def _transposes(shuffle: Any) -> bool:
    rank = len(shuffle.get_input(0).shape)
    return list(shuffle.first_transpose)[:rank] != list(range(rank))
