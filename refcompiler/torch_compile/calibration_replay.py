"""Gets calibration data to a `torch.compile` graph.

A loader's batches fit the model, not one of its graphs. So the compiled model is called on each
batch with all its graphs running in PyTorch, and the arguments that reach this one are kept.
"""

import contextlib
import contextvars
import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import sympy
import torch

from refcompiler.calibration import batches
from refcompiler.ir.signature import CallStructure, InputSpec
from refcompiler.torch_compat import pytree
from refcompiler.torch_compile.call_site import CallSite

# While this is set, each graph calls it with its dispatcher and arguments, then runs in PyTorch.
capture_hook: contextvars.ContextVar[Callable[[Any, Sequence[Any]], None] | None] = (
    contextvars.ContextVar("capture_hook", default=None)
)


class CalibrationReplay:
    """Calls the compiled model on a loader's batches, in the current grad and autocast modes."""

    def __init__(self, site: CallSite, loader: Iterable[Any], device: torch.device) -> None:
        self._site, self._loader, self._kind = site, loader, device.type
        # Dynamo guards on these modes, so a replay must restore them to reach the same graphs.
        self._inference, self._gradients = (
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
        )
        self._autocast = (
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )

    def arguments_of(self, graph: Any) -> Iterator[Sequence[Any]]:
        """Yield the arguments of each call that reaches `graph`, a `Dispatcher`."""
        site = self._site
        assert site.compiled is not None
        leaves, nesting = pytree.tree_flatten((site.args, site.kwargs))
        names = CallStructure(nesting, _positional_names(site)).leaf_names
        specs = [_input_spec(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
        captured: list[Sequence[Any]] = []

        def hook(caller: Any, args: Sequence[Any]) -> None:
            if caller is graph:
                captured.append(graph.snapshot(args))

        for inputs in batches.read(self._loader, specs, {}):
            token = capture_hook.set(hook)
            try:
                with (
                    torch.inference_mode(self._inference),
                    torch.set_grad_enabled(self._gradients),
                    torch.autocast(self._kind, *self._autocast),
                    _buffers_restored(site),
                ):
                    args, kwargs = pytree.tree_unflatten(
                        list(map(_laid_out, inputs, leaves)), nesting
                    )
                    site.compiled(*args, **kwargs)
            finally:
                capture_hook.reset(token)
            yield from captured
            captured.clear()


def _input_spec(name: str, leaf: Any) -> InputSpec:
    """A spec that fixes only the batch size. Dynamo's guards pick the graph for other sizes."""
    spec = InputSpec.like(name, leaf)
    free = [sympy.Dummy() for _ in spec.sizes[1:]]
    return dataclasses.replace(spec, sizes=(*spec.sizes[:1], *free))


def _laid_out(given: Any, like: Any) -> Any:
    """Give a batch the strides and `requires_grad` of the real argument: Dynamo guards on both."""
    if not isinstance(given, torch.Tensor) or given.shape != like.shape:
        return given
    if 0 in like.stride():
        return given
    with torch.no_grad():
        laid_out = torch.empty_strided(
            like.shape, like.stride(), dtype=like.dtype, device=like.device
        ).copy_(given)
    return laid_out.requires_grad_(like.requires_grad)


def _positional_names(site: CallSite) -> list[str]:
    declared = []
    with contextlib.suppress(TypeError, ValueError):
        parameters = inspect.signature(site.wrapped).parameters.values()  # type: ignore[arg-type]
        declared = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return declared + [f"args_{index}" for index in range(len(site.args))]


@contextlib.contextmanager
def _buffers_restored(site: CallSite) -> Iterator[None]:
    """Undo any changes that a calibration replay makes to the model's buffers."""
    saved = [
        (module, name, buffer, buffer.clone())
        for outermost in site.modules[:1]
        for module in outermost.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        for module, name, buffer, values in saved:
            setattr(module, name, buffer)
            if not torch.equal(buffer, values):
                buffer.data.copy_(values)
