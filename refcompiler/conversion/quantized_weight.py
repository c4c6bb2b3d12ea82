"""A constant that stays in 8 bits in the engine."""

from typing import Any

import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Value
from refcompiler.conversion.workarounds.producers import Producer
from refcompiler.support.registry import FLOATS, network_dtype


class QuantizedWeight(Value):
    """Converters see a computed value, which a dequantize layer with a scale of 1 makes.

    TensorRT does not fold that layer, and fuses it and the arithmetic after it into a matmul.
    """

    def __init__(self, net: Network, stored: torch.Tensor) -> None:
        super().__init__(net, torch.empty_like(stored, device="meta"))
        self.stored, self.constant = stored, None

    @property
    def tensor(self) -> Any:
        if self._tensor is None:
            self._tensor = self._widened(network_dtype(self.stored.dtype)).tensor
        return self._tensor

    @property
    def producer(self) -> Producer:
        return self.net.producers.of(self.tensor)

    def to(self, dtype: torch.dtype) -> Value:
        if dtype in FLOATS and dtype not in self._casts:
            self._casts[dtype] = self._widened(dtype)
        return self._casts[dtype] if dtype in FLOATS else super().to(dtype)

    def dequantized(self, dtype: torch.dtype, stored: torch.Tensor | None = None) -> Value:
        """The layer itself. Only a product of two such layers runs in 8 bits."""
        stored = self.stored if stored is None else stored
        return self.net.dequantize(self.net.layer("constant", self.dims, stored), dtype)

    def _widened(self, dtype: torch.dtype) -> Value:
        if dtype not in FLOATS:
            return self.to(torch.float32).to(dtype)
        if self.stored.dtype == torch.int8:
            return self.dequantized(dtype)
        # TensorRT has no uint8 weights, and widens float8 ones while it builds. So it gets the
        # bytes as int8, 128 lower.
        shifted = (self.stored.view(torch.uint8) ^ 128).view(torch.int8)
        unsigned = self.dequantized(dtype, shifted) + 128
        if self.stored.dtype == torch.uint8:
            return unsigned
        meanings = torch.arange(256, dtype=torch.uint8).view(self.stored.dtype).to(dtype)
        return Value(self.net, meanings).take(unsigned.to(torch.int32))
