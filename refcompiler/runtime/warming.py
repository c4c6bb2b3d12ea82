"""`warm_up`: pays now for what a shape's first calls would cost later."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from refcompiler.errors import OptionError
from refcompiler.ir import records, symbols
from refcompiler.ir.signature import InputSpec
from refcompiler.options.inputs import Input
from refcompiler.runtime.module import CompiledModule
from refcompiler.torch_compat import pytree

_CALLS = 2  # the first compiles kernels, and the second captures a CUDA graph


def warm_up(compiled: Any, /, *args: Any, **kwargs: Any) -> None:
    """Prepare for a call with these arguments; with none, for every profile's opt shapes.

    An `Input` may stand for a tensor. Neither the arguments nor the module's buffers change.
    """
    if not isinstance(compiled, CompiledModule) or compiled.convention.call is None:
        raise OptionError(
            "warm_up takes what refcompiler.compile returns on the export path, not "
            f"{type(compiled).__name__}; under torch.compile, call the model twice instead"
        )

    def own(x: Any) -> Any:
        if isinstance(x, Input):
            return x.example_tensor().to(compiled.device)
        return x.detach().clone() if torch.is_tensor(x) else x

    calls = [records.as_tuples((args, kwargs))] if args or kwargs else _named_calls(compiled)
    with torch.no_grad(), compiled.keeping_state():
        for call in calls:
            for _ in range(_CALLS):
                args, kwargs = pytree.tree_map(own, call)
                compiled.forward(*args, **kwargs)


def _named_calls(compiled: CompiledModule) -> Iterator[Sequence[Any]]:
    for variant in compiled.variants():
        signature, call = variant.convention.signature, variant.convention.call
        assert call is not None
        for ranges in signature.profiles or [signature.ranges]:
            yield call.spec.unflatten([_zeros(spec, ranges) for spec in signature.specs])


def _zeros(spec: InputSpec, ranges: symbols.Ranges) -> Any:
    shape, strides = (symbols.profile(sizes, ranges)[1] for sizes in (spec.sizes, spec.strides))
    if spec.dtype is None:
        return shape[0] if shape else spec.fixed
    zeros = torch.zeros(shape, dtype=spec.dtype, device=spec.device)
    return zeros.new_empty_strided(shape, strides).zero_() if strides else zeros
