"""The `torch.compile` backend, and its registration with Dynamo."""

import contextlib
import contextvars
import dataclasses
import functools
import importlib.metadata
import importlib.util
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from refcompiler import torch_compat
from refcompiler.errors import warn
from refcompiler.options.settings import LOADER, Settings, calibration_loader
from refcompiler.runtime.module import CompiledModule
from refcompiler.torch_compile.dispatcher import Dispatcher
from refcompiler.torch_compile.dynamo_graph import DynamoGraph
from refcompiler.torch_compile.stand_in import stand_in

# The modules that have run, as an ordered set. It is weak, so that stale engines can be freed.
Observed = weakref.WeakKeyDictionary[CompiledModule, None]

_observer: contextvars.ContextVar[Observed | None] = contextvars.ContextVar("graphs", default=None)


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(backend="refcompiler")` calls for each graph."""
    if mode is not None:
        warn(f"torch.compile's mode={mode!r} configures Inductor; it has no effect on refcompiler")
    options = options or {}
    loader = calibration_loader(options)
    if loader is not None and not isinstance(loader, _Batches):
        loader = _Batches(loader)
        # Dynamo compares options between compilations with `==`, which fails on lists of tensors.
        # So replace the loader in its copy of the options with the wrapped one.
        wrapper = sys._getframe(1).f_locals.get("self")
        if isinstance(wrapper, torch_compat.CompileWrapper):
            wrapper.kwargs["options"] = {**options, LOADER: loader}
    graph = DynamoGraph(gm)
    dispatcher = Dispatcher(graph, Settings.from_options(options), loader)

    def run(*args: Any) -> Any:
        if (ran := dispatcher.run(graph.arguments(args))) is None:
            return gm(*args)
        module, outputs = ran
        if (observed := _observer.get()) is not None:
            observed[module] = None
        if graph.grad_mode is not None:
            torch.set_grad_enabled(graph.grad_mode)
        return outputs

    return run


def register() -> None:
    """Register the backend's names, leaving Torch-TensorRT's to it if it is installed."""
    # Dynamo registers an entry point itself, just after importing it, and refuses a duplicate.
    advertised = importlib.metadata.entry_points(group="torch_dynamo_backends").names
    names = ["refcompiler"]
    if importlib.util.find_spec("torch_tensorrt") is None:
        names += ["tensorrt", "torch_tensorrt"]
    for name in names:
        if name not in advertised:
            # The name may belong to a backend that the program registered first.
            with contextlib.suppress(AssertionError):
                torch_compat.register_backend(backend, name)


def compile_lazily(model: Any, settings: Settings, loader: Iterable[Any] | None) -> Any:
    """`torch.compile`, noting which graphs run so that `explain` can report on them."""
    options = {field.name: getattr(settings, field.name) for field in dataclasses.fields(settings)}
    if loader is not None and settings.enable_autocast:
        options[LOADER] = _Batches(loader)
    parts = model.modules() if isinstance(model, torch.nn.Module) else ()
    if any(hasattr(part, "fake_quant_enabled") for part in parts):
        warn(
            "torch.compile leaves FakeQuantize modules, and the layers that hold them, to PyTorch. "
            "Freeze them with disable_observer and leave out ir='torch_compile', or convert them"
        )
    return _observed(model, options, weakref.WeakKeyDictionary())


def _observed(model: Any, options: dict[str, Any], observed: Observed) -> Any:
    compiled: Any = torch.compile(model, backend=backend, options=options)
    is_module = isinstance(compiled, torch.nn.Module)
    inner = compiled.forward if is_module else compiled

    @functools.wraps(inner)
    def forward(*args: Any, **kwargs: Any) -> Any:
        token = _observer.set(observed)
        try:
            return inner(*args, **kwargs)
        finally:
            _observer.reset(token)

    def compile_part(part: torch.nn.Module) -> torch.nn.Module:
        """A submodule, whose graphs count among the model's."""
        return _observed(part, options, observed)

    vars(forward).update(refcompiler_graphs=observed, compile_part=compile_part)
    if not is_module:
        return forward
    compiled.forward = forward
    if callable(getattr(type(model), "generate", None)):  # PyTorch would pass it to the model
        named = functools.wraps(model.forward)(lambda *args, **kwargs: forward(*args, **kwargs))
        vars(compiled)["generate"] = stand_in(model, named, compile_part).generate
    return compiled


class _Batches:
    """Wraps a loader so that each graph can iterate it again, and `==` compares it by identity."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._loader = list(loader) if isinstance(loader, Iterator) else loader

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Batches) and other._loader is self._loader


def graphs_run_by(compiled: Any) -> list[CompiledModule] | None:
    """The graphs that a result of `compile` has run; None for any other object."""
    if isinstance(compiled, CompiledModule):
        return compiled.variants()
    observed = getattr(getattr(compiled, "forward", compiled), "refcompiler_graphs", None)
    return None if observed is None else list(observed)
