"""`MutableTorchTensorRTModule`: a model that stays compiled while it is changed."""

import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from refcompiler import torch_compat
from refcompiler.api import compiling
from refcompiler.errors import OptionError, StorageError, first_line
from refcompiler.files import replacing
from refcompiler.runtime.controls import weight_streaming
from refcompiler.torch_compile.stand_in import stand_in


class MutableTorchTensorRTModule(nn.Module):
    """The model under a subclass of its own class, which sends calls through `torch.compile`.

    The two share one `__dict__`, so a change to either is a change to both. Dynamo's guards and the
    weight guard see it on the next call, which compiles again. Our own state lives in the subclass.
    """

    original_model: nn.Module
    _options: dict[str, Any]
    _ranges: list[Any]

    def __new__(cls, pytorch_model: nn.Module, **options: Any) -> Any:
        if not isinstance(pytorch_model, nn.Module):
            raise OptionError(f"expected an nn.Module, not {type(pytorch_model).__name__}")
        if isinstance(pytorch_model, MutableTorchTensorRTModule):
            pytorch_model = pytorch_model.original_model
        given, ranges = dict(options), list[Any]()
        budget = options.pop("weight_streaming_budget", None)
        if options.pop("immutable_weights", False):
            raise OptionError("a mutable module cannot have immutable_weights")
        compiled = compiling.compile(pytorch_model, "torch_compile", **options).forward
        graphs = compiled.refcompiler_graphs  # type: ignore[attr-defined]

        @functools.wraps(pytorch_model.forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            known = set(graphs) if budget is not None else None
            args, kwargs = _marked((args, kwargs), ranges) if ranges else (args, kwargs)
            outputs = compiled(*args, **kwargs)
            if known is not None and not known.issuperset(graphs):
                weight_streaming(compiled).device_budget = budget
            return outputs

        forward.refcompiler_graphs = graphs  # type: ignore[attr-defined]
        members = {"original_model": pytorch_model, "_options": given, "_ranges": ranges}
        return stand_in(pytorch_model, forward, vars(compiled)["compile_part"], (cls,), members)

    def __init__(self, pytorch_model: nn.Module, **options: Any) -> None:
        """The model is initialised already."""

    def set_expected_dynamic_shape_range(
        self, args_dynamic_shape: Sequence[Any], kwargs_dynamic_shape: Mapping[str, Any]
    ) -> None:
        """Give tensor arguments a `{dimension: torch.export.Dim}` each, nested as they are."""
        if not isinstance(args_dynamic_shape, tuple) or not isinstance(kwargs_dynamic_shape, dict):
            raise OptionError("give the dynamic shapes as a tuple for args and a dict for kwargs")
        self._ranges[:] = args_dynamic_shape, kwargs_dynamic_shape

    def __reduce_ex__(self, _: Any) -> Any:
        return _restore, (self.original_model, self._options, self._ranges)

    @staticmethod
    def save(module: "MutableTorchTensorRTModule", path: str | os.PathLike[str]) -> None:
        """Pickle the model and the options. The engines are built again after `load`."""
        with replacing(Path(path)) as partial:
            torch.save(module, partial)

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "MutableTorchTensorRTModule":
        """Unpickle what `save` wrote. That can run any code, so give only a file that you trust."""
        try:
            return torch.load(path, weights_only=False)
        except Exception as error:
            raise StorageError(f"cannot load {path}: {first_line(error)}") from error


def _restore(model: nn.Module, options: dict[str, Any], ranges: list[Any]) -> Any:
    module: Any = MutableTorchTensorRTModule(model, **options)
    if ranges:
        module.set_expected_dynamic_shape_range(*ranges)
    return module


def _marked(value: Any, ranges: Any) -> Any:
    """The arguments, with each tensor that has a range replaced by an alias that declares it."""
    if isinstance(value, torch.Tensor) and isinstance(ranges, Mapping) and ranges:
        value = value.detach()
        for dim, size in ranges.items():
            if (
                isinstance(size, torch.export.Dim)
                and max(size.min, 2) <= value.shape[dim] <= size.max
            ):
                torch_compat.mark_dynamic(
                    value, dim % value.dim(), min=max(size.min, 2), max=size.max
                )
    elif type(value) is dict and isinstance(ranges, Mapping):
        return {key: _marked(item, ranges.get(key)) for key, item in value.items()}
    elif type(value) in (list, tuple) and isinstance(ranges, Sequence):
        return type(value)(map(_marked, value, [*ranges, *[None] * len(value)]))
    return value
