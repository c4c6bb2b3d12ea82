"""Computes symbolic sizes inside a network, from the shapes of its inputs."""

import functools
from collections.abc import Callable
from typing import Any

import sympy
import torch

from refcompiler.conversion.network import Network
from refcompiler.conversion.value import Operand, Value
from refcompiler.ir import symbols


class Sizes:
    """Maps a symbolic size to a value in the network, adding the layers for it on first use."""

    def __init__(self, net: Network) -> None:
        self.net = net
        self._known: dict[sympy.Basic, Operand] = {}
        self._sources: dict[sympy.Basic, Callable[[], Operand]] = {}

    def offer(self, size: sympy.Basic, read: Callable[[], Operand]) -> None:
        """Say how to read a size off an input. `read` is called only if it is needed."""
        self._sources.setdefault(size, read)

    def __contains__(self, size: sympy.Basic) -> bool:
        return size in self._sources

    def __call__(self, size: Any) -> Any:
        """A Python number if the size is fixed; else a 0-dim int64 or float32 value."""
        size = symbols.expression(size)
        if size.is_number:
            return int(size) if size.is_Integer else float(size)
        if size not in self._known:
            read = self._sources.get(size)
            self._known[size] = read() if read else self._compute(size)
        return self._known[size]

    def _compute(self, size: sympy.Basic) -> Operand:
        if (exact := symbols.in_integers(size)) != size:
            return self(exact)
        net, kind = self.net, type(size).__name__
        dtype = torch.int64 if size.is_integer else torch.float32
        parts: list[Value] = [net.constant(self(part), dtype) for part in size.args]
        if kind in ("Mod", "PythonMod"):
            return parts[0] % parts[1]
        if kind in ("Pow", "PowByNatural") and size.is_integer:
            parts, kind = [parts[0]] * int(size.args[1]), "Mul"
        if kind == "OpaqueUnaryFn_sqrt":
            return net.unary("SQRT", parts[0])
        if kind == "ToFloat":
            return parts[0]
        return functools.reduce(functools.partial(net.elementwise, _LAYER_OPS[kind]), parts)


_LAYER_OPS = {
    "Add": "SUM",
    "Mul": "PROD",
    "Max": "MAX",
    "Min": "MIN",
    "FloorDiv": "FLOOR_DIV",
    "CleanDiv": "FLOOR_DIV",
    "IntTrueDiv": "DIV",
    "FloatTrueDiv": "DIV",
    "FloatPow": "POW",
    "Pow": "POW",
}
