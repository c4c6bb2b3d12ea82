"""Runs a model in float64, exactly or with the rounding noise that a correct backend may have."""

import collections
import dataclasses
import functools
import itertools
import math
import unittest
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from refcompiler.ir import control_flow
from refcompiler.ir.ops import is_view
from refcompiler.testing.oracle import dispatch, op_kinds
from refcompiler.testing.oracle.records import is_float8
from refcompiler.torch_compat import (
    OpOverload,
    TorchDispatchMode,
    decomposing_composites,
    pytree,
    schema,
)

FLOAT32_ROUNDOFF = 2.0**-24
TF32_ROUNDOFF = 2.0**-11
_MOST_DRAWN_ON_CPU = 1 << 19  # a large model's noise would take minutes there
_SELECTORS = (torch.bool, torch.int64)
_CAST = torch.ops.aten._to_copy.default


@dataclasses.dataclass(frozen=True)
class Precision:
    """How coarsely a backend may compute a case."""

    lowest: torch.dtype  # the least precise float dtype that the case uses
    tf32: bool = False  # float32 operands of a matmul may keep only 10 mantissa bits
    half_accumulation: bool = False  # a float16 matmul may accumulate in float16
    every_op: bool = False  # under autocast, any op may round its operands to `lowest`

    @property
    def roundoff(self) -> float:
        return torch.finfo(self.lowest).eps / 2


class DtypeRecorder(TorchDispatchMode):
    """Records an eager run's ops and float dtypes, and whether it has a matmul or is quantised."""

    supports_higher_order_operators = True

    def __init__(self, exact_casts: bool = False) -> None:
        super().__init__()
        self.exact_casts = exact_casts
        self.dtypes: set[torch.dtype] = set()
        self.has_matmul = self.is_quantized = False
        self.ops: dict[str, set[str]] = collections.defaultdict(set)  # and the dtypes of each
        self.counts: collections.Counter[str] = collections.Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*_seeing_bodies(self, func, args), **(kwargs or {}))
        self.has_matmul |= op_kinds.name_of(func).removesuffix("_") in op_kinds.MATMULS
        leaves = pytree.tree_leaves((args, result))
        # An op's dtype is that of its first tensor that is no mask or index, if it has one.
        tensors = sorted(filter(torch.is_tensor, leaves), key=lambda x: x.dtype in _SELECTORS)
        self.is_quantized |= op_kinds.is_quantized(func) or any(is_float8(x.dtype) for x in tensors)
        names = [str(x.dtype).removeprefix("torch.") for x in tensors]
        self.ops[dispatch.packet_name(func)].update(names[:1])
        self.counts[dispatch.packet_name(func)] += 1
        self.dtypes |= rounding_dtypes(func, args, result, self.exact_casts)
        return result


def rounding_dtypes(func: Any, args: Any, result: Any, exact_casts: bool) -> set[torch.dtype]:
    """The float dtypes to which a backend may round in one call of an op."""
    if not exact_casts:
        rounded: Any = args, result
    else:  # only what is computed can be inexact: not an input, a view or a cast
        rounded = () if func is _CAST or is_view(func) else result
    return {x.dtype.to_real() for x in pytree.tree_leaves(rounded) if _is_inexact(x)}


class Float64(TorchDispatchMode):
    """Computes everything in float64, the model's own casts included unless `exact_casts`.

    Given `noise`, it also perturbs the operands and the result of each sum and matmul, as rounding
    to that precision would. The outputs then show how much the model magnifies rounding errors.
    """

    supports_higher_order_operators = True

    def __init__(
        self, noise: Precision | None = None, seed: int = 0, exact_casts: bool = False
    ) -> None:
        super().__init__()
        self.noise, self.exact_casts = noise, exact_casts
        # TF32 is modelled by truncation, which is worse than rounding. In a result of few elements
        # its errors may cancel by luck, so further runs draw errors of rounding's size instead.
        self.truncates = seed == 0
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.exact_casts and func is _CAST:
            return widen(func(*args, **kwargs))
        args, kwargs = pytree.tree_map(widen, (_seeing_bodies(self, func, args), kwargs or {}))
        name = op_kinds.name_of(func)
        is_matmul = name in op_kinds.MATMULS
        sums = is_matmul or name in op_kinds.SUMS
        if not (self.noise and only_computes(func)):
            return pytree.tree_map(widen, func(*args, **kwargs))
        disturbs = sums or self.noise.every_op
        centres = op_kinds.subtracts_its_mean(name, args)
        # Such a norm runs again below, and must update its running statistics only then.
        given = pytree.tree_map_only(torch.Tensor, torch.clone, args) if centres else args
        result = func(*self._disturb(given, name, is_matmul, sums) if disturbs else given, **kwargs)
        if (sums or name in op_kinds.CONTAIN_A_SUM) and any(map(_is_inexact, args)):
            # Perturb the result too: over terms of one sign, the operands' noise averages out, but
            # the rounding error of the running sum does not.
            terms = _terms(args, name) if is_matmul else _summands(args, result, name)
            size = min(self.noise.roundoff, FLOAT32_ROUNDOFF) * math.sqrt(terms) / 2
            if is_matmul and self.noise.half_accumulation:
                size = _half_sum_noise(terms)
            if centres:  # subtracting the mean magnifies its error
                result = func(self._jitter(args[0], size), *args[1:], **kwargs)
            result = pytree.tree_map_only(_is_inexact, lambda x: self._jitter(x, size), result)
        return pytree.tree_map(widen, result)

    def _jitter(self, x: torch.Tensor, size: float) -> torch.Tensor:
        if x.is_conj():  # inside a dispatch mode, the ops below would ignore this flag
            return self._jitter(x.conj(), size).conj()
        if x.is_complex():
            return torch.complex(self._jitter(x.real, size), self._jitter(x.imag, size))
        if x.is_cuda and x.numel() > _MOST_DRAWN_ON_CPU:
            seed = int(torch.randint(1 << 62, (), generator=self.generator))
            on_gpu = torch.Generator(x.device).manual_seed(seed)
            return x * x.new_empty(x.shape).uniform_(1 - size, 1 + size, generator=on_gpu)
        factors = torch.empty(x.shape, dtype=torch.float64)
        return x * factors.uniform_(1 - size, 1 + size, generator=self.generator).to(x.device)

    def _disturb(self, args: Sequence[Any], name: str, is_matmul: bool, sums: bool) -> Any:
        noise = self.noise
        assert noise is not None
        operands = [x for x in args if _is_inexact(x)]
        if not operands:
            return args
        terms = _terms(args, name) if is_matmul else operands[0].numel() * sums
        # Sums are kept in float32 at least, and may be taken in any order.
        size = max(
            noise.roundoff / (1 if noise.every_op else 2),
            min(noise.roundoff, FLOAT32_ROUNDOFF) * math.sqrt(terms),
        )
        if is_matmul and noise.half_accumulation:
            size = max(size, _half_sum_noise(terms))

        if is_matmul and noise.tf32 and not self.truncates:
            size = max(size, TF32_ROUNDOFF)

        def disturb(x: Any) -> Any:
            if not _is_inexact(x):
                return x
            if is_matmul and noise.tf32 and self.truncates and not x.is_complex():
                kept = (x.contiguous().view(torch.int64) & -(1 << 42)).view(torch.float64)
                x = torch.where(x.isfinite(), kept, x)
            return self._jitter(x, size)

        return [disturb(x) for x in args]


def _seeing_bodies(mode: TorchDispatchMode, op: Any, args: Sequence[Any]) -> Sequence[Any]:
    """An op's arguments, with any branch or loop body made to run in a mode that is now off."""

    def run(body: Callable[..., Any], *operands: Any) -> Any:
        with mode, decomposing_composites():
            return body(*operands)

    if op not in control_flow.FUNCTIONS:
        return args
    return tuple(functools.partial(run, x) if callable(x) else x for x in args)


def _half_sum_noise(terms: int) -> float:
    return 2.0**-12 * math.sqrt(max(terms / 32, 1))


def only_computes(op: Any) -> bool:
    return isinstance(op, OpOverload) and not (is_view(op) or schema(op).is_mutable)


def _summands(args: Sequence[Any], result: Any, name: str) -> int:
    """How many terms each sum inside a reduction, a softmax or a norm has."""
    x = next(filter(_is_inexact, args))
    if x.dim() and name in op_kinds.SOFTMAXES | op_kinds.SCANS and isinstance(args[1], int):
        return x.shape[args[1]]
    counts = [y.numel() for y in pytree.tree_leaves(result) if _is_inexact(y) and y.numel()]
    return x.numel() // min(counts, default=1)


def _terms(args: Sequence[Any], name: str) -> int:
    """How many products each output element sums."""
    operands = list(filter(_is_inexact, args))
    if name in op_kinds.CONVOLUTIONS:
        return math.prod(operands[1].shape[1:])
    if name in op_kinds.MATRIX_MULTIPLIES:
        return operands[-1].shape[-2]
    return max(operands[-1].shape[-2:], default=1)


def _is_inexact(value: Any) -> bool:
    """Float8 does not count: like an integer, it holds quantised values exactly."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.is_complex() or (value.is_floating_point() and value.itemsize > 1)


def widen(value: Any, dtype: torch.dtype = torch.float64) -> Any:
    """Give a float or complex tensor or dtype the precision of `dtype`. Nothing else changes."""
    if isinstance(value, torch.dtype) and value.is_complex:
        return dtype.to_complex()
    if isinstance(value, torch.dtype) and value.is_floating_point and not is_float8(value):
        return dtype
    return value.to(widen(value.dtype, dtype)) if _is_inexact(value) else value


def widen_module(module: nn.Module) -> nn.Module:
    """Like `module.double()`, for complex weights too."""
    for x in itertools.chain(module.parameters(), module.buffers()):
        if x.is_complex():
            x.data = widen(x.data)
    return module.double()


def widen_call(call: Any, dtype: torch.dtype = torch.float64) -> Any:
    """Like `widen`, but the tensors keep their strides and their aliasing."""
    convert = functools.partial(widen, dtype=dtype)
    return pytree.tree_map(convert, _with_memory_converted(call, _is_inexact, convert))


def moved(call: Any, device: torch.device) -> Any:
    """A call's arguments on another device, with their strides and their aliasing."""
    try:
        return _with_memory_converted(call, torch.is_tensor, lambda x: x.to(device))
    except NotImplementedError:
        raise unittest.SkipTest(f"{device.type} tensors cannot view one another") from None


def _with_memory_converted(
    call: Any, is_chosen: Callable[[Any], bool], convert: Callable[[torch.Tensor], torch.Tensor]
) -> Any:
    """Convert the memory under a call's chosen tensors, and view it as each tensor did."""
    memories: dict[tuple[int, torch.dtype], torch.Tensor] = {}
    tensors = filter(is_chosen, pytree.tree_leaves(call))
    users = collections.Counter(x.untyped_storage().data_ptr() for x in tensors)

    def leaf(x: Any) -> Any:
        storage = x.untyped_storage()
        key, length = (storage.data_ptr(), x.dtype), storage.nbytes() // x.itemsize
        is_whole = x.is_contiguous() and x.numel() == length and users[key[0]] == 1
        if is_whole or not x.numel():
            return convert(x)
        if key not in memories:
            memories[key] = convert(x.as_strided([length], [1], 0))
        return memories[key].as_strided(x.shape, x.stride(), x.storage_offset())

    return pytree.tree_map_only(is_chosen, leaf, call)
