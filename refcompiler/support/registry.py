"""Which ops have a converter, and what each converter accepts. It does not import TensorRT."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from refcompiler.torch_compat import OpOverload

FLOATS = frozenset({torch.float32, torch.float16, torch.bfloat16})
INTEGERS = frozenset({torch.int32, torch.int64})
# TensorRT has no arithmetic in these dtypes, so the network holds them as int32.
SHORT_INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16})
# Nor in these, which it holds as float16. It can round only to the first, and stores both.
FLOAT8 = torch.float8_e4m3fn
FLOAT8S = frozenset({FLOAT8, torch.float8_e5m2})
NUMBERS = FLOATS | INTEGERS
ANY = NUMBERS | {torch.bool}
MAX_RANK = 8

Function = TypeVar("Function", bound=Callable[..., Any])


def network_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which TensorRT holds a tensor."""
    if dtype in SHORT_INTEGERS:
        return torch.int32
    if dtype in FLOAT8S:
        return torch.float16
    return torch.float32 if dtype == torch.float64 else dtype


def bound_dtype(x: torch.Tensor) -> torch.dtype:
    """The dtype in which an engine takes or gives a tensor."""
    return FLOAT8 if x.dtype == FLOAT8 and has_float8(x.device) else network_dtype(x.dtype)


def has_int4(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def has_float8(device: torch.device) -> bool:
    """Whether engines for this device can compute in float8. The simulator can."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)


@dataclasses.dataclass(frozen=True)
class Converter:
    convert: Callable[..., Any]
    dtypes: frozenset[torch.dtype]
    check: Callable[..., str | None] | None
    dynamic_shapes: bool
    results: int | None
    is_matmul: bool


CONVERTERS: dict[OpOverload, Converter] = {}


def converter(
    *ops: OpOverload,
    dtypes: Collection[torch.dtype] = ANY,
    check: Callable[..., str | None] | None = None,
    dynamic_shapes: bool = True,
    results: int | None = None,
    is_matmul: bool = False,
) -> Callable[[Function], Function]:
    """Register `convert(net, *arguments)`, which gets the op's arguments in schema order.

    Args:
        dtypes: the dtypes that the op's first tensor argument may have.
        check: gets the same arguments, as example values; returns why it declines, or None.
        dynamic_shapes: whether sizes may be symbolic.
        results: how many of the op's leading results the converter makes, if not all.
        is_matmul: the op is a matmul or a convolution, which TensorRT computes in TF32.
    """

    def register(convert: Function) -> Function:
        entry = Converter(convert, frozenset(dtypes), check, dynamic_shapes, results, is_matmul)
        CONVERTERS.update(dict.fromkeys(ops, entry))
        return convert

    return register
