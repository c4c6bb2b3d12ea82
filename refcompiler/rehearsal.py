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
from torch.utils import _pytree as pytree

from refcompiler.autocast import batches
from refcompiler.export.call_site import CallSite
from refcompiler.export.signature import CallStructure, Slot

# While it is set, a graph passes itself and its arguments to this, and runs in PyTorch.
listener: contextvars.ContextVar[Callable[[Any, Sequence[Any]], None] | None] = (
    contextvars.ContextVar("listener", default=None)
)


class Rehearsal:
    def __init__(self, site: CallSite, loader: Iterable[Any], device: torch.device) -> None:
        self._site, self._loader, self._kind = site, loader, device.type
        # Dynamo picks graphs by these modes, so each call must be made in them again.
        self._inference, self._gradients = (
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
        )
        self._autocast = (
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )

    def arguments_of(self, graph: Any) -> Iterator[Sequence[Any]]:
        site = self._site
        assert site.compiled is not None
        leaves, spec = pytree.tree_flatten((site.args, site.kwargs))
        names = CallStructure(spec, _positional_names(site)).leaf_names
        slots = [_slot(name, leaf) for name, leaf in zip(names, leaves, strict=True)]
        heard: list[Sequence[Any]] = []

        def listen(caller: Any, args: Sequence[Any]) -> None:
            if caller is graph:
                heard.append(graph.snapshot(args))

        for inputs in batches.read(self._loader, slots, {}):
            token = listener.set(listen)
            try:
                with (
                    torch.inference_mode(self._inference),
                    torch.set_grad_enabled(self._gradients),
                    torch.autocast(self._kind, *self._autocast),
                    _buffers_restored(site),
                ):
                    args, kwargs = pytree.tree_unflatten(list(map(_laid_out, inputs, leaves)), spec)
                    site.compiled(*args, **kwargs)
            finally:
                listener.reset(token)
            yield from heard
            heard.clear()


def _slot(name: str, leaf: Any) -> Slot:
    """Only the batch size is made to fit: Dynamo decides which graph takes the other sizes."""
    slot = Slot.like(name, leaf)
    free = [sympy.Dummy() for _ in slot.sizes[1:]]
    return dataclasses.replace(slot, sizes=(*slot.sizes[:1], *free))


def _laid_out(given: Any, like: Any) -> Any:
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
    """Undo what a rehearsal does to the model's buffers."""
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
