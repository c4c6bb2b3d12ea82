"""The references of a quantised model, and which results a value at a rounding boundary affects."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from refcompiler.testing.oracle import op_kinds
from refcompiler.testing.oracle.records import Record, identical, is_float8
from refcompiler.testing.oracle.references import Float64, Precision, only_computes, widen
from refcompiler.torch_compat import pytree

_single = functools.partial(widen, dtype=torch.float32)


def in_float32(module: nn.Module) -> nn.Module:
    """Like `module.float()`, but quantised weights stay as they are."""
    for x in itertools.chain(module.parameters(), module.buffers()):
        if not op_kinds.is_torchao(type(x)):
            x.data = _single(x.data)
    return module


class Quantized(Float64):
    """Computes each op in float64, but holds tensors in float32, the most that quantisers take.

    Quantising ops round as written, unless `Boundaries` passes its own `rounding`.
    """

    def __init__(
        self,
        noise: Precision | None = None,
        seed: int = 0,
        exact_casts: bool = False,
        rounding: Callable[..., torch.Tensor] | None = None,
    ) -> None:
        super().__init__(noise, seed, exact_casts)
        self.rounding = rounding

    def __enter__(self) -> Any:
        self.is_after_matmul = False
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(op_kinds.is_torchao, types)):
            return NotImplemented  # the tensor then runs ordinary ops, and those come back here
        name, kwargs = op_kinds.name_of(func), kwargs or {}
        self.is_after_matmul |= name in op_kinds.MATMULS
        if name == "_scaled_mm":
            return self._scaled_mm(*args, **kwargs)
        if name == "_weight_int4pack_mm":  # its one kernel is for bfloat16
            return func(*pytree.tree_map(lambda x: widen(x, torch.bfloat16), args)).float()
        is_cast = name == "_to_copy"
        rounds = name in op_kinds.QUANTIZERS or (is_cast and is_float8(kwargs.get("dtype")))
        if not (rounds or op_kinds.is_quantized(func)) and (
            only_computes(func) or any(map(callable, args))
        ):
            return pytree.tree_map(_single, super().__torch_dispatch__(func, types, args, kwargs))
        args, kwargs = pytree.tree_map(_single, (args, kwargs))
        result = func(*args, **kwargs)
        if rounds and self.rounding and args[0].dtype == torch.float32 and args[0].numel():
            rounded = pytree.tree_leaves(result)[0]  # `fake_quantize` also returns a mask

            def quantize(x: torch.Tensor) -> torch.Tensor:
                return pytree.tree_leaves(func(x, *args[1:], **kwargs))[0].double()

            rounded.copy_(self.rounding(quantize, args[0], self.is_after_matmul))
        return result

    def _scaled_mm(
        self,
        a: torch.Tensor,
        b: torch.Tensor,
        scale_a: torch.Tensor,
        scale_b: torch.Tensor,
        bias: torch.Tensor | None = None,
        scale_result: torch.Tensor | None = None,
        out_dtype: torch.dtype | None = None,
        use_fast_accum: bool = False,
    ) -> torch.Tensor:
        """Written out, since a GPU's kernel sums with fewer bits than float32 has."""
        operands = a.double() * scale_a, b.double() * scale_b
        y = super().__torch_dispatch__(torch.ops.aten.mm.default, (), operands)
        y = (y if bias is None else y + bias).float()
        if not is_float8(dtype := out_dtype or a.dtype):
            return y
        y, top = y if scale_result is None else y / scale_result, torch.finfo(dtype).max
        cast = torch.ops.aten._to_copy.default
        return self.__torch_dispatch__(cast, (), [y.clamp(-top, top)], {"dtype": dtype})


class Boundaries:
    """Runs a model again, with the values that lie at a rounding boundary rounded otherwise.

    A value is at a boundary if a rounding error would carry it across one. `worst` and `typical`
    give that relative error, before and after the first matmul. `run` makes every call in a mode.
    """

    def __init__(
        self,
        run: Callable[[Quantized], list[Record]],
        worst: Sequence[float],
        typical: Sequence[float],
    ) -> None:
        self._run, self._worst, self._typical, self._found = run, worst, typical, False

    @functools.cached_property
    def crossed(self) -> list[list[Record]]:
        """Runs in which all such values cross, those that can go up, or those that can go down."""
        return self._runs((1, -1), (1,), (-1,), far=False)

    @functools.cached_property
    def displaced(self) -> list[list[Record]]:
        """Runs in which they move many steps, so that later rounding hides none of their reach."""
        return self._runs((1,), (-1,), far=True)

    def _runs(self, *directions: tuple[int, ...], far: bool) -> list[list[Record]]:
        runs = []
        for signs in directions:
            runs.append(self._run(Quantized(rounding=functools.partial(self._round, signs, far))))
            if not self._found:
                return []
        return runs

    def _round(
        self,
        signs: tuple[int, ...],
        far: bool,
        quantize: Callable[[torch.Tensor], torch.Tensor],
        x: torch.Tensor,
        is_after_matmul: bool,
    ) -> torch.Tensor:
        size = x.nan_to_num(0, 0, 0).abs()
        size = size + size.double().square().mean().sqrt().float()
        usual, margin = quantize(x), size * (self._worst if far else self._typical)[is_after_matmul]
        others = {sign: quantize(x + sign * margin) for sign in (1, -1)}
        crosses = {sign: ~identical(other, usual) for sign, other in others.items()}
        at_boundary = crosses[1] | crosses[-1]
        self._found |= bool(at_boundary.any())
        if far:
            return quantize(x + signs[0] * size).where(at_boundary, usual)
        for sign in signs:
            usual = others[sign].where(crosses[sign], usual)
        return usual


def steps(x: torch.Tensor) -> torch.Tensor:
    """Number the values of an integer or float8 tensor, so that neighbours differ by 1."""
    if not is_float8(x.dtype):
        return x.long()
    bits = x.view(torch.int8).long()  # a sign and a magnitude
    return torch.where(bits < 0, -(bits & 127), bits)
