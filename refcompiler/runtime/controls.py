"""Changes how modules run once they are compiled, under Torch-TensorRT's names."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import nn

from refcompiler.errors import OptionError, warn
from refcompiler.options.settings import Settings
from refcompiler.runtime import runners
from refcompiler.runtime.cuda_graphs import CudaGraphCache
from refcompiler.runtime.engine import Engine
from refcompiler.runtime.module import CompiledModule
from refcompiler.runtime.segment import Segment


def compiled_modules(model: Any) -> list[CompiledModule]:
    """Those that a model is or holds, and those that a lazily compiled one has run so far."""
    parts = list(model.modules()) if isinstance(model, nn.Module) else [model]
    lazy = [getattr(getattr(x, "forward", x), "refcompiler_graphs", ()) for x in parts]
    found = [*parts, *(module for graphs in lazy for module in graphs)]
    return [x for x in dict.fromkeys(found) if isinstance(x, CompiledModule)]


def segments_run_by(model: Any) -> list[Segment]:
    parts = [part for module in compiled_modules(model) for part in module.modules()]
    return [part for part in dict.fromkeys(parts) if isinstance(part, Segment)]


def set_cudagraphs_mode(mode: bool) -> None:
    """False stops every module from using CUDA graphs. True, the default, lets them again."""
    CudaGraphCache.is_enabled = Settings.parse("use_cuda_graphs", mode)


def get_cudagraphs_mode() -> bool:
    return CudaGraphCache.is_enabled


@contextlib.contextmanager
def cudagraphs_mode(mode: bool) -> Iterator[None]:
    before = get_cudagraphs_mode()
    set_cudagraphs_mode(mode)
    try:
        yield
    finally:
        set_cudagraphs_mode(before)


@contextlib.contextmanager
def enable_cudagraphs(compiled_module: Any) -> Iterator[Any]:
    """Yield the module, which uses CUDA graphs in the block whatever the mode and its options."""
    swapped = []
    for module in compiled_modules(compiled_module):
        if not module.settings.use_cuda_graphs and not module.convention.is_capturable:
            warn("this module cannot be one CUDA graph; compile it with use_cuda_graphs=True")
        elif not module.settings.use_cuda_graphs:
            settings = dataclasses.replace(module.settings, use_cuda_graphs=True)
            runner = runners.choose(module.body, module.convention, settings)
            swapped.append((module, module.runner, runner))
            module.runner = runner
    try:
        with cudagraphs_mode(True):
            yield compiled_module
    finally:
        for module, before, runner in swapped:
            if module.runner is runner:  # or else it was refitted in the block
                module.runner = before


class weight_streaming:
    """How many bytes of a module's weights stay on the GPU. A `with` block restores the budget."""

    def __init__(self, module: Any) -> None:
        self._module = module
        is_asked = any(x.settings.enable_weight_streaming for x in compiled_modules(module))
        if not is_asked and not self._engines:
            raise OptionError("this needs a module compiled with enable_weight_streaming=True")

    @property
    def _engines(self) -> list[Engine]:
        engines = [segment.engine for segment in segments_run_by(self._module)]
        return [x for x in engines if isinstance(x, Engine) and x.streamable_size]

    @property
    def total_device_budget(self) -> int:
        """The budget at which nothing is streamed. It is 0 on the simulator."""
        return sum(engine.streamable_size for engine in self._engines)

    def get_automatic_weight_streaming_budget(self) -> int:
        return sum(engine.automatic_budget() for engine in self._engines)

    @property
    def device_budget(self) -> int:
        """Set it to share a budget between the engines, in proportion to their weights."""
        return sum(engine.budget for engine in self._engines)

    @device_budget.setter
    def device_budget(self, size: int) -> None:
        if type(size) is not int or size < 0:
            raise OptionError(f"device_budget must be a number of bytes, 0 or more, not {size!r}")
        total = self.total_device_budget
        for engine in self._engines:
            engine.budget = share = engine.streamable_size * min(size, total) // total
            size, total = size - share, total - engine.streamable_size

    def __enter__(self) -> "weight_streaming":
        self._before = self.device_budget
        return self

    def __exit__(self, *_: object) -> None:
        if self.device_budget != self._before:
            self.device_budget = self._before
