"""Writes values as Python source, for a script that has imported torch."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from refcompiler.errors import RefCompilerError
from refcompiler.torch_compat import OpOverload, OpOverloadPacket


class NoLiteral(RefCompilerError):
    """A value cannot be written as source."""


def literal(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return _tensor(value)
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    if value is None or isinstance(value, bool | int | float | str | torch.dtype):
        return repr(value)
    if isinstance(value, OpOverload | OpOverloadPacket):
        return f"torch.ops.{value}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{literal(k)}: {literal(v)}" for k, v in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(literal, value))}]"
    if isinstance(value, tuple):
        return f"({', '.join(map(literal, value))}{',' * (len(value) == 1)})"
    if isinstance(value, set | frozenset):
        return f"set([{', '.join(sorted(map(literal, value)))}])"
    raise NoLiteral(f"a {type(value).__name__} cannot be written into a script")


def _tensor(tensor: torch.Tensor) -> str:
    """Source that rebuilds the tensor, with its strides and offset, on the script's `DEVICE`."""
    tensor, layout = tensor.detach(), ""
    if not tensor.is_contiguous() or tensor.storage_offset() or not tensor.numel():
        layout = f".as_strided({tuple(tensor.shape)}, {tensor.stride()}, {tensor.storage_offset()})"
        tensor = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)
    return f"torch.tensor({literal(tensor.tolist())}, dtype={tensor.dtype}, device=DEVICE){layout}"
