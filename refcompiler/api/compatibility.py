"""Names of Torch-TensorRT's that are thin layers over PyTorch's, Python's or our own."""

import contextlib
import copy
import logging as python_logging
import re
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch.export import ExportedProgram

from refcompiler.api import refitting, saving
from refcompiler.errors import OptionError, RefCompilerWarning, UnsupportedError, boundary, warn
from refcompiler.export import tracing
from refcompiler.ir import records
from refcompiler.options.inputs import Input
from refcompiler.torch_compat import pytree
from refcompiler.tuning.accuracy import relative_error

_VERIFIED = 1e-2  # the relative error that `verify_output` allows; half precision stays below it


class dtype:
    """PyTorch's own dtypes, under each of Torch-TensorRT's names."""

    b = bool = torch.bool
    u8 = uint8 = torch.uint8
    i8 = int8 = torch.int8
    i32 = int32 = int = torch.int32
    i64 = int64 = long = torch.int64
    f8 = fp8 = float8 = torch.float8_e4m3fn
    f4 = fp4 = float4 = torch.float4_e2m1fn_x2
    bf16 = bfloat16 = torch.bfloat16
    f16 = fp16 = float16 = half = torch.float16
    f32 = fp32 = float32 = float = torch.float32
    f64 = fp64 = float64 = double = torch.float64


class memory_format:
    linear = contiguous = torch.contiguous_format
    hwc = channels_last = torch.channels_last
    dhwc = channels_last_3d = torch.channels_last_3d


class Device(str):
    """A GPU, given as "cuda:0", "gpu:0" or `gpu_id=0`. It is the string that PyTorch takes."""

    def __new__(
        cls,
        spec: Any = None,
        *,
        gpu_id: int = 0,
        dla_core: int = -1,
        allow_gpu_fallback: Any = None,
    ) -> "Device":
        text = str(f"cuda:{gpu_id}" if spec is None else spec).lower()
        if dla_core != -1 or text.startswith("dla"):
            raise UnsupportedError("TensorRT-RTX has no DLA, so refcompiler runs on GPUs only")
        if not (found := re.fullmatch(r"(?:cuda|gpu)(?::([0-9]+))?", text)):
            raise OptionError(f"a Device is a GPU, such as 'cuda:0', not {text!r}")
        return super().__new__(cls, f"cuda:{int(found[1] or 0)}")

    @property
    def gpu_id(self) -> int:
        return int(self.removeprefix("cuda:"))


def _set_level(level: int) -> None:
    """Print refcompiler's log, and TensorRT's, from this level up. Above WARNING, warn no more."""
    logger = python_logging.getLogger("refcompiler")
    logger.setLevel(level or python_logging.DEBUG)
    if not logger.hasHandlers():
        logger.addHandler(python_logging.StreamHandler())
    silence = ("ignore", None, RefCompilerWarning, None, 0)
    if logger.level > python_logging.WARNING:
        warnings.simplefilter("ignore", RefCompilerWarning)
    elif silence in warnings.filters:
        warnings.filters.remove(silence)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _at_level(level: int) -> Iterator[None]:
    logger = python_logging.getLogger("refcompiler")
    before = logger.level, list(logger.handlers)
    try:
        with warnings.catch_warnings():
            _set_level(level)
            yield
    finally:
        logger.setLevel(before[0])
        logger.handlers = before[1]


logging = SimpleNamespace(
    set_level=_set_level,
    graphs=partial(_at_level, python_logging.DEBUG),
    debug=partial(_at_level, python_logging.DEBUG),
    info=partial(_at_level, python_logging.INFO),
    warnings=partial(_at_level, python_logging.WARNING),
    errors=partial(_at_level, python_logging.ERROR),
    internal_errors=partial(_at_level, python_logging.CRITICAL),
)


@boundary("refitting")
def refit_module_weights(
    compiled_module: Any,
    new_weight_module: Any,
    arg_inputs: Any = None,
    kwarg_inputs: Mapping[str, Any] | None = None,
    verify_output: bool = False,
    *,
    in_place: bool = False,
    inputs: Any = None,
    use_weight_map_cache: bool = True,  # the engines are rebuilt, so there is no map
) -> torch.nn.Module:
    """`refit`, on a copy unless `in_place`. The inputs serve only `verify_output`."""
    examples = tracing.gather_examples(inputs, arg_inputs, kwarg_inputs)
    if verify_output and examples is None:
        raise OptionError("verify_output needs arg_inputs or kwarg_inputs")
    if verify_output and isinstance(new_weight_module, Mapping):
        raise OptionError("verify_output needs a model to compare with, not a state dict")
    old = saving.exported_module(compiled_module, "refit")
    new = refitting.refit(old if in_place else copy.deepcopy(old), new_weight_module)
    if verify_output:
        is_program = isinstance(new_weight_module, ExportedProgram)
        model = new_weight_module.module() if is_program else new_weight_module
        examples = pytree.tree_map_only(Input, Input.example_tensor, examples)

        def outputs(module: Any) -> list[Any]:  # on copies, as a call may write to either
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda x: x.to(new.device, copy=True), examples
            )
            args, kwargs = records.restored((args, kwargs))
            return pytree.tree_leaves(torch.no_grad()(module)(*args, **kwargs))

        pair = outputs(copy.deepcopy(new)), outputs(copy.deepcopy(model).to(new.device))
        if (error := max(map(relative_error, *pair), default=0)) > _VERIFIED:
            warn(f"the refitted module differs from the model, by a relative error of {error:.3g}")
    return new


class _Plugins:
    """Stands for a module of Torch-TensorRT's whose every function makes a plugin."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(self._refuse, name)

    def _refuse(self, name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise UnsupportedError(
            f"{name} makes a plugin, and TensorRT-RTX runs no plugins. Leave this call out, and "
            "the op runs in PyTorch; or write it as TensorRT's layers with refcompiler.converter"
        )


kernels = _Plugins()
conversion = SimpleNamespace(plugins=kernels)
